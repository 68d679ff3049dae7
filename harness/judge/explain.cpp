#include "harness/judge/explain.hpp"

#include <fmt/core.h>

#include "harness/judge/shrink.hpp"

namespace seamcheck {
namespace {

constexpr double kShrinkSeconds = 4;
// A first call may have been compiling, so only a far longer one is not made again.
constexpr double kLongestRepeat = 120;

Case with_probe(Case c, Probe probe) {
  c.probe = probe;
  return c;
}

}  // namespace

void Explainer::explain(const Case& c, Verdict& verdict) const {
  // A hang would cost its whole deadline again at every step.
  if (verdict.seconds > (verdict.status == Status::error ? kShrinkSeconds : kLongestRepeat)) {
    verdict.warnings.push_back(fmt::format(
        "not shrunk or diagnosed, as the case takes {:.0f} s; `seamcheck shrink` takes the time",
        verdict.seconds));
    return;
  }
  const Verdict again = runner.judge(c, true);
  if (!again.failed()) return blame_history(c, verdict);
  // If the backend fails differently each time, the diagnosis is about the second time.
  if (again.kind() == verdict.kind()) {
    verdict.reason = again.reason;
    verdict.findings = again.findings;
    verdict.heat_map = again.heat_map;
    verdict.diagnosis = again.diagnosis;
  }
  const Case smallest = shrink(c, verdict, runner, kShrinkSeconds);
  const bool has_history = smallest.probe == Probe::history;
  if (!judge_alone(has_history ? with_probe(smallest, Probe::none) : smallest).failed()) {
    return blame_history(c, verdict);
  }
  if (describe(smallest) == verdict.name) return;
  const Verdict small = explain_shrunk(smallest, runner);
  verdict.shrunk = {small.name, command_for(small.name), small.findings, small.diagnosis};
}

// The failure did not come again. Its cause may be a state that the backend keeps between calls.
void Explainer::blame_history(const Case& c, Verdict& verdict) const {
  if (judge_alone(with_probe(c, c.probe == Probe::history ? Probe::none : c.probe)).failed())
    return;
  Case after_decoys = with_probe(c, Probe::history);
  bool fails_again = judge_alone(after_decoys).failed();
  if (!fails_again && c.memory != Memory::dense) {
    after_decoys.memory = Memory::dense;  // Its decoys come in another order.
    fails_again = judge_alone(after_decoys).failed();
  }
  if (fails_again) {
    verdict.command = command_for(describe(after_decoys));
    verdict.diagnosis.cause_id = "earlier_call";
    verdict.diagnosis.cause =
        "the result depends on an earlier call: it is right in a fresh process, and wrong after "
        "calls of the same shapes with other options, offsets or strides, as when a cache's key "
        "omits one";
  } else {
    verdict.diagnosis.cause_id = "not_repeatable";
    verdict.diagnosis.cause =
        "the case passes alone in a fresh process, so the result depends on an earlier call or "
        "varies from run to run; repeat the whole run with --jobs 1";
  }
}

}  // namespace seamcheck
