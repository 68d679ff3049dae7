#include "harness/perf/gate.hpp"

#include <cmath>
#include <iostream>
#include <numbers>
#include <random>

#include "support.hpp"

namespace seamcheck::perf {
namespace {

using testing::HasSubstr;
using testing::Not;

Outcome outcome_of(const Benchmark& before, const Benchmark& after, GateOptions options = {}) {
  return compare(run_of({before}), run_of({after}), options).changes.at(0).outcome;
}

TEST(Statistics, StudentTailMatchesClosedFormsAndTables) {
  for (const double t : {-3.0, 0.0, 0.4, 2.0, 300.0}) {
    EXPECT_NEAR(student_tail(t, 1), 0.5 - std::atan(t) / std::numbers::pi, 1e-10);
    EXPECT_NEAR(student_tail(t, 2), 0.5 - t / (2 * std::sqrt(2 + t * t)), 1e-10);
  }
  EXPECT_NEAR(student_tail(2.228, 10), 0.025, 1e-5);
  EXPECT_NEAR(student_tail(3.646, 30), 0.0005, 1e-6);
}

TEST(Gate, FailsOnlyAboveTheThreshold) {
  const Benchmark before = steady("a", 100);
  EXPECT_EQ(outcome_of(before, steady("a", 106)), Outcome::slower);
  EXPECT_EQ(outcome_of(before, steady("a", 105)), Outcome::unchanged);
  EXPECT_EQ(outcome_of(before, steady("a", 90)), Outcome::faster);
  EXPECT_EQ(outcome_of(before, steady("a", 103), {.threshold = 0.02}), Outcome::slower);
}

TEST(Gate, IsInconclusiveWithNoiseOrTooFewRepetitions) {
  EXPECT_EQ(outcome_of({"a", {70, 100, 130, 90, 110}}, {"a", {80, 115, 150, 95, 125}}),
            Outcome::inconclusive);
  const Comparison once = compare(run_of({{"a", {100}}}), run_of({{"a", {300}}}));
  EXPECT_FALSE(once.fails());
  EXPECT_THAT(render_text(once), HasSubstr("inconclusive: 1 inconclusive"));
}

TEST(Gate, DecidesOnThreeRepetitionsWhenTheyAreClear) {
  EXPECT_EQ(outcome_of({"a", {99, 100, 101}}, {"a", {119, 120, 121}}), Outcome::slower);
  EXPECT_EQ(outcome_of({"a", {100, 100, 100}}, {"a", {120, 120, 120}}), Outcome::slower);
}

TEST(Gate, IsNeitherFooledNorBlindedByAStalledRepetition) {
  Benchmark stalled = steady("a", 100);
  stalled.times[3] = 5000;
  EXPECT_EQ(outcome_of(steady("a", 100), stalled), Outcome::unchanged);
  EXPECT_EQ(outcome_of(stalled, steady("a", 110)), Outcome::slower);
}

TEST(Gate, JudgesAggregates) {
  const auto aggregated = [](double time, double deviation, int repetitions) {
    return Benchmark{.name = "a", .aggregates = Aggregates{time, time, deviation, repetitions}};
  };
  EXPECT_EQ(outcome_of(aggregated(100, 3, 20), aggregated(110, 3, 20)), Outcome::slower);
  EXPECT_EQ(outcome_of(steady("a", 100), aggregated(110, 3, 20)), Outcome::slower);
  EXPECT_EQ(outcome_of(aggregated(100, 30, 20), aggregated(110, 30, 20)), Outcome::inconclusive);
  EXPECT_EQ(outcome_of(aggregated(100, 0, 0), aggregated(200, 0, 0)), Outcome::inconclusive);
}

TEST(Gate, ReportsWhatVanishedOrAppearedWithoutFailing) {
  const Comparison comparison =
      compare(run_of({steady("kept", 1), steady("gone", 1)}),
              run_of({steady("kept", 1), steady("fresh", 1), {.name = "never", .error = "no"}}));
  EXPECT_FALSE(comparison.fails());
  EXPECT_EQ(comparison.changes.at(0).name, "gone");
  EXPECT_THAT(render_text(comparison), HasSubstr("1 vanished, 1 errored, 1 new, 1 within"));
}

TEST(Gate, FailsWhenATimedBenchmarkBreaks) {
  const Comparison comparison =
      compare(run_of({steady("a", 1)}), run_of({{.name = "a", .error = "wrong result"}}));
  EXPECT_TRUE(comparison.fails());
  EXPECT_THAT(render_text(comparison), HasSubstr("a: wrong result"));
}

TEST(Gate, NeverFailsForAPeer) {
  const Comparison comparison =
      compare(run_of({steady("op/peer:x", 1)}), run_of({steady("op/peer:x", 2)}));
  EXPECT_FALSE(comparison.fails());
  EXPECT_THAT(render_text(comparison), HasSubstr("peer slower"));
}

TEST(Gate, RefusesWhatCannotBeCompared) {
  const BenchmarkRun before = run_of({steady("a", 1)});
  BenchmarkRun elsewhere = before;
  elsewhere.hardware = "another card";
  EXPECT_THAT([&] { compare(before, elsewhere); }, is_refused_with("different hardware"));
  EXPECT_THAT([&] { compare(before, run_of({steady("b", 1)})); }, is_refused_with("1 vanished"));
}

TEST(GateReport, KeepsNamesAsText) {
  const std::string name = "<b>|`[x](y)\n\x1b[2J";
  const Comparison comparison = compare(run_of({steady(name, 1), steady("a_b", 2000)}),
                                        run_of({steady(name, 2), steady("a_b", 3000)}));
  const std::string markdown = render_markdown(comparison);
  EXPECT_THAT(markdown, HasSubstr("| <code>&#60;b&#62;&#124;&#96;&#91;x&#93;&#40;y&#41;"));
  EXPECT_THAT(markdown, HasSubstr("| `a_b` | 2 us \u00b10.2% | 3 us \u00b10.2% | +50.0% | **slo"));
  EXPECT_THAT(render_text(comparison), Not(HasSubstr("\x1b")));
}

TEST(GateReport, FitsInAComment) {
  BenchmarkRun before = run_of({});
  BenchmarkRun after = run_of({});
  for (int i = 0; i < 3000; ++i) {
    before.benchmarks.push_back(steady(std::to_string(i), 1));
    after.benchmarks.push_back(steady(std::to_string(i), 1 + i % 2));
  }
  const std::string markdown = render_markdown(compare(before, after));
  EXPECT_LT(markdown.size(), 65536);
  EXPECT_THAT(markdown, HasSubstr("1500 slower"));
  EXPECT_THAT(markdown, HasSubstr("more are not shown"));
}

// Whole runs of 200 benchmarks with 20 repetitions each, and normal noise.
class Simulation {
 public:
  static constexpr int trials = 1000;

