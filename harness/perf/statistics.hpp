// Is a difference between two sets of timings more than their noise?
#pragma once

#include <vector>

#include "harness/perf/run.hpp"

namespace seamcheck::perf {

// With fewer on either side, no difference is clear.
inline constexpr int min_repetitions = 3;

// `values` must not be empty.
double median(std::vector<double> values);

// The median and the quartiles. From aggregates, the quartiles are those of a normal distribution.
struct Spread {
  double low = 0;
  double median = 0;
  double high = 0;
  int64_t repetitions = 0;
};

// The benchmark must be timed.
Spread spread_of(const Benchmark& benchmark);

// The chance that Student's t with `degrees` of freedom exceeds `t`.
double student_tail(double t, double degrees);

// The one-sided p-value of "`slow` takes longer than `fast`".
//
// Two tests run on the logarithms of the times: Welch's, which has power with few repetitions,
// and Yuen's, on means trimmed by a fifth at each end, which a stalled repetition does not blind.
// The smaller p-value is doubled, to pay for the choice. A rank test would not do: with five
// repetitions its p-value is never below 1/252, too large for a suite of 200 benchmarks.
double slowdown_p_value(const Benchmark& fast, const Benchmark& slow);

}  // namespace seamcheck::perf
