#include "harness/perf/timeline.hpp"

#include <algorithm>
#include <cmath>

namespace seamcheck::perf {
namespace {

Point point_of(int run, const Benchmark& benchmark) {
  const auto counter = [&benchmark](const char* name) -> double {
    const auto found = benchmark.counters.find(name);
    return found == benchmark.counters.end() ? NAN : std::clamp(found->second, -1e30, 1e30);
  };
  return {.run = run,
          .time = benchmark.timed() ? std::optional(spread_of(benchmark)) : std::nullopt,
          .ceiling_share = counter("ceiling_share"),
          .error_over_limit = counter(error_counter)};
}

}  // namespace

void Timeline::add(Run run, bool continues) {
  const int index = static_cast<int>(runs_.size());
  int previous = continues ? index - 1 : -1;
  for (Benchmark& benchmark : run.benchmarks) {
    Series& series = series_[benchmark.name];
    if (!series.points.empty()) previous = std::max(previous, series.due);
    series.points.push_back(point_of(index, benchmark));
    series.has_worked |= benchmark.timed() && benchmark.error.empty();
    series.latest = std::move(benchmark);
    series.due = index;
  }
  for (auto& [name, series] : series_) {
    if (series.due == previous) series.due = index;
  }
  for (const Acceptance& line : accepted_) {
    // Only a commit's first run may move the level. Its later runs are judged against that.
    if (!line.covers(run) || (previous >= 0 && line.covers(runs_[previous]))) continue;
    for (auto& [name, series] : series_) {
      if (series.due == index && matches(line.pattern, name)) series.accepted = index;
    }
  }
  run.benchmarks = std::vector<Benchmark>();
  runs_.push_back(std::move(run));
}

}  // namespace seamcheck::perf
