// The loss is a weighted sum of the tokens' losses, so its gradient is the weights:
//
//   loss = sum_t weight_t x_t      dx_t = weight_t dloss
//
// A token that does not count has the weight 0. With n_s counted tokens in its sequence, n in all,
// and N sequences that have any, the others have
//
//   sum: 1      token_mean: 1 / n      sequence_sum: 1 / N      sequence_mean: 1 / (N n_s)
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::loss {

// For one sequence, 1 where a token counts: mask[p - shift] is in the sequence, and is not 0.
inline Column counted(const Column& mask, int64_t shift) {
  Column result = Column::Zero(mask.size());
  for (int64_t p = 0; p < mask.size(); ++p) {
    if (p - shift >= 0 && p - shift < mask.size() && mask[p - shift] != 0) result[p] = 1;
  }
  return result;
}

// For each sequence, the weight of a token that counts. `counts` holds each n_s.
inline Column weights(const Column& counts, const std::string& reduction) {
  const double tokens = std::max(counts.sum(), 1.0);
  const double sequences = std::max(counts.min(1.0).sum(), 1.0);
  if (reduction == "sum") return Column::Ones(counts.size());
  if (reduction == "token_mean") return Column::Constant(counts.size(), 1 / tokens);
  if (reduction == "sequence_sum") return Column::Constant(counts.size(), 1 / sequences);
  return 1 / (sequences * counts.max(1.0));
}

}  // namespace seamcheck::reference::ops::loss
