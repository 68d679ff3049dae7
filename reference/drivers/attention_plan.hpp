// Which rows attention computes, and how they are cut into tasks. None of this is arithmetic.
#pragma once

#include <vector>

#include "reference/drivers/attention.hpp"
#include "reference/drivers/rows.hpp"

namespace seamcheck::reference {

// Some queries of one sequence, with all the query heads of one key head.
struct QueryBlock {
  int64_t sequence = 0;
  int64_t key_head = 0;
  Range slots;  // Among the plan's `queries`, or its `readers` if the block serves keys alone.
  bool serves_queries = true;  // With o, lse and dq.
  bool serves_keys = true;     // With its part of dk and dv.
  bool follows = false;        // The block before it adds to the same keys.
};

struct AttentionPlan {
  AttentionPlan(const Request& request, const Mask& mask);

  Sequences query_sequences;
  Sequences key_sequences;
  KeyHeads key_heads;
  int64_t group;  // Query heads for each key head.
  RowSet queries;
  RowSet keys;     // Those that get gradients.
  RowSet readers;  // Under a sample, the queries that may see one of those keys, or a sink.
  std::vector<QueryBlock> blocks;
};

// A block's score matrix has a column only for the keys that some query of the block sees.
struct BlockMask {
  BlockMask(const AttentionPlan& plan, const QueryBlock& block, const Mask& mask);

  // Drops the other keys, and returns the columns that the remaining ones had.
  std::vector<int64_t> keep_keys(const RowSet& keys);

  std::vector<int64_t> query_rows;       // Packed, ascending.
  std::vector<int64_t> key_rows;         // Packed, ascending.
  std::vector<std::vector<Range>> seen;  // The columns that each query sees.
  std::vector<int64_t> counts;           // Of the keys that each query sees, dropped ones included.
};

}  // namespace seamcheck::reference
