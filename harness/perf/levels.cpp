#include "harness/perf/levels.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace seamcheck::perf {
namespace {

// With fewer runs, the changes of the other benchmarks stand in for a benchmark's own spread.
constexpr std::size_t runs_to_learn_from = 6;

// The timed runs of one benchmark. Times are logarithms.
struct Record {
  std::vector<int> runs;
  std::vector<Spread> spreads;
  std::vector<double> logs;
  Noise between;  // of one run

  // Of the latest run against the level that it is held to.
  double change = 0;
  Noise within;
  double level_runs = 1;
  double lasting_change = 0;  // of the latest level, if that has lasted

  explicit Record(const Series& series) {
    for (const Point& point : series.points) {
      if (!point.time) continue;
      runs.push_back(point.run);
      spreads.push_back(*point.time);
      logs.push_back(std::log(point.time->median));
    }
    between = noise_between_runs(logs);
  }

  double level(std::size_t first, std::size_t last) const {
    const auto part = std::span(logs).subspan(first, last - first);
    return median({part.begin(), part.end()});
  }
};

// A few runs may be calm by chance, so each benchmark leans on the noisier part of its suite, and
// is never taken to be calmer than its own repetitions.
void share_noise(std::vector<Record>& records) {
  std::vector<double> variances;
  for (const Record& record : records) {
    if (record.between.degrees > 0) variances.push_back(record.between.variance);
  }
  if (variances.empty()) return;
  const Noise suite{quantile(variances, 0.75),
                    std::min(static_cast<double>(variances.size() - 1), 6.0)};
  for (Record& record : records) {
    Noise& own = record.between;
    if (own.degrees == 0) continue;
    std::vector<double> within(record.spreads.size());
    std::ranges::transform(record.spreads, within.begin(),
                           [](const Spread& spread) { return spread.noise.variance; });
    const double degrees = own.degrees + suite.degrees;
    const double blend = (own.variance * own.degrees + suite.variance * suite.degrees) / degrees;
    own = {std::max({own.variance, blend, median(within)}), degrees};
  }
}

// A benchmark is held to its best level since a change of it was last accepted. So a gain cannot be
// lost unseen, and small slowdowns add up.
void find_level(Record& record, const Series& series, std::vector<std::size_t> cuts,
                Change& change) {
  const std::size_t earlier = record.logs.size() - (change.after ? 1 : 0);
  if (earlier == 0) return;
  const std::size_t accepted = std::min<std::size_t>(
      std::ranges::lower_bound(record.runs, series.accepted) - record.runs.begin(), earlier - 1);
  const std::size_t latest_level = cuts.empty() ? 0 : cuts.back();
  cuts.push_back(earlier);
  std::size_t first = accepted;
  double best = INFINITY;
  for (const std::size_t last : cuts) {
    if (last <= first) continue;
    const bool counts = first == accepted || last == earlier || last - first >= runs_of_a_level;
    if (const double level = record.level(first, last); counts && level < best) {
      best = level;
      record.level_runs = static_cast<double>(last - first);
      change.before = record.spreads[last - 1];
      if (last - first > 1)
        change.before = {.median = std::exp(level), .noise = change.before->noise};
    }
    first = last;
  }
  if (!change.before || !change.after) return;
  change.ratio = change.after->median / change.before->median;
  record.change = std::log(change.ratio);
  record.within = change.after->noise + change.before->noise * (1 / record.level_runs);
  if (latest_level > accepted && latest_level + runs_to_learn_from <= earlier + 1) {
    record.lasting_change = record.level(latest_level, earlier + 1) - best;
  }
}

// What the changes of a whole suite say about the machine.
struct Drift {
  double count = 0;
  double squares = 0;
  double common = 0;  // the change that the benchmarks share
  Noise typical;      // of a change, unmoved by a few large ones
  // Whether those that are not above the threshold stayed put. On a machine where they do not,
  // even a change by several times happens by chance.
  bool is_quiet = true;

