// The causal convolution. A column is a channel, and a row is a token, or a tap of the weight.
//
//   z[p] = bias + sum_j weight[j] x[p - W + 1 + j]    y = z, or silu(z) = z sigmoid(z)
//
// x and dx start W - 1 rows ahead of y. Before a sequence's start, x is the cache x0, or else 0,
// and dx is dx0. The new cache xt is the last W - 1 rows of that x, so dxt adds to those of dx.
#pragma once

#include "reference/arrays.hpp"

namespace seamcheck::reference::ops::conv1d {

struct Layer {
  Array weight;
  Row bias;
  bool silu = false;
};

inline Array convolve(const Array& weight, const Array& x) {
  const int64_t tokens = x.rows() - weight.rows() + 1;
  Array z = Array::Zero(tokens, x.cols());
  for (int64_t j = 0; j < weight.rows(); ++j) {
    z += x.middleRows(j, tokens).rowwise() * weight.row(j);
  }
  return z;
}

struct Forward {
  Array z, y;
  Array sigmoid;  // Of z, if the layer has silu.
};

inline Forward forward(const Layer& layer, const Array& x) {
  const Array z = convolve(layer.weight, x).rowwise() + layer.bias;
  if (!layer.silu) return {z, z, {}};
  const Array sigmoid = 1 / (1 + (-z).min(300.0).exp());  // The clamp keeps exp finite.
  return {z, z * sigmoid, sigmoid};
}

inline Array input_gradient(const Array& weight, const Array& dz) {
  Array dx = Array::Zero(dz.rows() + weight.rows() - 1, dz.cols());
  for (int64_t j = 0; j < weight.rows(); ++j) {
    dx.middleRows(j, dz.rows()) += dz.rowwise() * weight.row(j);
  }
  return dx;
}

inline Array weight_gradient(const Array& x, const Array& dz) {
  Array dweight(x.rows() - dz.rows() + 1, x.cols());
  for (int64_t j = 0; j < dweight.rows(); ++j) {
    dweight.row(j) = (dz * x.middleRows(j, dz.rows())).colwise().sum();
  }
  return dweight;
}

// Over a sequence's blocks of tokens, dx, dweight and dbias add up.
struct Gradients {
  Array dz, dx, dweight;
  Row dbias;
};

inline Gradients backward(const Layer& layer, const Array& x, const Forward& f, const Array& dy) {
  Array dz = dy;
  if (layer.silu) dz *= f.sigmoid + f.y * (1 - f.sigmoid);
  return {dz, input_gradient(layer.weight, dz), weight_gradient(x, dz), dz.colwise().sum()};
}

}  // namespace seamcheck::reference::ops::conv1d
