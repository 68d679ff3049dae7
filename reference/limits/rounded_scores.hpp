// What attention's softmax may be off by if its scores are declared to have 16 bits. Rounding a
// large score changes its weight many times over, so these are bounds and not derivatives.
#pragma once

#include "reference/arrays.hpp"

namespace seamcheck::reference::limits::attention {

// The product is rounded, and again when it has been scaled.
inline constexpr double kScoreRoundings = 2;
// Under a softcap, also after the division, the tanh and the multiplication.
inline constexpr double kCapRoundings = 3;
// The bounds take every rounding at its worst, so this share of them counts as a weight's error.
inline constexpr double kMovedShare = 0.25;

struct RoundedScores {
  Array p;
  Column lse;
};

// `terms` is the root-sum-square of each score's terms, for the rounding of a scaled q. `sink` is
// the weight of each row's sink, whose score may be rounded as well.
inline RoundedScores rounded_scores(double u, const Array& s, const Array& terms, const Array& p,
                                    const Column& sink, const Column& lse, double softcap) {
  constexpr double kLargestExponent = 200;  // Enough to lift any weight to 1.
  const double roundings = kScoreRoundings + (softcap > 0 ? kCapRoundings : 0);
  const Array factor = (u * (roundings * s.abs() + terms)).min(kLargestExponent).exp();
  const Column sink_factor =
      (sink > 0).select((u * (sink.log() + lse).abs()).min(kLargestExponent).exp(), 1.0);
  const Array raised = p * factor;
  const Array lowered = p / factor;
  // A weight is greatest when its own score is raised and all others are lowered.
  const auto share = [](const Array& own, const Array& others, const Column& extra) -> Array {
    const Array rest = ((-others).colwise() + others.rowwise().sum()).max(0.0).colwise() + extra;
    return (own > 0).select(own / (own + rest), 0.0);
  };
  return {(share(raised, lowered, sink / sink_factor) - p)
              .max(p - share(lowered, raised, sink * sink_factor)),
          (raised.rowwise().sum() + sink * sink_factor).max(1.0).log()};
}

}  // namespace seamcheck::reference::limits::attention
