// Every constant of the error limits, with the roundings that it permits. A reference gives each
// value a magnitude m, its size before cancellation, and the limit is
//
//   c * (unit * m + underflow)
//
// where `unit` is the data's unit roundoff u, plus what the accumulator's roundoff w adds up to.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace seamcheck::reference {

struct Precision {
  explicit Precision(DType dtype);

  // The relative error of a sum of `terms` products, rounded to the data's type.
  double unit(int64_t terms) const;
  // The part of it that the accumulator causes.
  double accumulated(int64_t terms) const;

  double u;          // Of the data.
  double w;          // Of scores, sums and states: fp32, unless the data are fp64.
  bool narrow;       // The data have 16 bits.
  double underflow;  // The most that a value loses below the data's range.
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

namespace attention {
// P, each rank's or head's partial result, and the result are rounded to the data's type.
inline constexpr double kOutput = 5;
// The same for dv, where a row's rounding of P can be alike for all keys, and heads are summed.
inline constexpr double kValueGradient = 7;
// So are dS, and the o from which rowsum(do * o) is taken.
inline constexpr double kScoreGradient = 7;  // dq and dk.
// Nothing on the way to lse is rounded to the data's type: not a scaled q, nor the summed P.
inline constexpr double kLse = 8;
// For 16-bit data, the exponentials may come from a polynomial with this relative error.
inline constexpr double kCheapExponential = 1e-4;
// A score is off by this many w of scale |q| |k| + |lse|.
inline constexpr double kScore = 3;
// If one channel makes a score large, adding each of the others rounds at that size.
inline constexpr double kScoreWalk = 0.75;
}  // namespace attention

namespace qsa {
// The mean, the normed value, the gain, cos and sin, their products and their sum may each be
// rounded to the data's type.
inline constexpr double kNormAndRotation = 10;
// The frequency and the angle are computed in the accumulator's type. The angle is off by w times
// (kAngle + |log frequency|) of itself, and sin and cos by kSteps more.
inline constexpr double kAngle = 2;
// Selection scores stay in the accumulator's type.
inline constexpr double kScore = 2;
// In the composite op, the share of the normed operands' limits that their errors reach as a
// standard deviation, times the number of deviations allowed.
inline constexpr double kOperandShare = 0.5;
}  // namespace qsa

namespace gdn {
// Normed q and k, each chunk's triangular inverse and score matrices, the written values, the
// state as an operand, and their gradients are rounded to the data's type. The state is carried
// from chunk to chunk in the accumulator's type.
inline constexpr double kOutput = 8;  // o and ht.
inline constexpr double kGradient = 8;
// Tokens whose rounding errors add up before the delta rule can correct them.
inline constexpr int64_t kChunk = 64;
// The share of those writes' root-sum-square that counts beside the state's own size.
inline constexpr double kWriteShare = 0.5;
// Where a key and its beta repeat, the inverse's errors have one sign. They add up by this much for
// each repeat, instead of as a root.
inline constexpr double kRepeatDrift = 1.0 / 8;
// For 16-bit data the inverse may be multiplied out in TF32. That truncates, so these errors have
// one sign wherever keys overlap.
inline constexpr double kInverseTruncation = 0x1p-10;
// The product of a state and its gradient, in dg, may be summed as a tree in the data's type.
inline constexpr double kStateProduct = 3;
// Decay is the exponential of a difference of running sums of g, each off by this many w of
// itself. A gate counts up to kStrongestGate: a sum that a harder reset swamps is an error.
inline constexpr double kGateSum = 2;
inline constexpr double kStrongestGate = 1e4;
// A decay applied token by token may be rounded the same way each time: w per token of memory.
inline constexpr double kDecayDrift = 0.25;
// Underflows that one entry of a state collects.
inline constexpr double kUnderflows = 4;
}  // namespace gdn

namespace conv1d {
// Weights, products, the sum before the activation, its gradient and the result may be rounded to
// the data's type. Sums over tokens stay in the accumulator's type until their end.
inline constexpr double kOutput = 5;
}  // namespace conv1d

}  // namespace limits
}  // namespace seamcheck::reference
