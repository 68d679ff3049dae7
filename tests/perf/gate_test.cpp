#include "harness/perf/gate.hpp"

#include <cmath>
#include <numbers>

#include "support.hpp"

namespace seamcheck::perf {
namespace {

using testing::HasSubstr;
using testing::Not;

Outcome outcome_of(const Benchmark& before, const Benchmark& after, GateOptions options = {}) {
  return compare(suite_with(before), suite_with(after), options).changes.at(0).outcome;
}

TEST(Statistics, StudentTailMatchesClosedFormsAndTables) {
  for (const double t : {-3.0, 0.0, 0.4, 2.0, 300.0}) {
    EXPECT_NEAR(student_tail(t, 1), 0.5 - std::atan(t) / std::numbers::pi, 1e-10);
    EXPECT_NEAR(student_tail(t, 2), 0.5 - t / (2 * std::sqrt(2 + t * t)), 1e-10);
  }
  EXPECT_NEAR(student_tail(2.228, 10), 0.025, 1e-5);
  EXPECT_NEAR(student_tail(3.646, 30), 0.0005, 1e-6);
}

TEST(Statistics, TheSignTestHoldsItsLevelHoweverLongOneLooks) {
  // The exact chance that a fair coin ever gives a p-value below 0.05, in 300 throws.
  std::vector<double> chances = {1};
  double stopped = 0;
  for (int trials = 1; trials <= 300; ++trials) {
    chances.push_back(0);
    for (int hits = trials; hits >= 0; --hits) {
      chances[hits] = (chances[hits] + (hits > 0 ? chances[hits - 1] : 0)) / 2;
      if (sequential_sign_p_value(hits, trials) < 0.05) stopped += std::exchange(chances[hits], 0);
    }
  }
  EXPECT_LT(stopped, 0.05);
  EXPECT_GT(stopped, 0.03);
}

TEST(Gate, FailsOnlyAboveTheThreshold) {
  const Benchmark before = steady("a", 100);
  EXPECT_EQ(outcome_of(before, steady("a", 106)), Outcome::slower);
  EXPECT_EQ(outcome_of(before, steady("a", 105)), Outcome::unsettled);
  EXPECT_EQ(outcome_of(before, steady("a", 104)), Outcome::unchanged);
  EXPECT_EQ(outcome_of(before, steady("a", 90)), Outcome::faster);
  EXPECT_EQ(outcome_of(before, steady("a", 103), {.threshold = 0.02}), Outcome::slower);
}

TEST(Gate, CannotTellWithNoiseOrTooFewRepetitions) {
  EXPECT_EQ(outcome_of({"a", {70, 100, 130, 90, 110}}, {"a", {80, 115, 150, 95, 125}}),
            Outcome::suspect);
  for (const double time : {100, 300}) {
    const Comparison once = compare(run_of({{"a", {100}}}), run_of({{"a", {time}}}));
    EXPECT_EQ(once.exit_code(), 2);
    EXPECT_THAT(render_text(once), HasSubstr("at least 3 repetitions"));
  }
  // The others are settled, but that does not excuse this one.
  EXPECT_EQ(compare(suite_with({"a", {100}}), suite_with({"a", {300}})).exit_code(), 2);
}

TEST(Gate, CannotTellWhenEverythingMovedTogether) {
  for (const double factor : {0.5, 0.9, 1.1, 2.0}) {
    BenchmarkRun moved = suite_with(steady("a", 100));
    for (Benchmark& benchmark : moved.benchmarks) {
      for (double& time : benchmark.times) time *= factor;
    }
    const Comparison comparison = compare(suite_with(steady("a", 100)), moved);
    EXPECT_EQ(comparison.exit_code(), 2) << factor;
    EXPECT_THAT(render_text(comparison), HasSubstr("Everything moved together"));
  }
}

TEST(Gate, TakesTheOtherBenchmarksChangesForDrift) {
  BenchmarkRun scattered = suite_with(steady("a", 110));
  scattered.benchmarks[1] = steady("v", 6.3);
  scattered.benchmarks[2] = steady("w", 7.3);
  EXPECT_EQ(compare(suite_with(steady("a", 100)), scattered).exit_code(), 2);
}

TEST(Gate, IsNotGreenUnlessMostAreSettled) {
  const BenchmarkRun run = run_of({steady("a", 1), {"b", {1}}, {"c", {1}}});
  EXPECT_EQ(compare(run, run).count(Outcome::unchanged), 1);
  EXPECT_EQ(compare(run, run).exit_code(), 2);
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
  EXPECT_EQ(outcome_of(aggregated(100, 30, 20), aggregated(110, 30, 20)), Outcome::suspect);
  EXPECT_EQ(outcome_of(aggregated(100, 0, 0), aggregated(200, 0, 0)), Outcome::suspect);
}

TEST(Gate, FailsWhenABenchmarkVanishes) {
  const Comparison comparison = compare(suite_with(steady("gone", 1)), suite_with(steady("b", 1)));
  EXPECT_EQ(comparison.exit_code(), 1);
  EXPECT_THAT(render_text(comparison), HasSubstr("1 vanished, 1 new, 5 within"));
  EXPECT_EQ(compare(run_of({steady("a", 1)}), run_of({steady("b", 1)})).exit_code(), 1);
}

TEST(Gate, FailsForANewError) {
  const Benchmark failed{.name = "a", .error = "no device"};
  const Comparison comparison = compare(suite_with(steady("a", 1)), suite_with(failed));
  EXPECT_EQ(comparison.exit_code(), 1);
  EXPECT_THAT(render_text(comparison), HasSubstr("a: no device"));
  EXPECT_EQ(compare(run_of({steady("v", 7)}), suite_with(failed)).exit_code(), 1);
  Benchmark flaky = steady("a", 1);
  flaky.error = "one repetition failed";
  EXPECT_EQ(outcome_of(steady("a", 1), flaky), Outcome::broken);
  EXPECT_EQ(compare(suite_with(failed), suite_with(failed)).exit_code(), 0);
}

TEST(Gate, FailsForAWrongResultEvenIfItWasWrongOrIsAccepted) {
  Benchmark wrong = steady("a", 1);
  wrong.counters[error_counter] = 400;
  BenchmarkRun after = suite_with(wrong);
  after.commit = "abc";
  const Comparison comparison = compare(suite_with(wrong), after, {}, parse_accepted("abc *"));
  EXPECT_EQ(comparison.exit_code(), 1);
  EXPECT_THAT(render_text(comparison), HasSubstr("a: error_over_limit is 400"));
  const Benchmark failed{.name = "a", .error = "fail: o at sequence 0"};
  EXPECT_EQ(outcome_of(failed, failed), Outcome::wrong);
}

TEST(Gate, IsNeitherFailedNorPassedByAPeer) {
  const Benchmark peer = steady("op/peer:x", 1);
  const Comparison comparison = compare(suite_with(peer), suite_with(steady(peer.name, 2)));
  EXPECT_EQ(comparison.exit_code(), 0);
  EXPECT_THAT(render_text(comparison), HasSubstr("peer slower"));
  EXPECT_EQ(compare(run_of({peer}), run_of({peer})).exit_code(), 2);
}

TEST(Gate, RefusesOtherHardware) {
  const BenchmarkRun before = run_of({steady("a", 1)});
  BenchmarkRun elsewhere = before;
  elsewhere.hardware = "another card";
  EXPECT_THAT([&] { compare(before, elsewhere); }, is_refused_with("different hardware"));
}

TEST(GateReport, KeepsNamesAsText) {
  const std::string name = "<b>|`[x](y)\n\x1b[2J";
  const Comparison comparison =
      compare(run_of({steady(name, 1), steady("a_b", 2000)}), run_of({steady("a_b", 3000)}));
  const std::string markdown = render_markdown(comparison);
  EXPECT_THAT(markdown, HasSubstr("| <code>&#60;b&#62;&#124;&#96;&#91;x&#93;&#40;y&#41;"));
  EXPECT_THAT(markdown, HasSubstr("| `a_b` | 2 us \u00b10.2% | 3 us \u00b10.2% | +50.0% | maybe"));
  EXPECT_THAT(render_text(comparison), Not(HasSubstr("\x1b")));
}

TEST(GateReport, FitsInAComment) {
  BenchmarkRun before = run_of({});
  BenchmarkRun after = run_of({});
  for (int i = 0; i < 3000; ++i) {
    before.benchmarks.push_back(steady(std::to_string(i), 1));
    after.benchmarks.push_back(steady(std::to_string(i + 1500), 1));
  }
  const std::string markdown = render_markdown(compare(before, after));
  EXPECT_LT(markdown.size(), 65536);
  EXPECT_THAT(markdown, HasSubstr("1500 vanished"));
  EXPECT_THAT(markdown, HasSubstr("more are not shown"));
}

}  // namespace
}  // namespace seamcheck::perf
