// Tampers with what the sound CPU backend is told or gives back, and sees what the judge says.
#include "harness/judge/judge.hpp"

#include <gmock/gmock.h>

#include <cmath>

#include "core/plugin.h"
#include "harness/backends/backends.hpp"
#include "harness/judge/shrink.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class Tampered : public Executor {
 public:
  std::function<void(Job&)> before = [](Job& /*job*/) {};
  std::function<void(const Job&, Outcome&)> after = [](const Job& /*job*/, Outcome& /*outcome*/) {};

  const BackendInfo& info() const override { return info_; }
  Outcome supports(const Job& job) override { return real_->supports(job); }
  std::span<std::byte> arena(std::size_t bytes) override { return arena_ = real_->arena(bytes); }
  Outcome run(const Job& job) override {
    Job told = job;
    before(told);
    Outcome outcome = real_->run(told);
    after(job, outcome);
    return outcome;
  }

  void drop_flag(uint32_t flag) { info_.flags &= ~flag; }

  // By flat index, which may lie outside the tensor.
  void set(const Job& job, int rank, const std::string& name, int64_t index, double value) {
    const Slot& slot = *std::ranges::find(job.ranks[rank].slots, name, &Slot::name);
    store(slot.dtype, &arena_[slot.offset + index * size_of(slot.dtype)], value);
  }

 private:
  std::unique_ptr<Executor> real_ = open_backend({.backend = "cpu"})(1);
  BackendInfo info_ = real_->info();
  std::span<std::byte> arena_;
};

class Judge : public testing::Test {
 protected:
  Verdict judge(const std::string& descriptor) {
    return runner_.judge(parse_case(descriptor), true);
  }
  void overwrite(int rank, const std::string& name, int64_t index, double value) {
    backend_.after = [=, this](const Job& job, Outcome& /*outcome*/) {
      backend_.set(job, rank, name, index, value);
    };
  }

  Tampered backend_;
  CaseRunner runner_{backend_};
};

TEST_F(Judge, AFailureNamesItsPlaceAndNumbers) {
  overwrite(1, "o", (5 * 2 + 1) * 8 + 3, 77);
  const Verdict verdict = judge("attention lens=7,11 cp=2 hq=2 d=8");
  ASSERT_EQ(verdict.kind(), "attention value of o");
  EXPECT_THAT(
      verdict.reason,
      AllOf(HasSubstr("o at sequence 1, position 4, rank 1, row 5, head 1, channel 3: got 77, "
                      "expected "),
            HasSubstr("limit ")));
  EXPECT_EQ(verdict.diagnosis.cause, "");
  ASSERT_TRUE(verdict.heat_map);
  EXPECT_GT(verdict.heat_map->cells[20 + 12], 1);
  EXPECT_LT(verdict.heat_map->cells[12], 1);
}

TEST_F(Judge, APatternOfOneOutputIsNotClaimedForAnother) {
  backend_.after = [this](const Job& job, Outcome& /*outcome*/) {
    backend_.set(job, 0, "o", 0, 77);
    backend_.set(job, 0, "lse", 17, 77);
  };
  EXPECT_THAT(judge("attention lens=7,11 hq=1").diagnosis.where,
              testing::ElementsAre(testing::StartsWith("o is wrong in a single token")));
}

TEST_F(Judge, RequiringGradientsFailsABackendThatSkipsThem) {
  const ExecutorFactory forward_only = [](int /*threads*/) {
    auto backend = std::make_unique<Tampered>();
    backend->after = [](const Job& /*job*/, Outcome& outcome) { outcome.skipped = {"dx"}; };
    return backend;
  };
  const std::vector<Case> cases = {parse_case("roll grad=1")};
  EXPECT_EQ(run_cases(cases, forward_only, {.required = "format=thd"}).summary().exit_code(), 0);
  EXPECT_EQ(run_cases(cases, forward_only, {.required = "grad=1"}).verdicts[0].reason,
            "the case is required, but the backend did not give dx");
}

TEST_F(Judge, NanAndInfinityNeverPass) {
  for (const double value : {std::nan(""), HUGE_VAL}) {
    overwrite(0, "o", 9, value);
    EXPECT_EQ(judge("attention lens=5").status, Status::fail);
    EXPECT_EQ(judge("gdn lens=5").status, Status::fail);
  }
}

TEST_F(Judge, EveryRanksCopyOfAWholeOutputIsJudged) {
  overwrite(2, "dweight", 1, 99);
  EXPECT_THAT(judge("conv1d cp=3 grad=1").reason, HasSubstr("dweight at rank 2"));
}

TEST_F(Judge, WritesOutsideTheOutputsAreCaught) {
  overwrite(0, "y", -1, 0);
  EXPECT_THAT(judge("roll lens=4").reason, HasSubstr("8 bytes before y"));
  overwrite(0, "y", 1, 0);
  EXPECT_THAT(judge("roll lens=4 memory=strided").reason, HasSubstr("between the rows of y"));
  overwrite(0, "x", 2, 0);
  EXPECT_EQ(judge("roll lens=4").kind(), "roll input_changed of x");
}

