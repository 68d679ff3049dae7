#include "harness/perf/statistics.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace seamcheck::perf {
namespace {

double quantile(const std::vector<double>& sorted, double share) {
  const double position = share * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   position - static_cast<double>(below));
}

// The regularised incomplete beta function, by its hypergeometric series.
double incomplete_beta(double x, double a, double b) {
  if (x <= 0) return 0;
  if (x >= 1) return 1;
  const bool mirrored = x > (a + 1) / (a + b + 2);  // the series is quick only below this
  if (mirrored) {
    x = 1 - x;
    std::swap(a, b);
  }
  double sum = 1;
  double term = 1;
  for (int n = 0; term > 1e-12 * sum; ++n) {
    term *= x * (a + b + n) / (a + 1 + n);
    sum += term;
  }
  const double log_beta = std::lgamma(a) + std::lgamma(b) - std::lgamma(a + b);
  const double value = std::exp(a * std::log(x) + b * std::log1p(-x) - log_beta) * sum / a;
  return mirrored ? 1 - value : value;
}

// An estimate of the logarithm of a benchmark's time.
struct Estimate {
  double centre = 0;
  double variance = 0;  // of `centre`
  double degrees = 0;
};

// Yuen's estimate: the trimmed mean, with the variance of the values clamped to the kept range.
// With nothing trimmed it is the plain mean and its variance.
Estimate estimate(const Benchmark& benchmark, double trimmed_share) {
  if (benchmark.aggregates) {
    const auto count = static_cast<double>(benchmark.aggregates->repetitions);
    const double relative = benchmark.aggregates->standard_deviation / benchmark.aggregates->mean;
    return {std::log(benchmark.aggregates->mean), relative * relative / count, count - 1};
  }
  std::vector<double> logs = benchmark.times;
  for (double& value : logs) value = std::log(value);
  std::sort(logs.begin(), logs.end());
  const auto count = static_cast<double>(logs.size());
  const auto cut = static_cast<std::ptrdiff_t>(trimmed_share * count);
  const auto first = logs.begin() + cut;
  const auto last = logs.end() - cut;
  const auto kept = static_cast<double>(last - first);
  std::fill(logs.begin(), first, *first);
  std::fill(last, logs.end(), *(last - 1));
  const double clamped_mean = std::accumulate(logs.begin(), logs.end(), 0.0) / count;
  double squares = 0;
  for (const double value : logs) squares += (value - clamped_mean) * (value - clamped_mean);
  return {std::accumulate(first, last, 0.0) / kept, squares / (kept * (kept - 1)), kept - 1};
}

double p_value(const Estimate& fast, const Estimate& slow) {
  const double difference = slow.centre - fast.centre;
  const double variance = fast.variance + slow.variance;
  if (variance == 0) return difference > 0 ? 0 : 1;
  const double share = fast.variance / variance;
  const double degrees =
      1 / (share * share / fast.degrees + (1 - share) * (1 - share) / slow.degrees);
  return student_tail(difference / std::sqrt(variance), std::min(degrees, 1e4));
}

int64_t repetitions_of(const Benchmark& benchmark) {
  return benchmark.aggregates ? benchmark.aggregates->repetitions : std::ssize(benchmark.times);
}

}  // namespace

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return quantile(values, 0.5);
}

Spread spread_of(const Benchmark& benchmark) {
  if (benchmark.aggregates) {
    const double centre = benchmark.aggregates->median;
    const double reach = 0.6745 * benchmark.aggregates->standard_deviation;
    return {std::max(centre - reach, 0.0), centre, centre + reach, repetitions_of(benchmark)};
  }
  std::vector<double> sorted = benchmark.times;
  std::sort(sorted.begin(), sorted.end());
  return {quantile(sorted, 0.25), quantile(sorted, 0.5), quantile(sorted, 0.75),
          repetitions_of(benchmark)};
}

double student_tail(double t, double degrees) {
  const double tail = incomplete_beta(degrees / (degrees + t * t), degrees / 2, 0.5) / 2;
  return t > 0 ? tail : 1 - tail;
}

double slowdown_p_value(const Benchmark& fast, const Benchmark& slow) {
  if (std::min(repetitions_of(fast), repetitions_of(slow)) < min_repetitions) return 1;
  const double welch = p_value(estimate(fast, 0), estimate(slow, 0));
  if (fast.aggregates || slow.aggregates) return welch;
  const double yuen = p_value(estimate(fast, 0.2), estimate(slow, 0.2));
  return std::min(1.0, 2 * std::min(welch, yuen));
}

}  // namespace seamcheck::perf
