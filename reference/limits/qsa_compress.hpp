// The limits of normed and rotated vectors, element by element.
#pragma once

#include "reference/limits/precision.hpp"
#include "reference/ops/qsa_compress.hpp"

namespace seamcheck::reference::limits::qsa_compress {

namespace op = ops::qsa_compress;

// The mean, the normed value, the gain, cos and sin, their products and their sum may each be
// rounded to the data's type.
inline constexpr double kNormAndRotation = 10;
// The frequency and the angle are computed in the accumulator's type. The angle is off by w times
// (kAngle + |log frequency|) of itself, and sin and cos by kSteps more.
inline constexpr double kAngle = 2;

// Of the mean of `k`. A partial sum may be rounded, as where a block straddles ranks.
inline Array pooled_magnitude(const Array& k, const Array& mean) {
  const Array partial = k.square().colwise().sum().sqrt() / static_cast<double>(k.rows());
  return mean.abs().max(partial);
}

// `magnitude` is the size of the input before any cancellation.
inline Array limit(const Precision& precision, const op::Layer& layer, const Array& magnitude,
                   const op::Forward& f) {
  const Row gain = (1 + layer.weight).abs().max(layer.weight.abs());
  Array error = precision.unit(magnitude.cols()) * magnitude + precision.underflow;
  error = (error.colwise() / f.rms).rowwise() * gain;

  // A wrong angle moves a pair in proportion to its length, which the rotation keeps.
  const int64_t pairs = f.angles.size();
  const Row angle_error =
      (precision.w * (kSteps + f.angles * (kAngle + layer.frequencies.log().abs()))).min(1.0);
  const Array length =
      (f.y.middleCols(0, pairs).square() + f.y.middleCols(pairs, pairs).square()).sqrt();
  const Array turned = length.rowwise() * angle_error;
  const Array a = error.middleCols(0, pairs);
  const Array b = error.middleCols(pairs, pairs);
  const Row cos = f.cos.abs();
  const Row sin = f.sin.abs();
  error.middleCols(0, pairs) = a.rowwise() * cos + b.rowwise() * sin + turned;
  error.middleCols(pairs, pairs) = b.rowwise() * cos + a.rowwise() * sin + turned;
  return kNormAndRotation * (error + precision.underflow);
}

}  // namespace seamcheck::reference::limits::qsa_compress
