// Another selection than the reference's is right if its structure is, and if no block that it
// drops beats one that it keeps by more than the slack of their two scores.
#pragma once

#include <fmt/core.h>

#include <cmath>
#include <span>
#include <vector>

#include "reference/arrays.hpp"
#include "reference/limits/precision.hpp"
#include "reference/range.hpp"
#include "reference/reference.hpp"

namespace seamcheck::reference::limits::qsa_select {

// Selection scores stay in the accumulator's type.
inline constexpr double kScore = 2;
// If they are declared to have 16 bits: each head's product, their sum, and its scaling.
inline constexpr double kScoreRoundings = 3;
// In the composite op, the share of the normed operands' limits that their errors reach as a
// standard deviation, times the number of deviations allowed.
inline constexpr double kOperandShare = 0.5;

// How far off the score of each block in `ids` may be. `dots` has a row for every candidate.
inline Column slack(const Precision& precision, const Vectors& q, const Vectors& k,
                    const Row& gains, const Array& dots, Range ids) {
  const auto of_blocks = [&](const Array& x) { return x.middleRows(ids.begin, ids.size()); };
  Array variance = Array::Zero(ids.size(), dots.cols());
  if (q.limit.size() > 0) {
    variance = kOperandShare * kOperandShare *
               (matmul(of_blocks(k.value).square(), q.limit.square().transpose()) +
                matmul(of_blocks(k.limit).square(), q.value.square().transpose()));
  }
  const Array k_norms = norms(of_blocks(k.value));
  const Array q_norms = norms(q.value).transpose();
  const Array error = kScore * precision.accumulated(q.value.cols()) * matmul(k_norms, q_norms) +
                      kScoreRoundings * precision.score_u * of_blocks(dots).max(0.0);

  // A head that is negative by more than its error gives exactly 0.
  const Array counts = (of_blocks(dots) + error + variance.sqrt() > 0).cast<double>();
  const Array shares = counts.rowwise() * gains.abs();
  return ((shares * error).rowwise().sum() + (shares.square() * variance).rowwise().sum().sqrt()) /
         std::sqrt(q.value.cols());
}

// Checks that `ids` lists `count` different candidates besides fillers, and marks them in `kept`.
inline SelectionVerdict judge_structure(std::span<const int32_t> ids, int64_t count,
                                        std::vector<bool>& kept) {
  int64_t listed = 0;
  for (const int32_t id : ids) {
    if (id == -1) continue;
    if (id < 0 || id >= std::ssize(kept)) {
      return {kInfinity,
              fmt::format("lists block {}, but has {} complete blocks", id, kept.size())};
    }
    if (kept[id]) return {kInfinity, fmt::format("lists block {} twice", id)};
    kept[id] = true;
    ++listed;
  }
  if (listed != count) return {kInfinity, fmt::format("keeps {} blocks, not {}", listed, count)};
  return {};
}

// Holds the surest winner among the dropped blocks against the surest loser among the kept ones.
inline SelectionVerdict judge_scores(const Column& scores, const Column& slacks,
                                     const std::vector<bool>& kept) {
  const Column least = scores - slacks;
  const Column most = scores + slacks;
  int64_t winner = -1;
  int64_t loser = -1;
  for (int64_t b = 0; b < scores.size(); ++b) {
    if (kept[b] && (loser < 0 || most[b] < most[loser])) loser = b;
    if (!kept[b] && (winner < 0 || least[b] > least[winner])) winner = b;
  }
  const double lead = scores[winner] - scores[loser];
  if (lead <= 0) return {};
  const double allowed = slacks[winner] + slacks[loser];
  if (lead <= allowed) return {lead / allowed, ""};
  return {lead / allowed,
          fmt::format("drops block {} (score {:.8g}) but keeps block {} (score {:.8g}); rounding "
                      "explains a gap of {:.3g} at most",
                      winner, scores[winner], loser, scores[loser], allowed)};
}

}  // namespace seamcheck::reference::limits::qsa_select
