// The implementation saw other sequences than were meant.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/error.hpp"
#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

using reference::Placement;

Grouping sequences_of(const Placement& placement, bool with_padding) {
  Grouping sequences;
  for (int64_t row = 0; row < std::ssize(placement.origins()); ++row) {
    const RowOrigin& origin = placement.origins()[row];
    if (origin.sequence >= std::ssize(sequences)) sequences.resize(origin.sequence + 1);
    if (origin.real || with_padding) sequences[origin.sequence].push_back(row);
  }
  return sequences;
}

Grouping joined(const Grouping& sequences) {
  Grouping one(1);
  for (const auto& rows : sequences) one[0].insert(one[0].end(), rows.begin(), rows.end());
  return one;
}

// Starts a new sequence at each row for which `starts(row before, row)` holds.
Grouping cut(const Grouping& sequences, const std::function<bool(int64_t, int64_t)>& starts) {
  Grouping parts;
  for (const auto& rows : sequences) {
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (i == 0 || starts(rows[i - 1], rows[i])) parts.emplace_back();
      parts.back().push_back(rows[i]);
    }
  }
  return parts;
}

// The real offsets, divided by cp, address each rank's rows; each slice is read as two chunks.
Grouping by_unpadded_offsets(const Placement& placement, const Layout& layout, int cp) {
  const std::vector<int64_t> offsets = offsets_of(layout.lengths);
  Grouping sequences(layout.sequences());
  for (int64_t i = 0; i < layout.sequences(); ++i) {
    const int64_t begin = offsets[i] / cp;
    const int64_t end = offsets[i + 1] / cp;
    const int64_t middle = begin + (end - begin + 1) / 2;
    for (int chunk = 0; chunk < 2 * cp; ++chunk) {
      const bool early = chunk < cp;
      const auto rows = placement.shard_rows(early ? chunk : 2 * cp - 1 - chunk).begin();
      sequences[i].insert(sequences[i].end(), rows + (early ? begin : middle),
                          rows + (early ? middle : end));
    }
  }
  return sequences;
}

void add_boundary_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  const Layout& layout = problem.layout;
  const Placement& placement = evidence.geometry.placement({});
  const bool padded = layout.tokens() < layout.rows();
  if (padded) {
    list.push_back({"padding_as_tokens", "padding is treated as tokens of its sequence",
                    [&] { return passes_regrouped(evidence, sequences_of(placement, true)); }});
  }
  if (padded && layout.format == Format::thd && layout.lengths != layout.padded) {
    list.push_back(
        {"unpadded_offsets",
         "the unpadded offsets (cu_seqlens) are used as addresses, in place of "
         "cu_seqlens_padded",
         [&] {
           const Sharding& sharding = problem.sharding;
           return passes_regrouped(evidence, by_unpadded_offsets(Placement(layout, {}), layout, 1),
                                   true) ||
                  (sharding.cp > 1 && sharding.sp == 1 &&
                   passes_regrouped(evidence, by_unpadded_offsets(placement, layout, sharding.cp),
                                    true));
         }});
  }
  if (layout.sequences() > 1) {
    list.push_back(
        {"boundaries_ignored",
         "sequence boundaries are ignored: the pack is computed as one sequence", [&, padded] {
           return passes_regrouped(evidence, joined(sequences_of(placement, false))) ||
                  (padded && passes_regrouped(evidence, joined(sequences_of(placement, true))));
         }});
  }
  if (!problem.ignored_offsets.empty()) {
    list.push_back(
        {"offsets_obeyed", "the offsets are obeyed, though bshd and sbhd ignore them", [&] {
           return passes_regrouped(
               evidence, cut(sequences_of(placement, false), [&](int64_t, int64_t row) {
                 return std::ranges::count(problem.ignored_offsets,
                                           placement.origins()[row].position) > 0;
               }));
         }});
  }
}

