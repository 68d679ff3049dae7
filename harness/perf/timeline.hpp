// The runs of one hardware, turned into a series for each benchmark.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/perf/accepted.hpp"
#include "harness/perf/statistics.hpp"

namespace seamcheck::perf {

// One benchmark in one run. An unknown counter is NaN.
struct Point {
  int run = 0;
  std::optional<Spread> time;
  double ceiling_share = 0;
  double error_over_limit = 0;
};

struct Series {
  std::vector<Point> points;
  Benchmark latest;
  bool has_worked = false;  // some run timed it without an error
  int due = 0;              // the latest run of its suite, whether or not that run has it
  int accepted = -1;        // the latest run in which a change of it was accepted

  bool vanished() const { return points.back().run < due; }
};

class Timeline {
 public:
  explicit Timeline(std::vector<Acceptance> accepted = {}) : accepted_(std::move(accepted)) {}

  // Takes the runs oldest first, and keeps only a few numbers for each of their benchmarks. A run
  // continues the suite of the latest run that shares a benchmark with it, since one machine may
  // hold several unrelated suites. With `continues`, it follows the latest run in any case.
  void add(Run run, bool continues = false);

  // Without their benchmarks.
  const std::vector<Run>& runs() const { return runs_; }
  const std::map<std::string, Series>& series() const { return series_; }

 private:
  std::vector<Acceptance> accepted_;
  std::vector<Run> runs_;
  std::map<std::string, Series> series_;
};

}  // namespace seamcheck::perf