  Drift(const std::vector<double>& changes, double threshold)
      : count(static_cast<double>(changes.size())) {
    if (changes.empty()) return;
    if (count >= 3) common = median(changes);
    std::vector<double> sizes;
    std::vector<double> rest;
    for (const double change : changes) {
      squares += change * change;
      sizes.push_back(std::abs(change));
      if (change <= threshold) rest.push_back(std::abs(change));
    }
    typical = {std::pow(median(sizes) / 0.6745, 2), INFINITY};
    is_quiet = rest.empty() || quantile(rest, 0.75) <= threshold / 2;
  }

  // Large changes count in full here: where others jumped too, this one's jump is no proof.
  Noise of_others(double change) const {
    if (count < 2) return {};
    return {std::max(squares - change * change, 0.0) / (count - 1), count - 1};
  }
};

Outcome decide(const Record& record, const Drift& drift, bool peer, double threshold,
               double significance) {
  const bool learned = record.logs.size() >= runs_to_learn_from;
  const Noise own = record.between * (1 + 1 / record.level_runs);
  // The history covers the usual noise of repetitions, but this run's may be unusual.
  const auto is_clear_within = [&](double rise, double chance) {
    if (learned && record.within.degrees == 0) return true;
    return record.within.p_value(rise) < (learned ? miss_chance : chance);
  };
  if (record.change > threshold) {
    const double common = std::max(drift.common, 0.0);
    const double rise = record.change - common;
    const Noise between = learned ? own.heavy_tailed() : drift.of_others(peer ? 0 : record.change);
    const bool is_clear = record.lasting_change - common > threshold ||
                          (drift.is_quiet && between.p_value(rise) < significance &&
                           is_clear_within(rise, significance));
    return rise > threshold && is_clear ? Outcome::slower : Outcome::suspect;
  }
  const auto is_below = [&](double limit) {
    return (learned ? own : drift.typical).p_value(limit - record.change) < miss_chance &&
           is_clear_within(limit - record.change, miss_chance);
  };
  if (!is_below(threshold)) return Outcome::unsettled;
  return record.change < -threshold && is_below(0) ? Outcome::faster : Outcome::unchanged;
}

}  // namespace

std::string judge_levels(const std::vector<const Series*>& suite, std::vector<Change>& changes,
                         const GateOptions& options) {
  const double threshold = std::log1p(options.threshold) + 1e-12;  // exactly it is not above it
  const auto is_gated = [](const Change& c) { return !c.peer && c.outcome == Outcome::unsettled; };
  // Bonferroni's rule: every benchmark that could fail the gate gets an equal share of the risk.
  const double significance =
      options.significance /
      static_cast<double>(std::max<std::ptrdiff_t>(std::ranges::count_if(changes, is_gated), 1));

  std::vector<Record> records;
  records.reserve(suite.size());
  for (const Series* series : suite) records.emplace_back(*series);
  share_noise(records);
  std::vector<double> gated;
  bool lacks_repetitions = false;
  for (std::size_t i = 0; i < suite.size(); ++i) {
    Record& record = records[i];
    const auto cuts = change_points(record.logs, record.between, threshold / 4, significance);
    for (const std::size_t cut : cuts) changes[i].steps.push_back(record.runs[cut]);
    find_level(record, *suite[i], cuts, changes[i]);
    if (!is_gated(changes[i])) continue;
    gated.push_back(record.change);
    lacks_repetitions |= record.within.degrees == 0 && record.logs.size() < runs_to_learn_from;
  }
  const Drift drift(gated, threshold);
  for (std::size_t i = 0; i < suite.size(); ++i) {
    if (changes[i].outcome != Outcome::unsettled) continue;
    changes[i].outcome = decide(records[i], drift, changes[i].peer, threshold, significance);
  }

  const std::string pairs = "`seamcheck perf ab` settles it by running both programs in turn.";
  if (lacks_repetitions) {
    return fmt::format(
        "Each run needs at least {} repetitions, and 20 are advised (--benchmark_repetitions).",
        min_repetitions);
  }
  if (!gated.empty() && std::abs(median(gated)) > threshold / 2) {
    return fmt::format("Everything moved together, by {:+.1f}%, as when a machine drifts. {}",
                       100 * std::expm1(median(gated)), pairs);
  }
  return "The times vary too much, within a run or between runs. " + pairs;
}

}  // namespace seamcheck::perf
