// The checks that take further calls of a backend.
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "cases/decoys.hpp"
#include "cases/fill.hpp"
#include "core/error.hpp"
#include "core/plugin.h"
#include "harness/judge/assess.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/diagnose.hpp"
#include "harness/judge/split.hpp"
#include "harness/judge/support.hpp"

namespace seamcheck {
namespace {

using judge::Geometry;
using judge::RowOrigin;

// Makes a leak far larger than the limits of the rows that it reaches.
constexpr double kAmplification = 64;

TensorMap other_inputs(Case c) {
  c.seed ^= 0x5EA3;
  return make_inputs(c);
}

// `inputs`, with other values in the rows for which `stays` does not hold.
TensorMap with_rows_changed(const Case& c, const Geometry& geometry, TensorMap inputs,
                            const std::function<bool(const RowOrigin&)>& stays) {
  TensorMap others = other_inputs(c);
  // A loss counts the tokens of all sequences, so its mask stays.
  const bool is_loss =
      std::ranges::count(c.problem.signature().outputs, Role::loss, &TensorSpec::role) > 0;
  for (const TensorSpec* spec : c.problem.inputs()) {
    if (spec->axis == Axis::shared || is_broadcast(c, *spec) || (is_loss && !spec->linear))
      continue;
    Tensor& changed = others.at(spec->name);
    const int64_t size = element_count(c.problem.row_shape(*spec));
    const int64_t row_bytes = size * size_of(changed.dtype());
    const bool amplifies = spec->linear && !spec->is_gradient();
    for (int64_t row = 0; row < changed.shape()[0]; ++row) {
      if (stays(geometry.origin(*spec, geometry.whole_row(*spec, row)))) {
        std::memcpy(changed.data() + row * row_bytes,
                    inputs.at(spec->name).data() + row * row_bytes, row_bytes);
      } else if (amplifies) {
        for (int64_t i = row * size; i < (row + 1) * size; ++i) {
          changed.set(i, changed.get(i) * kAmplification);
        }
      }
    }
    inputs[spec->name] = changed;
  }
  return inputs;
}

// Returns whether the call gave outputs.
bool record_call(Verdict& verdict, const CallResult& call) {
  if (call.outcome.kind != Outcome::Kind::ok) record_outcome(verdict, call.outcome, false);
  for (const Finding& finding : call.findings) judge::add_finding(verdict, finding);
  return call.outcome.kind == Outcome::Kind::ok;
}

void record_errors(Verdict& verdict, Check check, const std::string& setting,
                   const Observation& observation, const Geometry& geometry,
                   const std::vector<judge::OutputErrors>& errors) {
  for (const judge::OutputErrors& output : errors) {
    if (!output.failed()) continue;
    Finding finding = judge::worst_of(observation, geometry, output);
    finding.check = check;
    finding.message = fmt::format("{}, {}", setting, finding.message);
    judge::add_finding(verdict, std::move(finding));
    if (!verdict.heat_map) verdict.heat_map = judge::heat_map_of(geometry, output);
  }
}

// Whether the real rows of an output are the same, bit for bit.
bool is_identical(const Geometry& geometry, const TensorSpec& spec, const std::vector<Tensor>& a,
                  const std::vector<Tensor>& b) {
  return std::ranges::equal(a, b, [&](Tensor x, Tensor y) {
    if (spec.has_tokens()) {
      x = geometry.placement(spec).pack(x);
      y = geometry.placement(spec).pack(y);
    }
    return std::memcmp(x.data(), y.data(), x.bytes()) == 0;
  });
}

// Gates for each channel must be factored round a reference row. If that is a later one, the future
// reaches earlier outputs through their rounding, and a model can learn to read it there.
bool has_channel_gates(const Problem& problem) {
  return std::ranges::any_of(problem.inputs(), [&](const TensorSpec* spec) {
    return spec->role == Role::log_decay && problem.row_shape(*spec).size() > 1;
  });
}

// Any value of `b` that is not that of `a`, in the rows that are judged.
std::optional<Finding> any_change(const Geometry& geometry, const Observation& a,
                                  const Observation& b, const judge::RowFilter& is_judged) {
  for (const auto& [name, copies] : a.outputs) {
    const TensorSpec& spec = *a.problem.signature().output(name);
    if (!spec.has_tokens() || !b.outputs.contains(name)) continue;
    const int64_t size = element_count(a.problem.row_shape(spec));
    for (const int64_t row : geometry.placement(spec).packed_rows()) {
      for (int64_t i = row * size; i < (row + 1) * size && is_judged(spec, row); ++i) {
        const double before = copies[0].get(i);
        const double after = b.outputs.at(name)[0].get(i);
        if (before == after) continue;
        const RowOrigin at = geometry.origin(spec, row);
        return Finding{
            Check::causality, name,
            fmt::format("after later tokens changed, {} at sequence {}, position {} went "
                        "from {} to {}: its rounding depends on the future, as when "
                        "decays are taken relative to a later row",
                        name, at.sequence, at.position, before, after)};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

// The rows that must not notice are held to their usual limits rather than to their first bits: a
// sound kernel may choose how to round by looking at a whole tile.
void CaseRunner::probe_independence(Verdict& verdict, const Case& c, const Geometry& geometry,
                                    const Observation& first) {
  const bool isolation = c.probe == Probe::isolation;
  const auto is_causal = c.problem.signature().is_causal;
  if (!isolation && (is_causal == nullptr || !is_causal(c.problem))) {
    verdict.warnings.emplace_back("the causality probe was left out: this case is not causal");
    return;
  }
  const std::vector<int64_t>& lengths = c.problem.layout.lengths;
  const auto stays = [&](const RowOrigin& origin) {
    if (origin.sequence < 0) return false;
    if (isolation) return (origin.sequence + c.seed) % 2 == 0;
    return origin.position < (lengths[origin.sequence] + 1) / 2;
  };
  const CallResult second =
      call_backend(c, geometry, with_rows_changed(c, geometry, inputs_, stays));
  if (!record_call(verdict, second)) return;
  const auto is_judged = [&](const TensorSpec& spec, int64_t row) {
    return (isolation || (spec.has_tokens() && !spec.is_gradient())) &&
           stays(geometry.origin(spec, row));
  };
  record_errors(
      verdict, isolation ? Check::isolation : Check::causality,
      isolation ? "after its neighbouring sequences changed" : "after later tokens changed",
      second.observation, geometry, measure(c, geometry, second.observation, is_judged));
  if (isolation || verdict.failed() || !has_channel_gates(c.problem)) return;
  const std::optional<Finding> leak = any_change(geometry, first, second.observation, is_judged);
  if (!leak) return;
  // A backend that does not repeat itself proves nothing by a change.
  const CallResult again = call_backend(c, geometry, inputs_);
  if (record_call(verdict, again) && !any_change(geometry, first, again.observation, is_judged))
    judge::add_finding(verdict, *leak);
}

// Its results are not judged, and the backend may decline it. Returns whether the backend survived.
bool CaseRunner::call_decoy(Verdict& verdict, const Case& decoy) {
  if (undeclared_need(executor_.info(), decoy)) return true;
  const Outcome outcome = call_backend(decoy, make_inputs(decoy)).outcome;
  if (outcome.kind != Outcome::Kind::error) return true;
  record_outcome(
      verdict,
      {outcome.kind, fmt::format("on the earlier call {}: {}", describe(decoy), outcome.message)},
      false);
  return false;
}

// The case came after all its decoys, which shows a cache that keeps its first entry. Here it comes
// after each, which shows one that keeps its last.
void CaseRunner::probe_history(Verdict& verdict, const Case& c, const Geometry& geometry) {
  for (const Case& decoy : decoys_of(c)) {
    if (verdict.failed() || !call_decoy(verdict, decoy)) return;
    const CallResult again = call_backend(c, geometry, inputs_);
    if (!record_call(verdict, again)) return;
    record_errors(verdict, Check::history, "after the call " + describe(decoy), again.observation,
                  geometry, measure(c, geometry, again.observation));
  }
}

// A backend may decline the lengths of some cuts, but not of all.
void CaseRunner::probe_split(Verdict& verdict, const Case& c, const Geometry& geometry,
                             const Observation& first, bool diagnose) {
  std::string declined = c.problem.op + " has no state";
  const auto call = [&](const Case& piece, const TensorMap& inputs) -> std::optional<Observation> {
    CallResult result{undeclared_need(executor_.info(), piece).value_or(Outcome{})};
    if (result.outcome.kind == Outcome::Kind::ok) result = call_backend(piece, inputs);
    if (result.outcome.kind == Outcome::Kind::unsupported) {
      throw InvalidInput(result.outcome.message);
    }
    result.outcome.message =
        fmt::format("on its piece {}: {}", describe(piece), result.outcome.message);
    if (!record_call(verdict, result)) return std::nullopt;
    return std::move(result.observation);
  };
  bool was_split = false;
  for (const judge::Cut& cut : judge::cuts_of(c.problem)) {
    std::optional<Observation> joined;
    try {
      joined = judge::call_in_two(c, first, cut, call);
    } catch (const InvalidInput& reason) {
      declined = reason.what();
      continue;
    }
    if (!joined) return;
    was_split = true;
    const std::vector<judge::OutputErrors> errors = measure(c, geometry, *joined);
    record_errors(verdict, Check::split,
                  fmt::format("in two calls joined by the state, the first with lens={}",
                              fmt::join(cut, ",")),
                  *joined, geometry, errors);
    if (!verdict.failed()) continue;
    if (diagnose) verdict.diagnosis = judge::diagnose(*joined, geometry, *results_, errors);
    return;
  }
  if (was_split) return;
  record_outcome(verdict, {Outcome::Kind::unsupported, "the call cannot be split: " + declined},
                 false);
}

void CaseRunner::probe_repeat(Verdict& verdict, const Case& c, const Geometry& geometry,
                              const Observation& first) {
  if (!record_call(verdict, call_backend(c, geometry, other_inputs(c)))) return;
  const CallResult again = call_backend(c, geometry, inputs_, judge::Prefill::finite);
  if (!record_call(verdict, again)) return;
  record_errors(verdict, Check::repeat, "after a call on other data", again.observation, geometry,
                measure(c, geometry, again.observation));
  const bool promised =
      c.problem.deterministic && (executor_.info().flags & SEAMCHECK_DETERMINISTIC) != 0;
  if (verdict.failed() || !promised) return;
  for (const auto& [name, copies] : again.observation.outputs) {
    const auto earlier = first.outputs.find(name);
    if (earlier != first.outputs.end() &&
        is_identical(geometry, *c.problem.signature().output(name), earlier->second, copies)) {
      continue;
    }
    judge::add_finding(
        verdict, {Check::repeat, name,
                  fmt::format("{} differs between two equal calls, though the backend promises to "
                              "repeat bit for bit",
                              name)});
  }
}

}  // namespace seamcheck
