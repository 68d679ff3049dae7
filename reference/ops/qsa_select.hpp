// The query at position p has n = floor((p + 1) / block_size) candidate blocks, scores block b as
//
//   Di^-1/2 sum_h gain_h max(0, q_h . k_b)
//
// and keeps the best min(topk, n). A head's gain is 1, or in DeepSeek's sparse attention
// Hi^-1/2 weights_h, which may be negative.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::qsa_select {

inline int64_t candidates(int64_t position, int64_t block_size) {
  return (position + 1) / block_size;
}

inline Row gains(const Row& weights) { return weights / std::sqrt(weights.size()); }

struct Scores {
  Array dots;  // A row for each block, and a column for each head.
  Column value;
};

// `q` has a row for each head, and `k` one for each block.
inline Scores scores(const Array& q, const Eigen::Ref<const Array>& k, const Row& gains) {
  // Unlike a tiled product, this sums every entry in the same order, so equal keys tie exactly.
  const Array dots = k.matrix().lazyProduct(q.matrix().transpose());
  return {dots, (dots.max(0.0).rowwise() * gains).rowwise().sum() / std::sqrt(q.cols())};
}

// The best `count` blocks, the best first. Among equal scores the lower id wins.
inline std::vector<int32_t> best(const Column& scores, int64_t count) {
  std::vector<int32_t> ids(scores.size());
  std::iota(ids.begin(), ids.end(), 0);
  const auto better = [&](int32_t a, int32_t b) {
    return scores[a] != scores[b] ? scores[a] > scores[b] : a < b;
  };
  std::partial_sort(ids.begin(), ids.begin() + count, ids.end(), better);
  ids.resize(count);
  return ids;
}

}  // namespace seamcheck::reference::ops::qsa_select