bool passes_under(const Evidence& evidence, Partition partition) {
  const Problem& problem = evidence.observation.problem;
  Sharding sharding = problem.sharding;
  sharding.partition = partition;
  try {
    validate(problem.layout, sharding);
  } catch (const InvalidInput&) {
    return false;
  }
  const Placement& meant = evidence.geometry.placement({});
  const Placement used(problem.layout, sharding);
  std::vector<int64_t> from;
  for (const RowOrigin& origin : used.origins()) {
    from.push_back(meant.shard_rows(origin.rank)[origin.local_row]);
  }
  // Either the outputs alone were dealt out that way, or the inputs were read that way too.
  Observation dealt = evidence.observation;
  for (auto& [name, copies] : dealt.outputs) {
    if (!problem.signature().output(name)->is_sharded() || from.empty()) continue;
    const Tensor rows = copies[0].reshaped({std::ssize(from), copies[0].size() / std::ssize(from)});
    copies[0] = take_along(rows, 0, from).reshaped(copies[0].shape());
  }
  if (passes_as_measured(evidence, dealt)) return true;
  Grouping sequences = sequences_of(used, false);
  for (auto& rows : sequences) {
    for (int64_t& row : rows) row = from[row];
  }
  return passes_regrouped(evidence, sequences, true);
}

void add_rank_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Sharding& sharding = evidence.observation.problem.sharding;
  const Placement& placement = evidence.geometry.placement({});
  list.push_back({"lost_at_rank_edges",
                  "nothing crosses a rank's edge: the state, halo or keys before it are lost", [&] {
                    const auto& origins = placement.origins();
                    return passes_regrouped(
                        evidence, cut(sequences_of(placement, false), [&](int64_t a, int64_t b) {
                          return origins[a].rank != origins[b].rank;
                        }));
                  }});
  list.push_back({"shard_as_sequence", "each rank takes its own shard for the whole sequence", [&] {
                    std::map<std::pair<int64_t, int>, std::vector<int64_t>> pieces;
                    for (int64_t row = 0; row < std::ssize(placement.origins()); ++row) {
                      const RowOrigin& origin = placement.origins()[row];
                      if (origin.real) pieces[{origin.sequence, origin.rank}].push_back(row);
                    }
                    Grouping sequences;
                    for (const auto& [piece, rows] : pieces) sequences.push_back(rows);
                    return passes_regrouped(evidence, sequences);
                  }});
  for (const Partition other : {Partition::contiguous, Partition::zigzag, Partition::striped}) {
    if (other == sharding.partition || sharding.cp == 1) continue;
    list.push_back({"other_partition",
                    fmt::format("the shards are taken as {}, but the case declares {}",
                                to_string(other), to_string(sharding.partition)),
                    [&, other] { return passes_under(evidence, other); }});
  }
}

// Each sequence may start afresh at its first wrong token.
void add_restart_hypothesis(Hypotheses& list, const Evidence& evidence) {
  const auto first = std::ranges::find_if(evidence.errors, &OutputErrors::failed);
  if (!first->spec->has_tokens() || first->spec->is_gradient() || first->spec->axis == Axis::key)
    return;
  const Placement& placement = evidence.geometry.placement({});
  std::map<int64_t, int64_t> restarts;
  for (const int64_t row : first->wrong_rows)
    restarts.emplace(placement.origins()[row].sequence, row);
  const RowOrigin& example = placement.origins()[restarts.begin()->second];
  list.push_back(
      {"restarts",
       fmt::format("sequence {} starts afresh at position {}: the state or context before "
                   "it is lost, as at an unconnected rank or chunk edge",
                   example.sequence, example.position),
       [&, restarts] {
         return passes_regrouped(
             evidence, cut(sequences_of(placement, false), [&](int64_t, int64_t row) {
               const auto restart = restarts.find(placement.origins()[row].sequence);
               return restart != restarts.end() && restart->second == row;
             }));
       }});
}

}  // namespace

void add_layout_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  add_boundary_hypotheses(list, evidence);
  if (problem.sharding.ranks() > 1) add_rank_hypotheses(list, evidence);
  if (problem.signature().is_causal != nullptr) add_restart_hypothesis(list, evidence);
}

}  // namespace seamcheck::judge
