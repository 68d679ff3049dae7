#include "harness/perf/paired.hpp"

#include "support.hpp"

namespace seamcheck::perf {
namespace {

using Names = std::vector<std::string>;

Program always(const BenchmarkRun& run) {
  return [=](const Names&) { return run; };
}

TEST(Paired, RunsOnlyWhatIsUnsettledAndStopsWhenNothingIs) {
  std::vector<Names> asked;
  const Program slowed = [&](const Names& names) {
    asked.push_back(names);
    return suite_with({"a", {110}});
  };
  const Comparison comparison = compare_in_pairs(always(suite_with({"a", {100}})), slowed, {});
  EXPECT_EQ(comparison.count(Outcome::slower), 1);
  EXPECT_EQ(comparison.count(Outcome::unchanged), 5);
  ASSERT_EQ(asked.size(), 12);
  EXPECT_EQ(asked[0], Names{});
  EXPECT_EQ(asked[5].size(), 6);
  EXPECT_EQ(asked[6], Names{"a"});
}

TEST(Paired, IsNotFooledByAMachineThatKeepsSlowing) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    double time = 100;
    const Program program = [&](const Names&) {
      return time < 1e6 ? std::optional(suite_with({"a", {time *= 1.2}})) : std::nullopt;
    };
    EXPECT_NE(compare_in_pairs(program, program, {.seed = seed}).exit_code(), 1) << seed;
  }
}

TEST(Paired, JudgesASlowdownOfEverything) {
  const Program before = always(run_of({{"a", {1}}, {"b", {1}}, {"c", {1}}}));
  const Program after = always(run_of({{"a", {2}}, {"b", {2}}, {"c", {2}}}));
  EXPECT_EQ(compare_in_pairs(before, after, {}).count(Outcome::slower), 3);
  EXPECT_EQ(compare_in_pairs(after, before, {}).count(Outcome::faster), 3);
  const PairedOptions meant{.accepted = parse_accepted("pr-7 *"), .commit = "pr-7"};
  EXPECT_EQ(compare_in_pairs(before, after, meant).exit_code(), 0);
}

TEST(Paired, CannotTellWhenTimeIsUpTooSoon) {
  int calls = 0;
  const Program brief = [&](const Names&) {
    return ++calls <= 6 ? std::optional(suite_with(steady("a", 1))) : std::nullopt;
  };
  const Comparison comparison = compare_in_pairs(brief, brief, {});
  EXPECT_EQ(comparison.exit_code(), 2);
  EXPECT_THAT(render_text(comparison), testing::HasSubstr("Raise --seconds"));
  EXPECT_THAT([&] { compare_in_pairs(brief, brief, {}); }, is_refused_with("had run once"));
}

TEST(Paired, FailsForAWrongResultInALaterProcess) {
  int calls = 0;
  const Program flaky = [&](const Names&) {
    return suite_with(
        {.name = "a", .times = {1}, .counters = {{error_counter, ++calls == 3 ? 9 : 0}}});
  };
  EXPECT_EQ(compare_in_pairs(always(suite_with({"a", {1}})), flaky, {}).count(Outcome::wrong), 1);
}

}  // namespace
}  // namespace seamcheck::perf
