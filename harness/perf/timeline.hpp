// The runs of one hardware, turned into a series for each benchmark, with the gate's findings.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/perf/gate.hpp"

namespace seamcheck::perf {

// One benchmark in one run. Whatever is unknown is NaN.
struct Point {
  int run = 0;
  float low = 0;
  float median = 0;
  float high = 0;
  float ceiling_share = 0;
  float error_over_limit = 0;
};

// A clear slowdown from one point of a series to a later one.
struct Step {
  int from = 0;
  int to = 0;
};

struct Series {
  std::vector<Point> points;
  std::vector<Step> steps;
  Benchmark latest;
  bool vanished = false;  // the run that followed its latest lacks it
};

class Timeline {
 public:
  explicit Timeline(const GateOptions& options) : options_(options) {}

  // Takes the runs oldest first, and keeps only a few numbers for each of their benchmarks.
  void add(Run run);

  // Without their benchmarks.
  const std::vector<Run>& runs() const { return runs_; }
  const std::map<std::string, Series>& series() const { return series_; }

 private:
  struct Timed {
    Benchmark benchmark;
    int point = 0;
  };

  GateOptions options_;
  std::vector<Run> runs_;
  std::map<std::string, Series> series_;
  std::map<std::string, Timed> last_timed_;  // so that an error does not hide a slowdown
};

}  // namespace seamcheck::perf
