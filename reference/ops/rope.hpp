// Rotary position embedding for one token. A row of x is a head. Pair i has the channels (a, b),
// and turns by the angle t = p * inv_freq[i]:
//
//   y_a = factor (x_a cos t - x_b sin t)      y_b = factor (x_b cos t + x_a sin t)
//
// The other channels pass unchanged. A rotation's adjoint turns back, so dx is dy turned by -t.
#pragma once

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::rope {

// The channels of each pair.
struct Pairs {
  using Channels = decltype(Eigen::seqN(int64_t{}, int64_t{}, int64_t{}));
  Channels a, b;
};

// `count` pairs, from the channel `first` on.
inline Pairs pairs(int64_t first, int64_t count, bool adjacent) {
  const int64_t step = adjacent ? 2 : 1;
  const int64_t partner = adjacent ? 1 : count;
  return {Eigen::seqN(first, count, step), Eigen::seqN(first + partner, count, step)};
}

inline Array rotate(const Array& x, const Pairs& pairs, const Row& angles, double factor) {
  const Row cos = factor * angles.cos();
  const Row sin = factor * angles.sin();
  const Array a = x(Eigen::indexing::all, pairs.a);
  const Array b = x(Eigen::indexing::all, pairs.b);
  Array y = x;
  y(Eigen::indexing::all, pairs.a) = a.rowwise() * cos - b.rowwise() * sin;
  y(Eigen::indexing::all, pairs.b) = b.rowwise() * cos + a.rowwise() * sin;
  return y;
}

}  // namespace seamcheck::reference::ops::rope
