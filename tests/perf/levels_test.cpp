// The gate against a history.

#include "harness/perf/gate.hpp"
#include "support.hpp"

namespace seamcheck::perf {
namespace {

using testing::ElementsAre;

// Judges the last of these times of "a". Run N is of commit cN, and a time of 0 is absent.
Comparison last_of(const std::vector<double>& times, const std::string& accepted = "") {
  Timeline timeline(parse_accepted(accepted));
  for (const double time : times) {
    BenchmarkRun run = suite_with(steady("a", time));
    if (time == 0) run.benchmarks.erase(run.benchmarks.begin());
    run.commit = "c" + std::to_string(timeline.runs().size());
    timeline.add(run);
  }
  return judge(timeline, static_cast<int>(times.size()) - 1);
}

Outcome outcome_of(const std::vector<double>& times, const std::string& accepted = "") {
  return last_of(times, accepted).changes.at(0).outcome;
}

TEST(Levels, LearnsEachBenchmarksSpreadBetweenRuns) {
  EXPECT_EQ(outcome_of({100, 100.5, 99.5, 100, 100.5, 99.5, 100, 110}), Outcome::slower);
  EXPECT_EQ(outcome_of({100, 109, 92, 100, 111, 90, 100, 110}), Outcome::suspect);
  EXPECT_EQ(outcome_of({100, 109, 92, 100, 111, 90, 100, 100}), Outcome::unsettled);
  EXPECT_EQ(outcome_of({100, 101, 99, 100, 101, 99, 100, 100}), Outcome::unchanged);
}

TEST(Levels, FindsCreepWhoseStepsAreEachWithinTheThreshold) {
  std::vector<double> times = {100, 100, 100};
  for (int run = 0; run < 7; ++run) times.push_back(times.back() * 1.01);
  EXPECT_EQ(outcome_of(times), Outcome::slower);
  EXPECT_EQ(outcome_of({100, 104, 108}), Outcome::slower);
}

TEST(Levels, KeepsFailingUntilASlowdownIsUndone) {
  EXPECT_EQ(outcome_of({100, 120, 120, 120, 120, 120, 120, 120}), Outcome::slower);
  EXPECT_EQ(outcome_of({100, 120, 120, 120, 120, 120, 120, 100}), Outcome::unchanged);
}

TEST(Levels, FindsALastingSlowdownInNoiseThatHidesOneRun) {
  std::vector<double> times(40);
  for (int run = 0; run < 40; ++run) times[run] = (run < 30 ? 100 : 115) + 3 * (run % 3 - 1);
  EXPECT_EQ(outcome_of({times.begin(), times.begin() + 31}), Outcome::suspect);
  EXPECT_EQ(outcome_of(times), Outcome::slower);
}

TEST(Levels, HoldsABenchmarkToAGainButNotToOneLuckyRun) {
  const Change lost = last_of({100, 100, 100, 50, 50, 50, 70, 70}).changes.at(0);
  EXPECT_EQ(lost.outcome, Outcome::slower);
  EXPECT_NEAR(lost.ratio, 1.4, 1e-9);
  EXPECT_THAT(lost.steps, ElementsAre(3, 6));
  EXPECT_NEAR(last_of({100, 100, 100, 50, 100, 100, 100}).changes.at(0).ratio, 1, 1e-9);
}

TEST(Levels, AnAcceptedSlowdownIsTheNewLevelAndNoWiderThreshold) {
  const std::string line = "c3 a # it now checks its input";
  EXPECT_EQ(last_of({100, 100, 100, 120}, line).exit_code(), 0);
  EXPECT_EQ(outcome_of({100, 100, 100, 120, 120}, line), Outcome::unchanged);
  EXPECT_EQ(outcome_of({100, 100, 100, 120, 120, 130}, line), Outcome::slower);
  EXPECT_EQ(outcome_of({100, 100, 120}, line), Outcome::slower);
  EXPECT_EQ(outcome_of({100, 100, 100, 120}, "c3 b*"), Outcome::slower);
}

TEST(Levels, ARemovalFailsUntilItIsAccepted) {
  EXPECT_EQ(outcome_of({100, 0, 0, 0}), Outcome::vanished);
  EXPECT_EQ(outcome_of({100, 0}, "c1 a"), Outcome::accepted);
  EXPECT_EQ(last_of({100, 0, 0, 0}, "c1 a").changes.size(), 5);
  EXPECT_EQ(outcome_of({100, 0, 100, 0}, "c1 a"), Outcome::vanished);
}

TEST(Levels, KeepsSuitesApartAndSeesAcrossAnError) {
  Timeline timeline;
  timeline.add(suite_with(steady("a", 100)));
  timeline.add(run_of({steady("other suite", 1)}));
  for (const int run : {2, 3}) {
    timeline.add(suite_with({.name = "a", .error = "no device"}));
    EXPECT_EQ(judge(timeline, run).changes.at(0).outcome, Outcome::broken);
  }
  timeline.add(suite_with(steady("a", 120)));
  EXPECT_EQ(judge(timeline, 4).changes.at(0).outcome, Outcome::slower);
  EXPECT_EQ(judge(timeline, 4).count(Outcome::vanished), 0);
}

TEST(Accepted, ReadsLinesAsPeopleTypeThem) {
  const std::vector<Acceptance> lines =
      parse_accepted("\xEF\xBB\xBF# meant\r\n\r\n  0123abc\tsort<int, 2>/*  # why # not\r\nv2 a#1");
  ASSERT_EQ(lines.size(), 2);
  EXPECT_TRUE(matches(lines[0].pattern, "sort<int, 2>/length:8/real_time"));
  EXPECT_EQ(lines[1].pattern, "a#1");
  EXPECT_TRUE(lines[0].covers({.commit = "0123abcdef01"}));
  EXPECT_FALSE(lines[0].covers({.commit = "0123abcdef01-dirty"}));
  EXPECT_FALSE(lines[1].covers({.commit = "v21"}));
  EXPECT_FALSE(parse_accepted("unknown *").at(0).covers({.commit = "unknown"}));
  EXPECT_THAT([] { parse_accepted("\nabc # why"); }, is_refused_with("line 2"));
  EXPECT_THAT([] { parse_accepted("# meant\rabc a"); }, is_refused_with("LF or CRLF"));
}

}  // namespace
}  // namespace seamcheck::perf
