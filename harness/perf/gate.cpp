#include "harness/perf/gate.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "core/error.hpp"

namespace seamcheck::perf {
namespace {

bool is_peer(const std::string& name) { return name.find("/peer:") != std::string::npos; }

// `level` is the p-value below which this one benchmark's change is clear.
Change judge_change(const Benchmark* before, const Benchmark& after, double threshold,
                    double level) {
  Change change{.name = after.name, .peer = is_peer(after.name), .error = after.error};
  if (before != nullptr && before->timed()) change.before = spread_of(*before);
  if (after.timed()) change.after = spread_of(after);
  if (!change.after) {
    change.outcome = change.before ? Outcome::broken : Outcome::errored;
  } else if (!change.before) {
    change.outcome = Outcome::added;
  } else {
    change.ratio = change.after->median / change.before->median;
    const double limit = 1 + threshold + 1e-12;  // exactly the threshold is not above it
    if (change.ratio > limit) {
      change.outcome =
          slowdown_p_value(*before, after) < level ? Outcome::slower : Outcome::inconclusive;
    } else if (1 / change.ratio > limit) {
      change.outcome =
          slowdown_p_value(after, *before) < level ? Outcome::faster : Outcome::inconclusive;
    }
  }
  return change;
}

std::string label_of(const Run& run) {
  const std::string commit = run.commit.size() == 40 ? run.commit.substr(0, 12) : run.commit;
  return commit + (commit.empty() || run.date.empty() ? "" : " ") + run.date;
}

std::vector<std::string> context_differences(const Run& before, const Run& after) {
  if (is_same_measurement(before, after)) return {"old and new are the same measurement"};
  std::vector<std::string> notes;
  for (const char* key : {"driver", "host_name", "mhz_per_cpu", "library_build_type"}) {
    const std::string was = before.context_value(key);
    const std::string is = after.context_value(key);
    if (was != is && !was.empty() && !is.empty()) {
      notes.push_back(fmt::format("{} was {} and is {}", key, was, is));
    }
  }
  return notes;
}

}  // namespace

bool Comparison::fails() const {
  return std::any_of(changes.begin(), changes.end(), [](const Change& c) { return c.fails(); });
}

int Comparison::count(Outcome outcome) const {
  return static_cast<int>(std::count_if(changes.begin(), changes.end(), [=](const Change& change) {
    return !change.peer && change.outcome == outcome;
  }));
}

std::vector<Change> judge_changes(const std::vector<const Benchmark*>& before,
                                  const std::vector<Benchmark>& after, const GateOptions& options) {
  // Bonferroni's rule: every benchmark that could fail the gate gets an equal share of the risk.
  int gated = 0;
  for (std::size_t i = 0; i < after.size(); ++i) {
    gated += before[i] != nullptr && !is_peer(after[i].name);
  }
  const double level = options.significance / std::max(gated, 1);
  std::vector<Change> changes;
  changes.reserve(after.size());
  for (std::size_t i = 0; i < after.size(); ++i) {
    changes.push_back(judge_change(before[i], after[i], options.threshold, level));
  }
  return changes;
}

Comparison compare(const Run& before, const Run& after, const GateOptions& options) {
  if (before.hardware != after.hardware) {
    throw InvalidInput(
        fmt::format("the runs are from different hardware, so their times cannot be compared:\n"
                    "  old: {}\n  new: {}",
                    before.hardware, after.hardware));
  }
  std::unordered_map<std::string_view, const Benchmark*> unmatched;
  for (const Benchmark& benchmark : before.benchmarks) unmatched[benchmark.name] = &benchmark;
  std::vector<const Benchmark*> earlier;
  for (const Benchmark& benchmark : after.benchmarks) {
    const auto node = unmatched.extract(benchmark.name);
    earlier.push_back(node ? node.mapped() : nullptr);
  }
  std::vector<Change> changes = judge_changes(earlier, after.benchmarks, options);
  if (std::none_of(changes.begin(), changes.end(), [](const Change& c) { return c.before; })) {
    throw InvalidInput(fmt::format(
        "nothing to compare: none of the new run's {} benchmarks has a time in the old run, of "
        "whose {} benchmarks {} vanished",
        after.benchmarks.size(), before.benchmarks.size(), unmatched.size()));
  }
  for (const Benchmark& benchmark : before.benchmarks) {
    if (!unmatched.contains(benchmark.name)) continue;
    changes.push_back(
        {.name = benchmark.name, .outcome = Outcome::vanished, .peer = is_peer(benchmark.name)});
    if (benchmark.timed()) changes.back().before = spread_of(benchmark);
  }
  std::stable_sort(changes.begin(), changes.end(), [](const Change& a, const Change& b) {
    return std::tie(a.peer, a.outcome, b.ratio) < std::tie(b.peer, b.outcome, a.ratio);
  });
  return {.options = options,
          .hardware = after.hardware,
          .old_label = label_of(before),
          .new_label = label_of(after),
          .changes = std::move(changes),
          .notes = context_differences(before, after)};
}

}  // namespace seamcheck::perf
