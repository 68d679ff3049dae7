#include "harness/judge/case_runner.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "cases/decoys.hpp"
#include "cases/fill.hpp"
#include "core/crash_note.hpp"
#include "core/error.hpp"
#include "core/plugin.h"
#include "harness/judge/assess.hpp"
#include "harness/judge/diagnose.hpp"
#include "harness/judge/sample.hpp"
#include "harness/judge/stopwatch.hpp"
#include "harness/judge/support.hpp"

namespace seamcheck {
namespace {

using judge::Geometry;
using judge::OutputErrors;

bool same_tensors(const TensorMap& a, const TensorMap& b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) {
    return std::ranges::equal(std::span(x.second.data(), x.second.bytes()),
                              std::span(y.second.data(), y.second.bytes()));
  });
}

std::string broken_rule(const Problem& problem) {
  try {
    validate(problem);
  } catch (const InvalidInput& error) {
    return error.what();
  }
  return "it is marked expect=refuse";
}

bool has_padding(const Problem& problem) {
  return problem.layout.tokens() < problem.layout.rows() ||
         problem.keys().tokens() < problem.keys().rows();
}

Promises promises_of(uint32_t flags, DType data) {
  const auto held_in = [&](uint32_t bf16, uint32_t rounded) {
    if ((flags & bf16) != 0) return DType::bf16;
    return (flags & rounded) != 0 ? data : DType::fp32;
  };
  return {.zero_padding = (flags & SEAMCHECK_ZERO_PADDING) != 0,
          .accumulate = held_in(SEAMCHECK_BF16_ACCUMULATION, 0),
          .score_dtype = held_in(SEAMCHECK_BF16_SCORES, SEAMCHECK_ROUNDED_SCORES),
          .state_dtype = held_in(SEAMCHECK_BF16_STATE, SEAMCHECK_ROUNDED_STATE),
          .sum_dtype = held_in(SEAMCHECK_BF16_SUMS, SEAMCHECK_ROUNDED_SUMS)};
}

}  // namespace

void record_outcome(Verdict& verdict, const Outcome& outcome, bool expect_refusal) {
  if (outcome.kind != Outcome::Kind::refused) {
    verdict.status = outcome.kind == Outcome::Kind::error ? Status::error : Status::unsupported;
    verdict.reason = outcome.message;
  } else if (!expect_refusal) {
    judge::add_finding(verdict,
                       {Check::refused_valid, "", "a valid case was refused: " + outcome.message});
  }
}

Verdict CaseRunner::judge(const Case& c, bool diagnose) {
  const judge::Stopwatch stopwatch;
  Verdict verdict = judge::blank_verdict(c.problem);
  verdict.name = verdict.descriptor = describe(c);
  verdict.is_invalid_case = c.expect_refusal;
  verdict.fitted = c.fitted;
  const CrashNote note(verdict.name);
  judge_into(verdict, c, diagnose);
  verdict.seconds = stopwatch.seconds();
  return verdict;
}

void CaseRunner::judge_into(Verdict& verdict, const Case& c, bool diagnose) {
  check_memory(c.problem);
  // run() asks too, so a round trip of its own pays only before large data.
  constexpr int64_t kManyRows = 2048;
  const Outcome support = c.problem.layout.rows() < kManyRows
                              ? undeclared_need(executor_.info(), c).value_or(Outcome{})
                              : ask_support(executor_, c);
  if (support.kind != Outcome::Kind::ok) return record_outcome(verdict, support, c.expect_refusal);
  const Geometry geometry(c.problem);
  const std::string key = reference_key(c);
  if (key != key_) {
    key_.clear();
    results_.reset();
    inputs_.clear();
    inputs_ = make_inputs(c);
    key_ = key;
  }

  if (c.probe == Probe::history && !c.expect_refusal) {
    for (const Case& decoy : decoys_of(c)) {
      if (!call_decoy(verdict, decoy)) return;
    }
  }
  const CallResult first = call_backend(c, geometry, inputs_);
  if (first.outcome.kind != Outcome::Kind::ok) {
    return record_outcome(verdict, first.outcome, c.expect_refusal);
  }
  if (c.expect_refusal) {
    return judge::add_finding(verdict, {Check::accepted_invalid, "",
                                        "an invalid case was run: " + broken_rule(c.problem)});
  }
  if (first.observation.outputs.empty()) {
    return record_outcome(verdict, {Outcome::Kind::unsupported, "the backend gave no output"},
                          false);
  }

  for (const Finding& finding : first.findings) judge::add_finding(verdict, finding);
  const std::vector<OutputErrors> errors = measure(c, geometry, first.observation);
  judge::assess(first.observation, geometry, errors, verdict);
  verdict.sampled_rows = judge::sampled_rows(*results_);
  if (verdict.failed()) {
    if (diagnose)
      verdict.diagnosis = judge::diagnose(first.observation, geometry, *results_, errors);
    blame_padding(verdict, c, geometry, diagnose);
  } else if (c.probe == Probe::repeat) {
    probe_repeat(verdict, c, geometry, first.observation);
  } else if (c.probe == Probe::history) {
    probe_history(verdict, c, geometry);
  } else if (c.probe == Probe::split) {
    probe_split(verdict, c, geometry, first.observation, diagnose);
  } else if (c.probe != Probe::none) {
    probe_independence(verdict, c, geometry, first.observation);
  }
}

