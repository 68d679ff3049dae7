// The selection of blocks, as `qsa_select` and the composite op share it.
#pragma once

#include <functional>
#include <vector>

#include "reference/arrays.hpp"
#include "reference/ops.hpp"

namespace seamcheck::reference {

// What a selection is made from. `query` and `weights` are kept, and called from several threads.
struct Indexer {
  std::function<Vectors(int64_t sequence)> keys;                // A row for each block.
  std::function<Vectors(int64_t row, int64_t position)> query;  // A row for each head.
  std::function<Row(int64_t row)> weights;                      // Of the heads. May be null.
};

// The block ids of a packed row, in any order, perhaps with fillers or mistakes among them.
using BlockIds = std::function<std::vector<double>(int64_t row)>;

struct Selected {
  Expected blocks;
  BlockIds ids;  // Serves every row of a sequence that has a wanted row.
};

Selected select_blocks(const Request& request, const Indexer& indexer);

}  // namespace seamcheck::reference
