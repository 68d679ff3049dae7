#include "harness/perf/gate.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "harness/perf/history.hpp"
#include "harness/perf/levels.hpp"
#include "harness/perf/run_file.hpp"

namespace seamcheck::perf {
namespace {

// All that can be said without looking at the times. The rest is left unsettled.
Change change_of(const std::string& name, const Series& series) {
  Change change{.name = name, .peer = name.find("/peer:") != std::string::npos};
  const bool is_accepted = series.accepted == series.due;
  if (series.vanished()) {
    change.outcome = is_accepted ? Outcome::accepted : Outcome::vanished;
    return change;
  }
  const Point& now = series.points.back();
  change.after = now.time;
  change.error = series.latest.error;
  if (now.error_over_limit > 1) {
    change.outcome = Outcome::wrong;
    change.error = fmt::format("{} is {:g}", error_counter, now.error_over_limit);
  } else if (change.error.starts_with("fail: ")) {
    change.outcome = Outcome::wrong;  // as seamcheck_bench says it
  } else if (!now.time || !change.error.empty()) {
    const bool is_new = series.has_worked || series.points.size() == 1;
    change.outcome = is_new ? Outcome::broken : Outcome::errored;
  } else if (std::ranges::count_if(series.points, [](const Point& p) { return !!p.time; }) == 1) {
    change.outcome = Outcome::added;
  } else if (is_accepted) {
    change.outcome = Outcome::accepted;
  }
  return change;
}

std::string label_of(const Run& run) {
  const std::string commit = run.commit.size() == 40 ? run.commit.substr(0, 12) : run.commit;
  return commit + (commit.empty() || run.date.empty() ? "" : " ") + run.date;
}

std::vector<std::string> context_differences(const Run& before, const Run& after) {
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

int Comparison::count(Outcome outcome) const {
  return static_cast<int>(std::ranges::count_if(
      changes, [=](const Change& change) { return !change.peer && change.outcome == outcome; }));
}

int Comparison::exit_code() const {
  if (std::ranges::any_of(changes, &Change::fails)) return 1;
  const int settled = count(Outcome::unchanged) + count(Outcome::faster) + count(Outcome::accepted);
  return settled <= count(Outcome::unsettled) || count(Outcome::suspect) > 0 ? 2 : 0;
}

Comparison judge(const Timeline& timeline, int run, const GateOptions& options) {
  const Run& latest = timeline.runs().at(run);
  Comparison comparison{.options = options,
                        .hardware = latest.hardware,
                        .new_label = label_of(latest),
                        .acceptance_key = acceptance_key(latest)};
  std::vector<const Series*> suite;
  std::vector<bool> is_earlier(run);
  for (const auto& [name, series] : timeline.series()) {
    const bool was_removed = series.accepted > series.points.back().run && series.accepted < run;
    if (series.due != run || was_removed) continue;
    suite.push_back(&series);
    comparison.changes.push_back(change_of(name, series));
    for (const Point& point : series.points) {
      if (point.run < run) is_earlier[point.run] = true;
    }
  }
  const bool has_times = comparison.count(Outcome::unsettled) > 0;
  comparison.needed = judge_levels(suite, comparison.changes, options);
  if (!has_times) comparison.needed = "No benchmark has both a new time and an earlier one.";

  if (const auto earlier = std::count(is_earlier.begin(), is_earlier.end(), true); earlier > 0) {
    const auto last = std::find(is_earlier.rbegin(), is_earlier.rend(), true);
    const Run& previous = timeline.runs()[is_earlier.rend() - last - 1];
    comparison.old_label =
        (earlier > 1 ? fmt::format("{} runs, up to ", earlier) : "") + label_of(previous);
    comparison.notes = context_differences(previous, latest);
  }
  return comparison;
}

Comparison compare(Run before, Run after, const GateOptions& options,
                   const std::vector<Acceptance>& accepted) {
  if (before.hardware != after.hardware) {
    throw InvalidInput(
        fmt::format("the runs are from different hardware, so their times cannot be compared:\n"
                    "  old: {}\n  new: {}",
                    before.hardware, after.hardware));
  }
  const bool is_told_apart = acceptance_key(before) != acceptance_key(after);
  Timeline timeline(accepted);
  timeline.add(std::move(before));
  timeline.add(std::move(after), true);
  Comparison comparison = judge(timeline, 1, options);
  if (!is_told_apart) comparison.acceptance_key.clear();
  return comparison;
}

Comparison compare_with_history(const std::filesystem::path& history, Run after,
                                const GateOptions& options, const std::string& baseline,
                                const std::string& only) {
  Timeline timeline(read_accepted(history));
  for (const std::filesystem::path& file : run_files(history, after.hardware)) {
    Run stored = read_run_file(file);
    if (stored.commit.starts_with(baseline) && !is_same_measurement(stored, after)) {
      timeline.add(selected(std::move(stored), only));
    } else if (is_same_measurement(stored, after) && after.commit.empty()) {
      after.commit = stored.commit;
    }
  }
  const auto earlier = static_cast<int>(timeline.runs().size());
  if (earlier == 0) {
    throw InvalidInput(fmt::format("{} holds no other run{} on this hardware", history.string(),
                                   baseline.empty() ? "" : " of commit " + baseline));
  }
  timeline.add(selected(std::move(after), only));
  return judge(timeline, earlier, options);
}

Run selected(Run run, const std::string& pattern) {
  std::erase_if(run.benchmarks, [&](const Benchmark& b) { return !matches(pattern, b.name); });
  return run;
}

}  // namespace seamcheck::perf
