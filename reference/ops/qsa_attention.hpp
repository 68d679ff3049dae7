// Sparse attention is attention.hpp under this mask: the query at position p sees the tokens of its
// selected blocks, and those after its last complete block, up to itself.
#pragma once

#include <vector>

#include "reference/range.hpp"

namespace seamcheck::reference::ops::qsa_attention {

// The ranges come in the order of `ids`, and may repeat or be empty.
inline std::vector<Range> keys_seen(int64_t p, const std::vector<double>& ids, int64_t block_size) {
  const int64_t complete = (p + 1) / block_size;
  std::vector<Range> seen;
  for (const double id : ids) {
    // This passes over the filler -1, and over mistakes, which are reported with the selection.
    if (!(id >= 0 && id < static_cast<double>(complete))) continue;
    const int64_t first = static_cast<int64_t>(id) * block_size;
    seen.push_back({first, first + block_size});
  }
  seen.push_back({complete * block_size, p + 1});
  return seen;
}

}  // namespace seamcheck::reference::ops::qsa_attention
