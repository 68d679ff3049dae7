// The steps of a softmax on a tile of scores, which has a row for each key and a column for each
// query.
#pragma once

#include <array>
#include <limits>

#include "optimized/cpu/matrix.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Turns each score u into cap * tanh(u / cap), and writes the derivative of that to `slopes`.
inline void cap_scores(Matrix scores, float cap, Matrix slopes) {
  for (int64_t j = 0; j < scores.rows; ++j) {
    for (int64_t column = 0; column < scores.columns; column += kLanes) {
      const Lanes u = lanes_at(scores[j] + column);
      const Lanes x = u / cap;
      const Lanes small = exponential(2 * (x < 0 ? x : -x));
      const Lanes inverse = 1 / (1 + small);
      const Lanes far = cap * (1 - small) * inverse;
      // Near 0, 1 - small cancels. Lambert's continued fraction is exact to fp32 up to |x| = 1.
      const Lanes square = x * x;
      const Lanes near = u * ((135135 + square * (17325 + square * (378 + square))) /
                              (135135 + square * (62370 + square * (3150 + square * 28))));
      put(scores[j] + column, square < 1 ? near : (x < 0 ? -far : far));
      put(slopes[j] + column, 4 * small * inverse * inverse);
    }
  }
}

// Subtracting it from a score of -inf gives -inf, where subtracting -inf would give NaN.
inline Lanes finite_or_zero(Lanes offset) { return offset == kMinusInfinity ? Lanes{} : offset; }

struct RunningSoftmax {
  std::array<float, kTile> maximum;
  std::array<float, kTile> sum;
  std::array<float, kTile> shrink;  // What the last tile's new maximum did to earlier weights.

  // Turns the scores into weights, relative to the maximum so far.
  void extend(Matrix scores) {
    for (int64_t column = 0; column < scores.columns; column += kLanes) {
      const Lanes before = lanes_at(&maximum[column]);
      Lanes highest = before;
      for (int64_t j = 0; j < scores.rows; ++j)
        highest = larger(highest, lanes_at(scores[j] + column));
      const Lanes offset = finite_or_zero(highest);
      Lanes added{};
      for (int64_t j = 0; j < scores.rows; ++j) {
        const Lanes weight = exponential(lanes_at(scores[j] + column) - offset);
        put(scores[j] + column, weight);
        added += weight;
      }
      const Lanes factor = exponential(before - offset);
      put(&maximum[column], highest);
      put(&shrink[column], factor);
      put(&sum[column], lanes_at(&sum[column]) * factor + added);
    }
  }
};

// Turns scores into P, and dP into dS = P (dP - do . o).
inline void differentiate_softmax(Matrix scores, Matrix d_scores, const float* lse,
                                  const float* delta) {
  for (int64_t column = 0; column < scores.columns; column += kLanes) {
    const Lanes offset = finite_or_zero(lanes_at(lse + column));
    const Lanes mean = lanes_at(delta + column);
    for (int64_t j = 0; j < scores.rows; ++j) {
      const Lanes weight = exponential(lanes_at(scores[j] + column) - offset);
      put(scores[j] + column, weight);
      put(d_scores[j] + column, weight * (lanes_at(d_scores[j] + column) - mean));
    }
  }
}

}  // namespace seamcheck::optimized::cpu
