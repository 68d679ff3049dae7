// Imprecise is not wrong: what gets the cause `precision`, and what a declaration lets through.
#include <gmock/gmock.h>

#include <algorithm>

#include "cases/matrix.hpp"
#include "core/plugin.h"
#include "harness/backends/backends.hpp"
#include "harness/faults/faults.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/judge.hpp"

namespace seamcheck {
namespace {

using testing::HasSubstr;

// A backend with more flags than it sets itself.
class Declaring : public Executor {
 public:
  Declaring(const std::string& fault, uint32_t flags)
      : real_(open_backend({.backend = "fault:" + fault})(1)), info_(real_->info()) {
    info_.flags |= flags;
  }

  const BackendInfo& info() const override { return info_; }
  Outcome supports(const Job& job) override { return real_->supports(job); }
  std::span<std::byte> arena(std::size_t bytes) override { return real_->arena(bytes); }
  Outcome run(const Job& job) override { return real_->run(job); }

 private:
  std::unique_ptr<Executor> real_;
  BackendInfo info_;
};

Verdict verdict_of(const std::string& fault, const std::string& descriptor, uint32_t flags = 0) {
  Declaring backend(fault, flags);
  return CaseRunner(backend).judge(parse_case(descriptor), true);
}

TEST(Precision, AStateInBf16FailsUntilItIsDeclared) {
  const std::string fault = "gdn-state-in-bf16";
  const std::string c = "gdn lens=8209 hv=1 k=16 data=small_updates";
  const Verdict verdict = verdict_of(fault, c);
  EXPECT_GT(verdict.ratios.at("o"), 2);
  EXPECT_EQ(verdict.diagnosis.cause_id, "precision");
  EXPECT_THAT(verdict.diagnosis.cause, HasSubstr("the state in bf16"));
  EXPECT_EQ(verdict_of(fault, c, SEAMCHECK_ROUNDED_STATE).status, Status::pass);
  EXPECT_EQ(verdict_of(fault, c, SEAMCHECK_BF16_STATE).status, Status::pass);
  EXPECT_EQ(verdict_of(fault, c, SEAMCHECK_BF16_SCORES | SEAMCHECK_BF16_SUMS).status, Status::fail);
}

TEST(Precision, ARingThatMergesInBf16IsNamed) {
  const Verdict verdict =
      verdict_of("ring-accumulates-in-bf16", "attention lens=96 cp=4 dtype=fp16");
  EXPECT_THAT(verdict.diagnosis.cause, HasSubstr("accumulate=bf16"));
}

// Each of these fits under the limits for rounded scores, or nearly.
TEST(Precision, IsNotTheCauseOfABug) {
  for (const auto& [fault, c] :
       {std::pair{"attention-maximum-starts-finite", "attention lens=37 data=buried"},
        {"attention-value-lost-at-2048", "attention lens=2100 hq=4 d=16 data=sharp"},
        {"attention-sum-overflows-fp16", "attention lens=643 hq=1 d=8 dtype=fp16 data=large"},
        {"gdn-state-lost-at-4096", "gdn lens=4200 hv=1 k=8 data=slow"}}) {
    const Verdict verdict = verdict_of(fault, c);
    EXPECT_TRUE(verdict.failed()) << fault;
    EXPECT_NE(verdict.diagnosis.cause_id, "precision") << fault;
  }
}

TEST(KnownFaults, AreCaughtThoughScoresAndStateAreDeclaredRounded) {
  for (const KnownFault& fault : known_faults()) {
    // One is the declared rounding itself, and one confuses only scores that it would make equal.
    if (fault.name == "gdn-state-in-bf16" || fault.name == "topk-buffer-overflows") continue;
    if (fault.hangs || fault.op == "conv1d" || fault.op == "qsa_compress" ||
        signature_of(fault.op).moves_rows) {
      continue;
    }
    std::vector<Case> cases = generate_matrix(fault.op, Tier::standard);
    std::erase_if(cases, [&](const Case& c) { return fault.in_gradients && !c.problem.gradients; });
    // The sweeps that these need come last.
    if (fault.report == "no report" || fault.family == "Ends of ranges")
      std::ranges::reverse(cases);
    const auto backend = [&](int /*threads*/) {
      return std::make_unique<Declaring>(fault.name,
                                         SEAMCHECK_ROUNDED_SCORES | SEAMCHECK_ROUNDED_STATE);
    };
    const Report report =
        run_cases(cases, backend, {.stop_at_first_failure = true, .explain = false});
    EXPECT_TRUE(report.verdicts.back().failed()) << fault.name;
  }
}

}  // namespace
}  // namespace seamcheck
