// The three steps of sparse attention, as the composite op puts them together.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "reference/algebra.hpp"
#include "reference/limits.hpp"
#include "reference/rows.hpp"

namespace seamcheck::reference {

// Vectors, one a row, and how far off each element may be. Exact ones have no `limit`.
struct Vectors {
  Array value;
  Array limit;
};

// The rows of each sequence's complete blocks in a block tensor.
Sequences block_sequences(const Problem& problem);

// RMS norm with gain 1 + weight, then rotation by position.
class NormAndRotation {
 public:
  NormAndRotation(const Request& request, const std::string& weight);

  // `magnitude` is the size of x before any cancellation.
  Vectors operator()(const Array& x, const Array& magnitude, int64_t position) const;
  // The blocks `ids` of the sequence whose keys start at `first_row`.
  Vectors compress(const Input& keys, int64_t first_row, Range ids) const;

 private:
  Precision precision_;
  int64_t block_size_;
  double eps_;
  Row weight_;
  Row frequencies_;
};

// What a selection is made from. `query` is kept, and called from several threads.
struct Indexer {
  std::function<Vectors(int64_t sequence)> keys;                // A row for each block.
  std::function<Vectors(int64_t row, int64_t position)> query;  // A row for each head.
};

// The block ids of a packed row, in any order, perhaps with fillers or mistakes among them.
using BlockIds = std::function<std::vector<double>(int64_t row)>;

struct Selected {
  Expected blocks;
  BlockIds ids;  // Serves every row of a sequence that has a wanted row.
};

Selected select_blocks(const Request& request, const Indexer& indexer);

BlockIds given_blocks(const Request& request);
Results attend_to_blocks(const Request& request, const BlockIds& ids);

}  // namespace seamcheck::reference
