#include "harness/perf/statistics.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace seamcheck::perf {
namespace {

// No timing is surer than 0.01%, even if its repetitions are equal.
constexpr double least_variance = 1e-8;

double sorted_quantile(const std::vector<double>& sorted, double share) {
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

// Yuen's variance of a mean that is trimmed by a fifth at each end, which a stalled repetition does
// not inflate. Under normal noise, the median's variance is 1.37 times that.
Noise noise_of_median(std::vector<double> sorted) {
  if (sorted.size() < min_repetitions) return {};
  const std::size_t cut = sorted.size() / 5;
  const double least = sorted[cut];
  const double most = sorted[sorted.size() - 1 - cut];
  for (double& value : sorted) value = std::log(std::clamp(value, least, most));
  const double mean =
      std::accumulate(sorted.begin(), sorted.end(), 0.0) / static_cast<double>(sorted.size());
  double squares = 0;
  for (const double value : sorted) squares += (value - mean) * (value - mean);
  const auto kept = static_cast<double>(sorted.size() - 2 * cut);
  return {1.37 * squares / (kept * (kept - 1)), kept - 1};
}

}  // namespace

double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return sorted_quantile(values, share);
}

double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

double student_tail(double t, double degrees) {
  const double tail = incomplete_beta(degrees / (degrees + t * t), degrees / 2, 0.5) / 2;
  return t > 0 ? tail : 1 - tail;
}

double Noise::p_value(double difference) const {
  if (degrees <= 0) return 1;
  return student_tail(difference / std::sqrt(variance + least_variance), std::min(degrees, 100.0));
}

Noise Noise::operator+(const Noise& other) const {
  if (degrees <= 0 || other.degrees <= 0) return {};
  const double sum = variance + other.variance;
  const double share = sum > 0 ? variance / sum : 0.5;
  return {sum, 1 / (share * share / degrees + (1 - share) * (1 - share) / other.degrees)};
}

Spread spread_of(const Benchmark& benchmark) {
  if (benchmark.aggregates) {
    const auto [centre, mean, deviation, repetitions] = *benchmark.aggregates;
    const double reach = 0.6745 * deviation;
    Spread spread{std::max(centre - reach, 0.0), centre, centre + reach, repetitions};
    if (const auto count = static_cast<double>(repetitions); count >= min_repetitions) {
      spread.noise = {std::numbers::pi / 2 * std::pow(deviation / mean, 2) / count, count - 1};
    }
    return spread;
  }
  std::vector<double> sorted = benchmark.times;
  std::sort(sorted.begin(), sorted.end());
  return {sorted_quantile(sorted, 0.25), sorted_quantile(sorted, 0.5),
          sorted_quantile(sorted, 0.75), std::ssize(sorted), noise_of_median(sorted)};
}

Noise noise_between_runs(std::span<const double> series) {
  if (series.size() < 3) return {};
  double squares = 0;
  for (std::size_t i = 1; i + 1 < series.size(); ++i) {
    const auto [low, high] = std::minmax(series[i - 1], series[i + 1]);
    squares += std::pow(series[i] - std::clamp(series[i], low, high), 2);
  }
  // Under normal noise, a square averages 0.782 of the variance, and is worth a third of a degree.
  const auto count = static_cast<double>(series.size() - 2);
  return {squares / count / 0.782, count / 3};
}

std::vector<std::size_t> change_points(std::span<const double> series, const Noise& noise,
                                       double least, double significance) {
  std::vector<double> sums(series.size() + 1);
  std::partial_sum(series.begin(), series.end(), sums.begin() + 1);
  std::vector<std::size_t> cuts;
  std::vector<std::pair<std::size_t, std::size_t>> pending = {{0, series.size()}};
  while (!pending.empty()) {
    const auto [first, last] = pending.back();
    pending.pop_back();
    std::size_t best = 0;
    double best_score = 0;  // the step, scaled to have the noise of one value
    for (std::size_t cut = first + 1; cut < last; ++cut) {
      const auto left = static_cast<double>(cut - first);
      const auto right = static_cast<double>(last - cut);
      const double step =
          std::abs((sums[last] - sums[cut]) / right - (sums[cut] - sums[first]) / left);
      const double score = step / std::sqrt(1 / left + 1 / right);
      if (step > least && score > best_score) std::tie(best, best_score) = std::pair(cut, score);
    }
    const double chances = 2 * (static_cast<double>(series.size()) - 1);
    if (best == 0) continue;
    const bool is_brief = std::min(best - first, last - best) < runs_of_a_level;
    if ((is_brief ? noise.heavy_tailed() : noise).p_value(best_score) * chances >= significance)
      continue;
    cuts.push_back(best);
    pending.insert(pending.end(), {{first, best}, {best, last}});
  }
  std::sort(cuts.begin(), cuts.end());
  return cuts;
}

// The likelihood ratio against a fair coin, averaged over some unfair ones, is a martingale. By
// Ville's inequality, the chance that it ever reaches 1/p is at most p.
double sequential_sign_p_value(int hits, int trials) {
  constexpr std::array chances = {0.6, 0.7, 0.8, 0.9, 0.99};
  double ratio = 0;
  for (const double chance : chances) {
    ratio += std::exp(hits * std::log(2 * chance) + (trials - hits) * std::log(2 - 2 * chance));
  }
  return std::min(1.0, chances.size() / ratio);
}

}  // namespace seamcheck::perf
