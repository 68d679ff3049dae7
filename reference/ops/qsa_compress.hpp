// A block's key is the mean of its tokens' keys, RMS-normed with gain 1 + weight. Then each channel
// pair (i, i + rope_dim / 2) is rotated by p * rope_theta^(-2i / rope_dim), where p is the block's
// first position. The composite op norms and rotates each indexer query in the same way.
#pragma once

#include <cmath>

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::qsa_compress {

struct Layer {
  Row weight;
  double eps = 0;
  Row frequencies;
};

inline Row frequencies(int64_t rope_dim, double rope_theta) {
  Row result(rope_dim / 2);
  for (int64_t i = 0; i < result.size(); ++i) {
    result[i] = std::pow(rope_theta, -2.0 * static_cast<double>(i) / static_cast<double>(rope_dim));
  }
  return result;
}

// `k` has a row for each token of the block.
inline Array pool(const Array& k) { return k.colwise().mean(); }

struct Forward {
  Column rms;
  Row angles, cos, sin;
  Array y;
};

// Every row of `x` is a vector at `position`.
inline Forward norm_and_rotate(const Layer& layer, const Array& x, int64_t position) {
  Forward f;
  // Without eps, a row of zeros stays zero.
  f.rms = (x.square().rowwise().mean() + layer.eps).sqrt().max(1e-300);
  f.y = (x.colwise() / f.rms).rowwise() * (1 + layer.weight);

  f.angles = static_cast<double>(position) * layer.frequencies;
  f.cos = f.angles.cos();
  f.sin = f.angles.sin();
  const int64_t pairs = f.angles.size();
  const Array a = f.y.middleCols(0, pairs);
  const Array b = f.y.middleCols(pairs, pairs);
  f.y.middleCols(0, pairs) = a.rowwise() * f.cos - b.rowwise() * f.sin;
  f.y.middleCols(pairs, pairs) = b.rowwise() * f.cos + a.rowwise() * f.sin;
  return f;
}

}  // namespace seamcheck::reference::ops::qsa_compress
