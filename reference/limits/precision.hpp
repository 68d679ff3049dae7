// What the limits of all ops share. The file of each op gives a value its magnitude m, which is its
// size before cancellation, and a factor c for the roundings that it permits. The limit is
//
//   c * (unit * m + underflow)
//
// where `unit` is the data's unit roundoff u, plus what the accumulator's roundoff w adds up to.
#pragma once

#include <cstdint>

#include "core/observation.hpp"

namespace seamcheck::reference {

struct Precision {
  explicit Precision(DType dtype, const Promises& promises = {});

  // The relative error of a sum of `terms` products, rounded to the data's type.
  double unit(int64_t terms) const;
  // The part of it that the accumulator causes.
  double accumulated(int64_t terms) const;
  // What adds to it if the running sum is declared to be held in 16 bits.
  double running_sum(int64_t terms) const;

  double u;          // Of the data.
  double w;          // Of scores, sums and states: fp32, unless the data are fp64.
  bool narrow;       // The data have 16 bits.
  double underflow;  // The most that a value loses below the data's range.
  // The roundoffs of what is declared to be held in 16 bits, and otherwise 0.
  double score_u, state_u, sum_u;
};

namespace limits {

// fp64 results are held to about 1e-10 of their magnitude, not to their last bit: the reference
// has rounding errors of its own.
inline constexpr double kFp64Unit = 0x1p-38;
inline constexpr double kFp64Accumulator = 0x1p-48;
inline constexpr double kFp64Underflow = 0x1p-400;  // Its square is still a normal number.

// An accumulator's error in w: a few single steps (scaling, a fast exp or rsqrt), a random walk
// over the terms, and a drift, since tensor cores truncate once for every 16 terms.
inline constexpr double kSteps = 8;
inline constexpr double kWalk = 1;
inline constexpr double kDrift = 1.0 / 32;

// An exponential this small may be flushed to zero, or clamped.
inline constexpr double kNegligibleWeight = 0x1p-100;

// Merging in 16 bits rounds the running result once for each rank: a random walk.
inline constexpr double kMergeWalk = 0.5;
// A running sum in 16 bits takes the same walk, with a step for each tile of this many terms.
inline constexpr double kTermsInTile = 16;

}  // namespace limits
}  // namespace seamcheck::reference
