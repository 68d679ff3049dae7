// The limits of the convolution. An error here is how far one rounding at each step moves a value.
#pragma once

#include "reference/limits/precision.hpp"
#include "reference/ops/conv1d.hpp"

namespace seamcheck::reference::limits::conv1d {

namespace op = ops::conv1d;

// Weights, products, the sum before the activation, its gradient and the result may be rounded to
// the data's type. Sums over tokens stay in the accumulator's type until their end.
inline constexpr double kOutput = 5;

struct Errors {
  Array y;
  Array slope;  // Of the activation's derivative.
};

inline Errors forward_errors(const Precision& precision, const op::Layer& layer, const Array& x,
                             const op::Forward& f) {
  const Array magnitude = op::convolve(layer.weight.abs(), x.abs()).rowwise() + layer.bias.abs();
  const Array z = precision.unit(layer.weight.rows()) * magnitude + precision.underflow;
  if (!layer.silu) return {z, Array::Zero(z.rows(), z.cols())};

  // Bounds on the first two derivatives of silu, without their zeros.
  const Array steepness = f.sigmoid + f.y.abs() * (1 - f.sigmoid);
  const Array curvature = f.sigmoid * (1 - f.sigmoid) * (2 + f.z.abs());
  const Array flushed = kNegligibleWeight * (1 + f.z.abs());
  // A large z magnifies the rounding of 1 - sigmoid.
  const Array cancelled = precision.w * f.y.abs();
  return {steepness * z + precision.unit(1) * f.y.abs() + flushed,
          curvature * z + precision.unit(1) * steepness + cancelled + flushed};
}

inline Array y_limit(const Precision& precision, const Errors& errors) {
  return kOutput * (errors.y + precision.underflow);
}

// Each tap's dz may underflow, and so may the sum and the result.
inline Row dx_underflow(const Precision& precision, const op::Layer& layer) {
  return precision.underflow * (layer.weight.abs().colwise().sum() + 2);
}

// The cache xt is a copy, so its limit is 0. Its gradient is one more term of dx or dx0.
inline Array dxt_limit(const Precision& precision, const Array& dxt) {
  return kOutput * precision.unit(1) * dxt.abs();
}

// Like the gradients, these add up over blocks of tokens.
struct GradientErrors {
  Array dx_limit;
  Array dweight_variance;
  Row dbias_variance;
};

inline GradientErrors backward_errors(const Precision& precision, const op::Layer& layer,
                                      const Array& x, const Errors& errors, const Array& dy,
                                      const op::Gradients& g) {
  const Array dz = dy.abs() * errors.slope + precision.unit(layer.weight.rows()) * g.dz.abs();
  Array dx = op::input_gradient(layer.weight.abs(), dz);
  dx.bottomRows(dy.rows()).rowwise() += dx_underflow(precision, layer);
  const Array variance = (dz + precision.underflow).square();
  return {kOutput * dx, op::weight_gradient(x.square(), variance), variance.colwise().sum()};
}

// Of dweight or dbias. Partial sums are as large as the terms' root-sum-square, even where the
// total is not.
inline Array sum_limit(const Precision& precision, int64_t taps, int64_t tokens, const Array& sum,
                       const Array& variance) {
  const double unit = precision.unit(tokens) + precision.running_sum(tokens);
  return kOutput *
         (unit / precision.unit(taps) * variance.sqrt() + unit * sum.abs() + precision.underflow);
}

}  // namespace seamcheck::reference::limits::conv1d
