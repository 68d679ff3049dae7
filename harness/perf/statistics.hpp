// Is a difference between timings more than their noise?
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "harness/perf/run.hpp"

namespace seamcheck::perf {

// With fewer, a run does not show its own noise.
inline constexpr int min_repetitions = 3;

// `values` must not be empty.
double quantile(std::vector<double> values, double share);
double median(std::vector<double> values);

// A level that lasts fewer runs may have been luck, or a stall.
inline constexpr std::size_t runs_of_a_level = 3;

// The chance that Student's t with `degrees` of freedom exceeds `t`.
double student_tail(double t, double degrees);

// An estimate of the variance of the logarithm of a time. With no degrees, it is unknown.
struct Noise {
  double variance = 0;
  double degrees = 0;

  // The one-sided p-value of a rise by `difference`.
  double p_value(double difference) const;
  // For a change that rests on a run or two. Stalls make large changes far more common than they
  // would be under normal noise, however well its variance is known.
  Noise heavy_tailed() const { return {variance, std::min(degrees, 4.0)}; }
  Noise operator*(double factor) const { return {variance * factor, degrees}; }
  // Of a sum of independent terms, by Welch's rule.
  Noise operator+(const Noise& other) const;
};

// The median and the quartiles. From aggregates, the quartiles are those of a normal distribution.
struct Spread {
  double low = 0;
  double median = 0;
  double high = 0;
  int64_t repetitions = 0;
  Noise noise;  // of the median, as far as the repetitions of this one run show it
};

// The benchmark must be timed.
Spread spread_of(const Benchmark& benchmark);

// The noise of one value of a series, from how far values stick out beyond both their neighbours.
// A lone stall counts, while a lasting step or a steady creep does not.
Noise noise_between_runs(std::span<const double> series);

// The places at which a new level starts, in order, by binary segmentation. Each step is larger
// than `least`, and noise alone gives one with a chance of about `significance`.
std::vector<std::size_t> change_points(std::span<const double> series, const Noise& noise,
                                       double least, double significance);

// The sign test's p-value for "more likely than not", after `hits` in `trials`. It holds for noise
// of any shape, and however often one looks before deciding to stop.
double sequential_sign_p_value(int hits, int trials);

}  // namespace seamcheck::perf
