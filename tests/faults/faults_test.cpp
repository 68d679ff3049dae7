#include "harness/faults/faults.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"
#include "harness/backends/backends.hpp"
#include "harness/judge/judge.hpp"

namespace seamcheck {
namespace {

std::vector<Verdict> judge_fault(const std::string& name, const std::vector<Case>& cases) {
  return run_cases(cases, open_backend({.backend = "fault:" + name}), {.jobs = 1, .explain = false})
      .verdicts;
}

Case case_for(const std::string& name, const std::string& rest) {
  return parse_case(known_fault(name).op + " " + rest);
}

TEST(KnownFaults, AreDistinctAndCited) {
  std::set<std::string> names;
  for (const KnownFault& fault : known_faults()) {
    EXPECT_TRUE(names.insert(fault.name).second) << fault.name;
    EXPECT_FALSE(fault.report.empty()) << fault.name;
  }
  EXPECT_EQ(names.size(), 96);
  EXPECT_EQ(std::ranges::count(known_faults(), true, &KnownFault::in_gradients), 23);
}

TEST(KnownFaults, AnUnknownNameIsRefused) {
  EXPECT_THAT([] { known_fault("roll-unpaded-offsets"); },
              testing::ThrowsMessage<InvalidInput>(testing::HasSubstr("'roll-unpadded-offsets'")));
  EXPECT_THROW(judge_fault("none", {parse_case("roll")}), InvalidInput);
}

// Otherwise a catch would say nothing about the matrix.
TEST(KnownFaults, EachPassesShortOfItsTrigger) {
  for (const KnownFault& fault : known_faults()) {
    const Case other_op =
        parse_case(fault.op == "roll" ? "conv1d lens=7,11 cp=2" : "roll lens=7,11 cp=2");
    for (const Verdict& verdict :
         judge_fault(fault.name, {case_for(fault.name, fault.benign), other_op})) {
      EXPECT_EQ(to_string(verdict.status), "pass")
          << fault.name << " on " << verdict.name << ": " << verdict.reason;
    }
  }
}

// On these cases the values of an ordinary call are right, and one check alone objects.
TEST(KnownFaults, EachCheckBeyondValuesRevealsOne) {
  struct Witness {
    const char* fault;
    const char* rest;
    Check check;
  };
  const std::vector<Witness> witnesses = {
      {"attention-tail-gradients-unwritten", "lens=9 tail=2 grad=1", Check::output_padding},
      {"attention-multiplies-slack-by-zero", "lens=9 tail=2", Check::nan_padding},
      {"attention-maximum-includes-padding", "lens=37 padded=40 poison=large",
       Check::finite_padding},
      {"qsa-scatters-to-filler-index", "lens=37 topk=3 grad=1", Check::guard_band},
      {"attention-overruns-workspace", "lens=24 cp=2", Check::guard_band},
      {"attention-backward-overwrites-do", "lens=9 grad=1", Check::input_changed},
      {"attention-scale-shared-by-pack", "lens=1x8 hq=1 d=256 probe=isolation", Check::isolation},
      {"attention-scale-sees-future", "lens=2x8 hq=1 d=256 causal=1 probe=causality",
       Check::causality},
      {"topk-ties-race", "lens=70 topk=3 data=equal probe=repeat deterministic=1", Check::repeat},
      {"gdn-checks-cp-not-2cp", "lens=6,10 padded=6,10 cp=2 expect=refuse",
       Check::accepted_invalid},
      {"gdn-refuses-offsets", "format=bshd lens=9 offsets=0,4,9", Check::refused_valid}};
  for (const auto& [fault, rest, check] : witnesses) {
    const Verdict verdict = judge_fault(fault, {case_for(fault, rest)}).at(0);
    EXPECT_TRUE(verdict.failed()) << fault;
    for (const Finding& finding : verdict.findings) {
      EXPECT_EQ(to_string(finding.check), to_string(check)) << fault << ": " << finding.message;
    }
  }
}

TEST(KnownFaults, ABroadcastGradientRevealsAnIgnoredStride) {
  const std::string name = "conv1d-dy-read-as-dense";
  const std::vector<Verdict> verdicts =
      judge_fault(name, {case_for(name, "lens=9 grad=1"),
                         case_for(name, "format=bshd lens=9,3 grad=1 memory=broadcast"),
                         case_for(name, "lens=9 grad=1 memory=broadcast")});
  EXPECT_EQ(verdicts.at(0).status, Status::pass);
  EXPECT_EQ(verdicts.at(1).status, Status::pass) << verdicts.at(1).reason;
  EXPECT_EQ(verdicts.at(2).kind(), "conv1d value of dx");
}

TEST(KnownFaults, ACrashCostsOneCase) {
  const std::string name = "qsa-claims-then-aborts";
  const std::vector<Verdict> verdicts =
      judge_fault(name, {case_for(name, "d=80"), case_for(name, "d=64")});
  EXPECT_EQ(verdicts.at(0).status, Status::error);
  EXPECT_EQ(verdicts.at(1).status, Status::pass);
}

}  // namespace
}  // namespace seamcheck
