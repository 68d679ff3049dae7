#include "harness/perf/paired.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <random>

#include "core/error.hpp"

namespace seamcheck::perf {
namespace {

// One benchmark's median in each pair of processes.
struct Pairs {
  Benchmark before;
  Benchmark after;
  std::vector<double> ratios;
};

void decide(Change& change, const Pairs& pairs, double threshold, double significance) {
  const auto p_value = [&pairs](const auto& holds) {
    return sequential_sign_p_value(static_cast<int>(std::ranges::count_if(pairs.ratios, holds)),
                                   static_cast<int>(pairs.ratios.size()));
  };
  const double limit = 1 + threshold;
  change.before = spread_of(pairs.before);
  change.after = spread_of(pairs.after);
  change.ratio = median(pairs.ratios);
  if (change.ratio > limit) {
    const bool is_clear = p_value([](double ratio) { return ratio > 1; }) < significance;
    change.outcome = is_clear ? Outcome::slower : Outcome::suspect;
  } else if (p_value([=](double ratio) { return ratio <= limit; }) >= miss_chance) {
    change.outcome = Outcome::unsettled;
  } else {
    const bool is_clear = p_value([](double ratio) { return ratio < 1; }) < miss_chance;
    change.outcome = is_clear && change.ratio < 1 / limit ? Outcome::faster : Outcome::unchanged;
  }
}

// Outcomes that only the times decide.
bool is_about_time(Outcome outcome) {
  return (outcome >= Outcome::slower && outcome <= Outcome::unsettled) ||
         outcome == Outcome::faster || outcome == Outcome::unchanged;
}

class Experiment {
 public:
  explicit Experiment(const PairedOptions& options) : options_(options) {}

  void add(Run before, Run after) {
    after.hardware = before.hardware;  // It is one machine, however the programs describe it.
    if (!options_.commit.empty()) after.commit = options_.commit;
    after.date.clear();  // It would name this pair alone.
    const Comparison pair =
        compare(std::move(before), std::move(after), options_.gate, options_.accepted);
    if (++pairs_ == 1) start(pair);
    for (const Change& seen : pair.changes) {
      const auto found = index_.find(seen.name);
      if (found == index_.end()) continue;
      Change& change = comparison_.changes[found->second];
      if (seen.outcome <= Outcome::broken && !change.fails()) {
        change = seen;  // An error counts whenever it shows.
      } else if (is_open(change) && is_about_time(seen.outcome) && seen.before && seen.after) {
        Pairs& pairs = times_[seen.name];
        pairs.before.times.push_back(seen.before->median);
        pairs.after.times.push_back(seen.after->median);
        pairs.ratios.push_back(seen.ratio);
        decide(change, pairs, options_.gate.threshold, significance_);
      }
    }
  }

  void fail(const std::string& reason) {
    comparison_.changes.push_back({.name = "NEW", .outcome = Outcome::broken, .error = reason});
  }

  // Peers decide nothing, so they are not waited for.
  std::vector<std::string> open_names() const {
    std::vector<std::string> names;
    for (const Change& change : comparison_.changes) {
      if (is_open(change) && !change.peer) names.push_back(change.name);
    }
    return names;
  }

  Comparison finish() {
    if (comparison_.changes.empty()) {
      throw InvalidInput(
          "time was up before both programs had run once. Raise --seconds, or run fewer "
          "benchmarks");
    }
    comparison_.options = options_.gate;
    comparison_.notes.push_back(
        fmt::format("{} pair{} of processes", pairs_, pairs_ == 1 ? "" : "s"));
    if (!open_names().empty()) {
      comparison_.needed =
          "Time was up. Raise --seconds, or make the repetitions shorter, so that more pairs fit.";
    }
    return comparison_;
  }

 private:
  static bool is_open(const Change& change) {
    return change.outcome == Outcome::suspect || change.outcome == Outcome::unsettled;
  }

  // The first pair runs everything, and so shows what is new and what has vanished.
  void start(const Comparison& first) {
    comparison_ = first;
    for (Change& change : comparison_.changes) {
      index_.emplace(change.name, index_.size());
      if (is_about_time(change.outcome)) change.outcome = Outcome::unsettled;
    }
    significance_ = options_.gate.significance / std::max(comparison_.count(Outcome::unsettled), 1);
  }

  const PairedOptions& options_;
  Comparison comparison_;
  std::map<std::string, std::size_t> index_;
  std::map<std::string, Pairs> times_;
  double significance_ = 0;  // each benchmark's share
  int pairs_ = 0;
};

}  // namespace

Comparison compare_in_pairs(const Program& before, const Program& after,
                            const PairedOptions& options) {
  Experiment experiment(options);
  std::mt19937_64 coin(options.seed);
  std::vector<std::string> names;
  do {
    std::optional<Run> old_run;
    std::optional<Run> new_run;
    std::string failure;
    const auto run_old = [&] {
      try {
        old_run = before(names);
      } catch (const ProgramFailure& error) {
        throw InvalidInput(fmt::format("OLD {}", error.what()));
      }
    };
    // A fair coin for the order makes the sign test exact, whatever the machine does meanwhile.
    const bool old_first = coin() % 2 == 0;
    if (old_first) run_old();
    try {
      new_run = after(names);
    } catch (const ProgramFailure& error) {
      failure = error.what();
    }
    if (!old_first) run_old();
    if (!failure.empty()) experiment.fail(failure);
    if (!old_run || !new_run) break;
    experiment.add(std::move(*old_run), std::move(*new_run));
    names = experiment.open_names();
  } while (!names.empty());
  return experiment.finish();
}

}  // namespace seamcheck::perf
