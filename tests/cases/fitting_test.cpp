#include "cases/fitting.hpp"

#include <gmock/gmock.h>

#include <set>

#include "cases/matrix.hpp"
#include "cases/traits.hpp"

namespace seamcheck {
namespace {

using testing::ElementsAre;
using Objection = std::function<std::string(const Problem&)>;

const std::vector<Case>& matrix() {
  static const std::vector<Case> cases = generate_matrix("attention", Tier::smoke);
  return cases;
}

FittingTarget target_of(const Objection& objection) {
  return {.supports = [objection](const Case& c) {
    const std::string reason = objection(c.problem);
    return Outcome{reason.empty() ? Outcome::Kind::ok : Outcome::Kind::unsupported, reason};
  }};
}

std::vector<Case> valid(std::vector<Case> cases) {
  std::erase_if(cases, [](const Case& c) { return c.expect_refusal; });
  return cases;
}

template <class Read>
auto distinct(const std::vector<Case>& cases, Read read) {
  std::set<decltype(read(cases[0]))> values;
  for (const Case& c : cases) values.insert(read(c));
  return values;
}

TEST(Fitting, ACaseIsItsOwnTraits) {
  for (const Signature& op : signatures()) {
    for (const Case& c : valid(generate_matrix(op.name, Tier::smoke))) {
      EXPECT_EQ(describe(cases::with_traits(c, cases::traits_of(c))), describe(c));
    }
  }
}

TEST(Fitting, SupportedCasesStayAsTheyAre) {
  EXPECT_EQ(fit_matrix(matrix(), target_of([](const Problem&) { return ""; })), matrix());
}

TEST(Fitting, ALongWindowIsExceededInEachTypeEvenIfItIsRequired) {
  FittingTarget target =
      target_of([](const Problem& p) { return p.integer("window_left") == 4095 ? "" : "no"; });
  target.choices = {{"window_left", {"4095"}}};
  target.required.emplace("window_left=4095");
  const std::vector<Case> fitted = valid(fit_matrix(matrix(), target));
  std::vector<Case> exceeding = fitted;
  std::erase_if(exceeding,
                [](const Case& c) { return std::ranges::max(c.problem.layout.lengths) < 5000; });
  const auto dtype = [](const Case& c) { return c.problem.dtype; };
  EXPECT_EQ(distinct(exceeding, dtype), distinct(fitted, dtype));
  EXPECT_LT(exceeding.size(), 12);
}

// It gives one reason for all, and serves no case of the matrix.
TEST(Fitting, ANarrowBackendKeepsTheDataAndGetsAllItsSizes) {
  const Objection narrow = [](const Problem& p) {
    const bool serves = p.layout.format == Format::bshd && p.dtype == DType::fp16 &&
                        p.flag("causal") && p.sharding.ranks() == 1 &&
                        (p.integer("d") == 72 || p.integer("d") == 128);
    return serves ? "" : "no";
  };
  const std::vector<Case> fitted = valid(fit_matrix(matrix(), target_of(narrow)));
  for (const Case& c : fitted) {
    EXPECT_EQ(narrow(c.problem), "") << describe(c);
    EXPECT_FALSE(c.fitted.empty());
    EXPECT_EQ(describe(parse_case(describe(c))), describe(c));
  }
  EXPECT_THAT(distinct(fitted, [](const Case& c) { return c.problem.integer("d"); }),
              ElementsAre(72, 128));
  const auto data = [](const Case& c) {
    return std::tuple(c.data, c.seed, c.problem.layout.lengths, c.problem.gradients);
  };
  EXPECT_EQ(distinct(fitted, data), distinct(valid(matrix()), data));
}

TEST(Fitting, LengthsChangeOnlyAsFarAsTheyMust) {
  const Objection tiled = [](const Problem& p) {
    const auto is_whole = [](int64_t length) { return length % 16 == 0; };
    return std::ranges::all_of(p.layout.lengths, is_whole) ? "" : "lengths must be multiples of 16";
  };
  const std::vector<Case> fitted =
      fit_matrix({parse_case("attention lens=7,0,33 cp=2")}, target_of(tiled));
  EXPECT_THAT(fitted.at(0).problem.layout.lengths, ElementsAre(16, 0, 48));
  EXPECT_THAT(fitted.at(0).fitted, ElementsAre("lens", "padded"));
}

TEST(Fitting, TheReasonIsTheOneThatCannotBeMet) {
  const Objection never = [](const Problem& p) {
    return p.dtype == DType::bf16 ? "no licence" : "only bf16";
  };
  for (const Case& c : valid(fit_matrix(matrix(), target_of(never))))
    EXPECT_EQ(never(c.problem), "no licence");
}

TEST(Fitting, RequiredCasesAreNotFitted) {
  FittingTarget target =
      target_of([](const Problem& p) { return p.sharding.cp == 1 ? "" : "one rank"; });
  target.required.emplace("cp=2");
  const auto cp = [](const Case& c) { return c.problem.sharding.cp; };
  EXPECT_THAT(distinct(valid(fit_matrix(matrix(), target)), cp), ElementsAre(1, 2));
}

TEST(Fitting, ABackendThatCrashesWhenAskedMeetsThatCaseAgain) {
  const FittingTarget target{.supports = [](const Case& c) {
    return Outcome{c.problem.integer("d") == 72 ? Outcome::Kind::error
                                                : Outcome::Kind::unsupported};
  }};
  EXPECT_EQ(fit_matrix(matrix(), target).at(0).problem.integer("d"), 72);
}

}  // namespace
}  // namespace seamcheck
