// The limits of rotated vectors, element by element. Channels that do not turn must be exact.
#pragma once

#include <cmath>

#include "reference/limits/precision.hpp"
#include "reference/ops/rope.hpp"

namespace seamcheck::reference::limits::rope {

// The table of cos and sin, its product with the factor, each product with x and their sum may each
// be rounded to the data's type.
inline constexpr double kRotation = 6;
// The angle is held in the accumulator's type, and may be off by this many w of itself.
inline constexpr double kAngle = 2;

inline Array limit(const Precision& precision, const Array& x, const ops::rope::Pairs& pairs,
                   const Row& angles, double factor) {
  const auto entry_error = [&](const Row& entries) -> Row {
    return precision.u * std::abs(factor) * entries.abs() + precision.underflow;
  };
  const Row cos = entry_error(angles.cos());
  const Row sin = entry_error(angles.sin());
  const Array a = x(Eigen::indexing::all, pairs.a).abs();
  const Array b = x(Eigen::indexing::all, pairs.b).abs();
  // A wrong angle moves a pair in proportion to its length.
  const Row angle_error = std::abs(factor) * precision.w * (kAngle * angles.abs() + kSteps);
  const Array rest =
      (a.square() + b.square()).sqrt().rowwise() * angle_error + kRotation * precision.underflow;

  Array result = Array::Zero(x.rows(), x.cols());
  result(Eigen::indexing::all, pairs.a) =
      kRotation * (a.rowwise() * cos + b.rowwise() * sin) + rest;
  result(Eigen::indexing::all, pairs.b) =
      kRotation * (b.rowwise() * cos + a.rowwise() * sin) + rest;
  return result;
}

}  // namespace seamcheck::reference::limits::rope
