// What the limits let through, and what they do not.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "tests/reference/problems.hpp"

namespace seamcheck::reference {
namespace {

// Calls visit(storage, expected) for each output of each op that has limits on values.
template <class Visit>
void for_each_output(const std::string& dtype, Visit visit) {
  for (const std::string& op : arithmetic_ops()) {
    const Problem problem = make_problem(std::string(op).append(" dtype=" + dtype), {70, 1, 5});
    const Results results = evaluate(problem, random_inputs(problem));
    for (const TensorSpec* spec : problem.outputs()) {
      SCOPED_TRACE(op + ": " + spec->name);
      if (spec->comparison == Comparison::selection) continue;
      visit(problem.dtype_of(*spec), results.at(spec->name));
    }
  }
}

TEST(Limits, LeaveRoomForTheResultsOwnRoundingButNotForAWrongFactor) {
  for (const std::string dtype : {"bf16", "fp16", "fp32"}) {
    for_each_output(dtype, [](DType storage, const Expected& expected) {
      EXPECT_LT(worst_ratio(expected, expected.value.converted(storage)), 0.25);
      EXPECT_GT(worst_ratio(expected, scaled(expected.value, 1.25)), 1);
    });
  }
}

TEST(Limits, HoldWideTypesToTheirPrecision) {
  for_each_output("fp64", [](DType /*storage*/, const Expected& expected) {
    EXPECT_LT(worst_ratio(expected, scaled(expected.value, 1 + 1e-14)), 0.25);
    EXPECT_GT(worst_ratio(expected, scaled(expected.value, 1 + 1e-9)), 1);
  });
  for_each_output("fp32", [](DType /*storage*/, const Expected& expected) {
    EXPECT_GT(worst_ratio(expected, scaled(expected.value, 1 + 5e-4)), 1);
  });
}

TEST(Limits, ScaleWithTheIncomingGradient) {
  constexpr double kFactor = 0x1p-30;
  for (const std::string& op : arithmetic_ops()) {
    const Problem problem = make_problem(op + " dtype=bf16", {70, 1, 5});
    TensorMap inputs = random_inputs(problem);
    const Results before = evaluate(problem, inputs);
    for (const TensorSpec* spec : problem.inputs()) {
      if (spec->is_gradient()) inputs[spec->name] = scaled(inputs[spec->name], kFactor);
    }
    const Results after = evaluate(problem, inputs);
    for (const TensorSpec* spec : problem.outputs()) {
      if (!spec->is_gradient()) continue;
      const Tensor& limit = before.at(spec->name).limit;
      for (int64_t i = 0; i < limit.size(); ++i) {
        ASSERT_NEAR(after.at(spec->name).limit.get(i) / kFactor, limit.get(i),
                    1e-9 * limit.get(i) + 1e-20)
            << op << ": " << spec->name;
      }
    }
  }
}

TEST(Limits, LetEachHeadRoundItsPartOfAKeysGradientBeforeTheyCancel) {
  constexpr int64_t kQueries = 2000;
  Problem problem = make_problem("attention hq=2 d=1 dtype=bf16 +gradients", {kQueries});
  problem.key_layout = Layout{Format::thd, {1}, {1}};
  TensorMap inputs = random_inputs(problem);
  for (int64_t i = 0; i < 2 * kQueries; ++i) inputs["do"].set(i, i % 2 == 0 ? 1.03125 : -1.0234375);
  const Expected dv = evaluate(problem, inputs).at("dv");
  const double rounded =
      round_to(DType::bf16, kQueries * 1.03125) - round_to(DType::bf16, kQueries * 1.0234375);
  EXPECT_LT(worst_ratio(dv, doubles({rounded})), 0.6);
  EXPECT_GT(worst_ratio(dv, doubles({kQueries * 1.03125})), 10);
}

TEST(Limits, AllowAnAngleInFp32ButNotIn16Bits) {
  const Problem problem = make_problem("rope h=1 d=2 dtype=bf16 +positions", {1});
  const double frequency = round_to(DType::fp32, 0.7);
  const auto ratio = [&](double position, DType dtype) {
    const TensorMap inputs{{"x", doubles({1, 0})},
                           {"inv_freq", doubles({frequency})},
                           {"positions", doubles({position})}};
    const double angle = round_to(dtype, position * frequency);
    return worst_ratio(evaluate(problem, inputs).at("y"),
                       doubles({std::cos(angle), std::sin(angle)}));
  };
  EXPECT_LT(ratio(1048573, DType::fp32), 0.5);
  EXPECT_GT(ratio(301, DType::bf16), 5);
}

TEST(Limits, SeeOneTokenMissingFromALongLoss) {
  const Problem problem = make_problem("loss dtype=bf16", {8191});
  Tensor x(DType::bf16, {8191});
  x.fill(3);
  EXPECT_GT(worst_ratio(evaluate(problem, {{"x", x}}).at("loss"), doubles({3.0 * 8190 / 8191})), 2);
}

TEST(Limits, LetFp16GradientsUnderflow) {
  const Problem problem = make_problem("attention d=8 dtype=fp16 +gradients", {40});
  TensorMap inputs = random_inputs(problem);
  inputs["do"] = scaled(inputs["do"], 0x1p-20);
  const Expected dq = evaluate(problem, inputs).at("dq");
  EXPECT_LT(worst_ratio(dq, dq.value.converted(DType::fp16)), 0.25);
}

TEST(Limits, SeeOneKeyMissingFromALongRow) {
  constexpr int64_t kLength = 1031;
  constexpr int64_t kWidth = 64;
  const Problem problem = make_problem("attention hq=1 d=1 dv=64 causal=1 dtype=bf16", {kLength});
  Tensor v(DType::bf16, {kLength, kWidth});
  for (int64_t p = 0; p < kLength; ++p) v.set(p * kWidth + p % kWidth, 1);
  const Tensor zeros(DType::bf16, {kLength});
  const Results last = evaluate(problem, {{"q", zeros}, {"k", zeros}, {"v", v}}, Sample{{1030}});
  EXPECT_LT(std::ranges::max(last.at("o").limit.values()), 0.5 / kLength);
  EXPECT_LT(last.at("lse").limit.get(0), 0.25 / kLength);
}

TEST(Limits, SeeAWrongGateGradientUnderFastDecay) {
  const Problem problem = make_problem("gdn hv=1 k=32 l2norm=1 dtype=bf16 +gradients", {100});
  TensorMap inputs = random_inputs(problem);
  const auto seen = [&] {
    const Expected dg = evaluate(problem, inputs).at("dg");
    int count = 0;
    for (int64_t t = 0; t < 100; ++t) count += dg.limit.get(t) < std::abs(dg.value.get(t)) ? 1 : 0;
    return count;
  };
  for (int64_t t = 0; t < 100; ++t) inputs["g"].set(t, -9);
  EXPECT_GT(seen(), 60);
  // The rounding of milder gates' gradients, which are 90 times larger, hides more of them.
  for (int64_t t = 9; t < 100; t += 10) inputs["g"].set(t, -4.5);
  EXPECT_GT(seen(), 40);
}

TEST(Limits, AllowForTheRoundedOperandsOfTheCompositeSelection) {
  const std::string sizes = " di=16 hi=2 block_size=1 topk=8 dtype=bf16";
  const Problem problem = make_problem("qsa d=1 rope_dim=0" + sizes, {300});
  TensorMap inputs = random_inputs(problem);
  inputs["index_q_weight"] = inputs["index_k_weight"];
  const Expected expected = evaluate(problem, inputs).at("blocks");

  // With blocks of one token and no rotation, compressing is the norm alone.
  const auto normed = [&](const std::string& name, int64_t rows) {
    return evaluate(make_problem("qsa_compress di=16 rope_dim=0 block_size=1", {rows}),
                    {{"k", inputs[name]}, {"weight", inputs["index_k_weight"]}})
        .at("k_blocks")
        .value.converted(DType::bf16);
  };
  const Tensor got = evaluate(make_problem("qsa_select" + sizes, {300}),
                              {{"q", normed("index_q", 600)}, {"k_blocks", normed("index_k", 300)}})
                         .at("blocks")
                         .value;
  double worst = 0;
  for (int64_t row = 0; row < 300; ++row) {
    worst =
        std::max(worst, expected.judge_selection(row, got.as<int32_t>().subspan(row * 8, 8)).ratio);
  }
  EXPECT_GT(worst, 0) << "no near tie fell the other way";
  EXPECT_LT(worst, 0.5);
  EXPECT_GT(expected.judge_selection(299, std::vector{0, 1, 2, 3, 4, 5, 6, 7}).ratio, 1);
}

TEST(Limits, WidenWithTheRanksOfA16BitMerge) {
  Problem problem = make_problem("attention dtype=bf16", {128});
  const TensorSpec& o = *problem.signature().output("o");
  const Promises narrow{.accumulate = DType::bf16};
  EXPECT_EQ(limit_factor(problem, narrow, o), 1);
  problem.sharding.cp = 8;
  const double at_eight = limit_factor(problem, narrow, o);
  problem.sharding.cp = 64;
  EXPECT_GT(at_eight, 1);
  EXPECT_GT(limit_factor(problem, narrow, o), at_eight);
  EXPECT_EQ(limit_factor(problem, {}, o), 1);
  EXPECT_EQ(limit_factor(problem, narrow, *problem.signature().output("lse")), 1);
}

}  // namespace
}  // namespace seamcheck::reference
