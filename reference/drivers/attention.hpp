// Softmax attention under any mask: what dense and sparse attention have in common.
#pragma once

#include <functional>
#include <vector>

#include "reference/ops.hpp"
#include "reference/range.hpp"

namespace seamcheck::reference {

// Positions count from a sequence's start. Several threads may call these at once.
struct Mask {
  // The keys that a query sees. The ranges may come in any order, overlap, or be empty.
  std::function<std::vector<Range>(int64_t sequence, int64_t query)> keys_seen_by;
  // A range that holds every query that sees a key.
  std::function<Range(int64_t sequence, int64_t key)> queries_seeing;
};

// Gives o and lse, and dq, dk, dv and any dsinks if the problem has gradients.
Results masked_attention(const Request& request, const Mask& mask);

}  // namespace seamcheck::reference
