// The limits of a reduced loss and of its gradient.
#pragma once

#include "reference/arrays.hpp"
#include "reference/limits/precision.hpp"

namespace seamcheck::reference::limits::loss {

// The loss is an fp32 result, so nothing on the way to it is rounded to 16 bits. One token too many
// in a thousand would hide behind such a rounding.
inline constexpr double kSum = 2;
// Unless that is declared. Then a sequence's sum, a rank's, a count and the quotient may be.
inline constexpr double kNarrowRoundings = 4;
// dloss, each of two counts and each of two quotients may be rounded to the data's type.
inline constexpr double kGradient = 6;

// `terms` are the tokens' losses times their weights.
inline double of_loss(const Precision& precision, const Column& terms, int64_t count) {
  const double narrow = kNarrowRoundings * precision.sum_u + kSum * precision.running_sum(count);
  return (kSum * precision.accumulated(count) + narrow) * terms.abs().sum();
}

// The gradient of a token that does not count is exactly 0.
inline Column of_gradient(const Precision& precision, const Column& dx) {
  return (dx != 0).select(kGradient * (precision.u * dx.abs() + precision.underflow), 0.0);
}

}  // namespace seamcheck::reference::limits::loss