CallResult CaseRunner::call_backend(const Case& c, const TensorMap& packed) {
  return call_backend(c, Geometry(c.problem), packed);
}

CallResult CaseRunner::call_backend(const Case& c, const Geometry& geometry,
                                    const TensorMap& packed, judge::Prefill prefill) {
  const uint32_t flags = executor_.info().flags;
  Case posed = c;
  if (c.poison == Poison::nan && (flags & SEAMCHECK_FINITE_PADDING) != 0)
    posed.poison = Poison::large;

  CallResult result;
  Observation& observation = result.observation;
  observation.problem = c.problem;
  observation.promises = promises_of(flags, c.problem.dtype);
  for (const TensorSpec* spec : c.problem.inputs()) {
    const Tensor& input = packed.at(spec->name);
    observation.inputs[spec->name] =
        spec->has_tokens() ? geometry.placement(*spec).unpack(input, poison_value(posed, *spec))
                           : input;
  }

  const judge::Staging staging(c, geometry, prefill);
  const std::span<std::byte> arena = executor_.arena(staging.bytes());
  staging.write(observation.inputs, arena);
  result.outcome = executor_.run(staging.job());
  if (result.outcome.kind != Outcome::Kind::ok) return result;
  result.findings = staging.read(arena, observation);
  if (result.outcome.workspace_overrun) {
    result.findings.push_back(
        {Check::guard_band, "workspace", "a rank wrote outside its workspace"});
  }
  for (const std::string& name : result.outcome.skipped) observation.outputs.erase(name);
  return result;
}

const reference::Results& CaseRunner::results_for(const Case& c, const Geometry& geometry,
                                                  const Observation& observation) {
  // Which rows are sampled depends on the outputs too.
  if (c.sample > 0) {
    return results_.emplace(judge::evaluate_sample(
        observation, geometry, {.others = c.sample, .most_edges = 256, .key_heads = 2}));
  }
  TensorMap fed;
  for (const auto& [name, copies] : observation.outputs) {
    const TensorSpec& spec = *c.problem.signature().output(name);
    if (spec.feeds_reference) fed[name] = geometry.placement(spec).pack(copies[0]);
  }
  if (results_ && same_tensors(fed, results_fed_by_)) return *results_;

  results_fed_by_ = fed;
  fed.insert(inputs_.begin(), inputs_.end());
  results_.reset();
  return results_.emplace(reference::evaluate(c.problem, fed, std::nullopt, observation.promises));
}

std::vector<OutputErrors> CaseRunner::measure(const Case& c, const Geometry& geometry,
                                              const Observation& observation,
                                              const judge::RowFilter& filter) {
  return judge::measure(observation, geometry, results_for(c, geometry, observation), filter);
}

// Many sound kernels multiply padding by 0, so NaN and finite poison are told apart.
void CaseRunner::blame_padding(Verdict& verdict, const Case& c, const Geometry& geometry,
                               bool diagnose) {
  if (verdict.findings[0].check != Check::value || c.poison == Poison::zero ||
      c.problem.signature().moves_rows || !has_padding(c.problem)) {
    return;
  }
  const auto passes_with = [&](Poison poison) {
    Case milder = c;
    milder.poison = poison;
    const CallResult again = call_backend(milder, geometry, inputs_);
    if (again.outcome.kind != Outcome::Kind::ok) return false;
    const std::vector<OutputErrors> errors = measure(c, geometry, again.observation);
    // Poison can hide a cause, as when it might be the source of any NaN.
    if (diagnose && poison == Poison::zero && verdict.diagnosis.cause_id.empty()) {
      const Diagnosis found = judge::diagnose(again.observation, geometry, *results_, errors);
      verdict.diagnosis.cause = found.cause;
      verdict.diagnosis.cause_id = found.cause_id;
    }
    return std::ranges::none_of(errors, &OutputErrors::failed);
  };
  if (!passes_with(Poison::zero)) return;
  const bool only_nan = c.poison == Poison::nan && passes_with(Poison::large);
  for (Finding& finding : verdict.findings) {
    if (finding.check != Check::value) continue;
    finding.check = only_nan ? Check::nan_padding : Check::finite_padding;
    finding.message += only_nan ? "; it is right when input padding is finite"
                                : "; it is right when input padding is 0";
  }
  verdict.reason = verdict.findings[0].message;
}

}  // namespace seamcheck
