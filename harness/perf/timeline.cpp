#include "harness/perf/timeline.hpp"

#include <algorithm>
#include <cmath>

namespace seamcheck::perf {
namespace {

Point point_of(int run, const Benchmark& benchmark, const std::optional<Spread>& times) {
  const auto counter = [&benchmark](const char* name) {
    const auto found = benchmark.counters.find(name);
    if (found == benchmark.counters.end()) return NAN;
    return static_cast<float>(std::clamp(found->second, -1e30, 1e30));
  };
  const Spread spread = times.value_or(Spread{NAN, NAN, NAN});
  return {.run = run,
          .low = static_cast<float>(spread.low),
          .median = static_cast<float>(spread.median),
          .high = static_cast<float>(spread.high),
          .ceiling_share = counter("ceiling_share"),
          .error_over_limit = counter("error_over_limit")};
}

}  // namespace

void Timeline::add(Run run) {
  std::vector<const Benchmark*> before;
  for (const Benchmark& benchmark : run.benchmarks) {
    const auto found = last_timed_.find(benchmark.name);
    before.push_back(found == last_timed_.end() ? nullptr : &found->second.benchmark);
  }
  const std::vector<Change> changes = judge_changes(before, run.benchmarks, options_);

  // The latest run that shares a benchmark: one machine may hold several unrelated suites.
  int baseline = -1;
  for (std::size_t i = 0; i < changes.size(); ++i) {
    Benchmark& benchmark = run.benchmarks[i];
    Series& series = series_[benchmark.name];
    const int point = static_cast<int>(series.points.size());
    if (point > 0) baseline = std::max(baseline, series.points.back().run);
    series.points.push_back(point_of(static_cast<int>(runs_.size()), benchmark, changes[i].after));
    if (benchmark.timed()) {
      Timed& last = last_timed_[benchmark.name];
      if (changes[i].outcome == Outcome::slower) series.steps.push_back({last.point, point});
      last = {benchmark, point};
    }
    series.latest = std::move(benchmark);
    series.vanished = false;
  }
  for (auto& [name, series] : series_) {
    if (series.points.back().run == baseline) series.vanished = true;
  }
  run.benchmarks = std::vector<Benchmark>();
  runs_.push_back(std::move(run));
}

}  // namespace seamcheck::perf
