// Which rows attention computes, and how they are cut into tasks. None of this is arithmetic.
#pragma once

#include <atomic>
#include <vector>

#include "reference/masked_attention.hpp"

namespace seamcheck::reference {

// Some queries of one sequence, with all the query heads of one key head.
struct QueryBlock {
  int64_t sequence = 0;
  int64_t key_head = 0;
  Range slots;           // Among the plan's queries.
  bool follows = false;  // The block before it has the same keys.
};

struct AttentionPlan {
  AttentionPlan(const Request& request, const Mask& mask);

  Sequences query_sequences;
  Sequences key_sequences;
  KeyHeads key_heads;
  int64_t group;  // Query heads for each key head.
  RowSet queries;
  RowSet keys;  // Those that get gradients. Every query that sees one is among `queries`.
  std::vector<QueryBlock> blocks;
};

// The keys that any query of a block sees, as the columns of its score matrix.
struct Columns {
  Columns(const AttentionPlan& plan, const QueryBlock& block, const Mask& mask);

  std::vector<int64_t> key_rows;         // Packed, ascending.
  std::vector<std::vector<Range>> seen;  // The columns that each query sees.
};

// Blocks add to a key's gradients in their own order, whichever threads run them, so the sums
// never depend on timing. A block trails the one before it through the keys.
class Turn {
 public:
  // `progress` has an entry for each block, at first 0.
  Turn(std::vector<std::atomic<int64_t>>& progress, int64_t block, bool follows);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

  // Calls `add` once the earlier blocks are done with the key rows below `end`.
  void take(int64_t end, const std::function<void()>& add);

 private:
  std::atomic<int64_t>& own_;
  const std::atomic<int64_t>* earlier_;
};

}  // namespace seamcheck::reference