  struct Counts {
    int false_alarms = 0;  // runs that failed the gate with nothing changed
    int caught = 0;        // runs that flagged the one benchmark made 10% slower
  };

  explicit Simulation(double noise) : noise_(noise) {
    for (int i = 0; i < 200; ++i) {
      before_.benchmarks.push_back({std::to_string(i), std::vector<double>(20)});
    }
    after_ = before_;
  }

  Counts run() {
    Counts counts;
    for (int trial = 0; trial < trials; ++trial) {
      measure(before_);
      measure(after_);
      counts.false_alarms += compare(before_, after_).fails();
      Benchmark& slowed = after_.benchmarks[trial % 200];
      for (double& time : slowed.times) time *= 1.1;
      for (const Change& change : compare(before_, after_).changes) {
        counts.caught += change.fails() && change.name == slowed.name;
      }
    }
    std::cout << "noise " << noise_ << ": " << counts.false_alarms << " false alarms and "
              << counts.caught << " slowdowns caught in " << trials << " runs\n";
    return counts;
  }

 private:
  // Box and Muller's transform, because the standard distributions differ among libraries.
  void measure(BenchmarkRun& run) {
    for (Benchmark& benchmark : run.benchmarks) {
      for (std::size_t i = 0; i < benchmark.times.size(); i += 2) {
        const uint64_t bits = engine_();
        const double radius = noise_ * std::sqrt(-2 * std::log(((bits >> 32) + 0.5) / 0x1p32));
        const double angle = 2 * std::numbers::pi * static_cast<uint32_t>(bits) / 0x1p32;
        benchmark.times[i] = 1000 * (1 + radius * std::cos(angle));
        benchmark.times[i + 1] = 1000 * (1 + radius * std::sin(angle));
      }
    }
  }

  double noise_;
  std::mt19937_64 engine_{1};
  BenchmarkRun before_ = run_of({});
  BenchmarkRun after_;
};

TEST(GateSimulation, IsQuietAndKeenAtThreePercentNoise) {
  const Simulation::Counts counts = Simulation(0.03).run();
  EXPECT_LT(counts.false_alarms, Simulation::trials / 100);
  EXPECT_GT(counts.caught, Simulation::trials * 95 / 100);
}

// Here the threshold alone would fail every run. The test promises 1%; 2% allows for sampling.
TEST(GateSimulation, StaysQuietAtTenPercentNoise) {
  EXPECT_LT(Simulation(0.1).run().false_alarms, Simulation::trials / 50);
}

}  // namespace
}  // namespace seamcheck::perf
