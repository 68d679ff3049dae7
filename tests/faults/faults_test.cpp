#include "harness/faults/faults.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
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
  EXPECT_EQ(names.size(), 143);
  EXPECT_EQ(std::ranges::count(known_faults(), true, &KnownFault::in_gradients), 32);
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
      {"kda-decays-rebased-on-later-row", "lens=70 dtype=fp32 g_per=channel probe=causality",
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

TEST(KnownFaults, OfTheModernLayerHaveTheirCauses) {
  const std::vector<std::array<std::string, 3>> causes = {
      {"rope-positions-local-to-rank", "lens=7,11 cp=2", "positions_local"},
      {"rope-positions-run-on-across-pack", "lens=7,11", "positions_run_on"},
      {"rope-wrong-pairs", "lens=7,11 pairs=adjacent", "other_option"},
      {"rope-angles-in-16-bits", "lens=131", "precision"},
      {"sink-counted-once-per-rank", "lens=8,12 cp=2 scheme=ring with=sinks", "sink_repeated"},
      {"sink-dropped-in-backward", "lens=9,20 causal=1 with=sinks grad=1", "sink_not_in_gradient"},
      {"softcap-missing-from-gradient", "lens=29 softcap=2 grad=1", "softcap_not_in_gradient"},
      {"loss-mean-of-ranks-means", "lens=5,9 cp=2", "mean_of_means"},
      {"loss-rank-without-tokens", "lens=1 cp=2", "nothing_counted"},
      {"loss-mask-not-rolled", "lens=7,11 shift=-1 with=mask", "other_option"},
      {"conv1d-cache-after-activation", "lens=7,11 activation=silu with=xt", "cache_of_outputs"},
      {"conv1d-cache-from-short-piece", "lens=8 cp=4 with=xt", "cache_of_short_piece"}};
  for (const auto& [fault, rest, cause] : causes) {
    const Report report = run_cases({case_for(fault, rest)},
                                    open_backend({.backend = "fault:" + fault}), {.jobs = 1});
    EXPECT_EQ(report.verdicts.at(0).diagnosis.cause_id, cause) << fault;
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