TEST_F(Judge, OutputPaddingIsJudgedOnlyIfZerosArePromised) {
  overwrite(0, "dx", 3, std::nan(""));
  EXPECT_EQ(judge("conv1d lens=3 padded=4 c=1 grad=1").kind(), "conv1d output_padding of dx");
  backend_.drop_flag(SEAMCHECK_ZERO_PADDING);
  const Verdict verdict = judge("conv1d lens=3 padded=4 c=1 grad=1");
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_THAT(verdict.warnings, testing::Contains(HasSubstr("padding of dx is not finite")));
}

TEST_F(Judge, OnlyARefusalPassesAnInvalidCase) {
  const std::string invalid = "roll lens=18 padded=18 cp=2 expect=refuse";
  EXPECT_EQ(judge(invalid).status, Status::pass);
  Outcome::Kind answer{};
  backend_.after = [&](const Job& /*job*/, Outcome& outcome) { outcome.kind = answer; };
  answer = Outcome::Kind::ok;
  EXPECT_EQ(judge(invalid).kind(), "roll accepted_invalid");
  answer = Outcome::Kind::unsupported;
  EXPECT_EQ(judge(invalid).status, Status::unsupported);
  answer = Outcome::Kind::refused;
  EXPECT_EQ(judge("roll").kind(), "roll refused_valid");
}

TEST_F(Judge, ABackendThatGivesNothingDoesNotPass) {
  backend_.after = [](const Job& /*job*/, Outcome& outcome) { outcome.skipped = {"y"}; };
  EXPECT_EQ(judge("roll").status, Status::unsupported);
}

TEST_F(Judge, ReadingPaddingIsToldApartFromOtherErrors) {
  backend_.before = [](Job& job) { job.problem.layout.lengths = job.problem.layout.padded; };
  const Verdict verdict = judge("attention lens=3 padded=4 poison=zero");
  EXPECT_EQ(verdict.diagnosis.cause_id, "padding_as_tokens");
  // A convolution looks back only, so padding reaches a real token through the gradients alone.
  backend_.drop_flag(SEAMCHECK_ZERO_PADDING);
  EXPECT_EQ(judge("conv1d lens=3 padded=4 grad=1").kind(), "conv1d finite_padding of dx");
}

TEST_F(Judge, ADroppedOptionIsDiagnosedAndShrunk) {
  backend_.before = [](Job& job) { job.problem.parameters.erase("causal"); };
  const Case failing =
      parse_case("attention format=sbhd lens=33,5,70 cp=4 hq=6 hkv=2 causal=1 grad=1 data=sharp");
  const Verdict verdict = runner_.judge(failing, true);
  EXPECT_THAT(verdict.diagnosis.cause, HasSubstr("those of causal=0"));
  EXPECT_EQ(describe(shrink(failing, verdict, runner_, 600)),
            "attention format=thd dtype=bf16 lens=2 cp=1 hq=1 hkv=1 d=1 causal=1");
}

TEST_F(Judge, OneKeyTooFewOrTooManyIsNamed) {
  // With other keys than queries, no option or boundary gives these outputs.
  const auto cause_with_keys = [&](int64_t seen) {
    backend_.before = [=](Job& job) { job.problem.key_layout->lengths[1] = seen; };
    return judge("attention lens=3,2 lens_k=5,9 d=32").diagnosis;
  };
  EXPECT_EQ(cause_with_keys(8).cause_id, "key_missed");
  EXPECT_THAT(cause_with_keys(8).cause, AllOf(HasSubstr("of sequence 1"), HasSubstr("key 8")));
  EXPECT_EQ(cause_with_keys(7).cause_id, "");

  // Where an option explains as much, it is named instead.
  backend_.before = [](Job& job) { job.problem.set("window_left", "4"); };
  EXPECT_EQ(judge("attention lens=3 d=32 causal=1 window_left=1").diagnosis.cause_id,
            "other_option");
  backend_.before = [](Job& job) {
    job.problem.set("window_left", "2");
    job.problem.set("window_right", "2");
  };
  EXPECT_EQ(judge("attention lens=3 d=32 window_left=1 window_right=1").diagnosis.cause_id,
            "key_added");
}

TEST_F(Judge, ASampleStillHoldsTheEdgesOfRanks) {
  overwrite(1, "o", 0, 77);
  const Verdict verdict = judge("attention lens=400 cp=2 hq=1 d=8 sample=1");
  EXPECT_THAT(verdict.reason, HasSubstr("position 100,"));
  EXPECT_EQ(verdict.sampled_rows, 7);
}

TEST(Reports, KeepTextAsText) {
  const Report report{
      .backend = "<b>",
      .verdicts = {{.name = "a\"<&\xFF.h5", .status = Status::error, .reason = "\x1B[2J"}}};
  EXPECT_THAT(render_junit(report), AllOf(HasSubstr("a&#34;&#60;&#38;\uFFFD.h5"),
                                          Not(HasSubstr("<b>")), Not(HasSubstr("\x1B"))));
  EXPECT_THAT(render_json(report), HasSubstr("a\\\"<&\uFFFD.h5"));
  EXPECT_THAT(render_text(report), Not(HasSubstr("\x1B")));
  EXPECT_EQ(shell_word("it's"), "'it'\\''s'");
}

}  // namespace
}  // namespace seamcheck
