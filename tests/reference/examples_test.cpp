// Results that can be worked out on paper.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "core/error.hpp"
#include "tests/reference/problems.hpp"

namespace seamcheck::reference {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

auto near(const std::vector<double>& values) {
  return testing::Pointwise(testing::DoubleNear(1e-13), values);
}

std::vector<double> output(const Problem& problem, const TensorMap& inputs, const char* name) {
  return evaluate(problem, inputs).at(name).value.values();
}

TEST(Roll, StopsAtRealOrPaddedEnds) {
  Problem problem = make_problem("roll fill=9 +gradients", {3, 2});
  problem.layout.padded = {4, 2};
  problem.layout.tail = 2;
  const Tensor x = doubles({1, 2, 3, -1, 4, 5, -2, -3});
  const TensorMap inputs{{"x", x}, {"dy", x}};
  EXPECT_THAT(output(problem, inputs, "y"), ElementsAre(2, 3, 9, 9, 5, 9, 9, 9));
  EXPECT_THAT(output(problem, inputs, "dx"), ElementsAre(0, 1, 2, 0, 0, 4, 0, 0));
  problem.set("padding", "shift");
  EXPECT_THAT(output(problem, inputs, "y"), ElementsAre(2, 3, -1, 9, 5, 9, -3, 9));
  problem.set("shift", "2");
  EXPECT_THAT(output(problem, inputs, "y"), ElementsAre(9, 9, 1, 2, 9, 9, 9, 9));
  problem.set("shift", "-9223372036854775808");
  EXPECT_THAT(output(problem, inputs, "y"), testing::Each(9));
}

TEST(Roll, KeepsEveryBit) {
  constexpr int64_t kSignallingNan = 0x7ff0000000000123;
  for (const std::string dtype : {"int64", "fp64"}) {
    const Problem problem = make_problem("roll fill=9007199254740993 dtype=" + dtype, {2});
    Tensor x(problem.dtype, {2, 1});
    x.as<int64_t>()[1] = kSignallingNan;
    const Tensor y = evaluate(problem, {{"x", x}}).at("y").value;
    EXPECT_EQ(y.as<int64_t>()[0], kSignallingNan);
    if (dtype == "int64") {
      EXPECT_EQ(y.as<int64_t>()[1], 9007199254740993);
    }
  }
}

TEST(Attention, WeighsValuesByTheSoftmax) {
  const Problem problem = make_problem("attention hq=1 d=1 causal=1", {2});
  const TensorMap inputs{
      {"q", doubles({1, 1})}, {"k", doubles({0, std::log(3)})}, {"v", doubles({4, 8})}};
  EXPECT_THAT(output(problem, inputs, "o"), near({4, 7}));
  EXPECT_THAT(output(problem, inputs, "lse"), near({0, std::log(4)}));
}

TEST(Attention, CapsScoresButNotTheSinkAndNarrowsRowsToTheirRanges) {
  const Problem problem = make_problem("attention hq=1 d=1 softcap=2 +sinks +key_range", {3});
  const double three = 2 * std::atanh(std::log(3) / 2);  // Is capped to log 3.
  const TensorMap inputs{{"q", doubles({1, 1, 1})},
                         {"k", doubles({0, three, 1e9})},
                         {"v", doubles({4, 8, 1})},
                         {"sinks", doubles({std::log(12)})},
                         {"key_range", doubles({-5, 2, 1, 1, 2, 99})}};
  const double capped = std::exp(2);
  EXPECT_THAT(output(problem, inputs, "o"), near({28.0 / 16, 0, capped / (12 + capped)}));
  EXPECT_THAT(output(problem, inputs, "lse"),
              near({std::log(16), std::log(12), std::log(12 + capped)}));
}

TEST(Rope, TurnsEachPairByItsOwnPositionAndLeavesTheRest) {
  const double quarter = std::numbers::pi / 2;
  TensorMap inputs{{"x", doubles({1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 1, 2, 3, 4, 5})},
                   {"inv_freq", doubles({quarter, 2 * quarter})}};
  const auto y = [&](const std::string& options) {
    return output(make_problem("rope h=1 d=5 r=4 " + options, {2, 1}), inputs, "y");
  };
  EXPECT_THAT(y(""), near({1, 2, 3, 4, 5, -3, -2, 1, -4, 5, 1, 2, 3, 4, 5}));
  EXPECT_THAT(y("pairs=adjacent channels=last factor=2"),
              near({1, 4, 6, 8, 10, 1, -6, 4, -8, -10, 1, 4, 6, 8, 10}));
  inputs["positions"] = doubles({0, 1, 1, 0, 0, 0});
  inputs["axis"] = doubles({1, 0});
  EXPECT_THAT(y("axes=2 +positions +axis"), near({-3, 2, 1, 4, 5, 1, -2, 3, -4, 5, 1, 2, 3, 4, 5}));
}

TEST(Loss, WeighsTokensByItsReductionAndIsZeroWhenNothingCounts) {
  const TensorMap inputs{{"x", doubles({1, 2, 3, 10, 50, 60})},
                         {"mask", doubles({1, 0.5, 1, 0, 0, 1})},
                         {"dloss", doubles({2})}};
  const auto result = [&](const std::string& options, const char* name) {
    return output(make_problem("loss +mask +gradients " + options, {3, 1, 0, 2}), inputs, name);
  };
  EXPECT_THAT(result("", "count"), ElementsAre(4));
  EXPECT_THAT(result("", "loss"), near({66.0 / 4}));
  EXPECT_THAT(result("reduction=sum", "loss"), near({66}));
  EXPECT_THAT(result("reduction=sequence_sum", "loss"), near({33}));
  EXPECT_THAT(result("reduction=sequence_mean", "loss"), near({31}));
  EXPECT_THAT(result("reduction=sum shift=-1", "dx"), ElementsAre(2, 2, 0, 0, 2, 0));
  EXPECT_THAT(result("shift=3 reduction=sequence_mean", "loss"), ElementsAre(0));
  EXPECT_THAT(result("shift=3", "dx"), testing::Each(0));
}

TEST(Attention, AlignsMasksAndLeavesBlindRowsEmpty) {
  Problem problem = make_problem("attention hq=1 d=1 causal=1 +gradients", {3, 1});
  problem.key_layout = Layout{Format::thd, {2, 0}, {2, 0}};
  const TensorMap inputs{{"q", doubles({0, 0, 0, 0})},
                         {"k", doubles({1, 1})},
                         {"v", doubles({2, 6})},
                         {"do", doubles({1, 1, 1, 1})}};
  EXPECT_THAT(output(problem, inputs, "o"), near({0, 2, 4, 0}));
  EXPECT_THAT(output(problem, inputs, "lse"), ElementsAre(-kInfinity, 0, std::log(2), -kInfinity));
  EXPECT_THAT(output(problem, inputs, "dv"), near({1.5, 0.5}));
  problem.set("align", "top_left");
  EXPECT_THAT(output(problem, inputs, "o"), near({2, 4, 4, 0}));
  problem.set("window_left", "0");
  EXPECT_THAT(output(problem, inputs, "o"), near({2, 6, 0, 0}));
}

TEST(Attention, GivesNeighbouringQueryHeadsOneKeyHead) {
  const Problem problem = make_problem("attention hq=4 hkv=2 d=1", {1});
  const TensorMap inputs{
      {"q", doubles({1, 2, 3, 4})}, {"k", doubles({1, 1})}, {"v", doubles({5, 7})}};
  EXPECT_THAT(output(problem, inputs, "o"), near({5, 5, 7, 7}));
}

TEST(QsaCompress, AveragesNormsAndRotatesOnEachSequencesOwnGrid) {
  const Problem problem = make_problem("qsa_compress di=2 rope_dim=2 block_size=2 eps=0", {1, 5});
  const TensorMap inputs{{"k", doubles({9, 9, 1, 4, 5, 2, 2, 0, 4, 0, 9, 9})},
                         {"weight", doubles({1, 0})}};
  const double length = 2 * std::numbers::sqrt2;
  EXPECT_THAT(output(problem, inputs, "k_blocks"),
              near({2, 1, length * std::cos(2), length * std::sin(2)}));
}

class QsaSelect : public testing::Test {
 protected:
  // The blocks score 1, 3, 0, 0 and 2 at every position.
  const Problem problem = make_problem("qsa_select hi=2 di=1 block_size=1 topk=3", {5});
  const Expected blocks = evaluate(problem, {{"q", doubles({1, 0, 1, 0, 1, 0, 1, 0, 1, 0})},
                                             {"k_blocks", doubles({1, 3, -5, -2, 2})}})
                              .at("blocks");

  SelectionVerdict judge(int64_t row, const std::vector<int32_t>& ids) const {
    return blocks.judge_selection(row, ids);
  }
};

TEST_F(QsaSelect, KeepsTheBestAndPrefersLowerIds) {
  EXPECT_THAT(blocks.value.values(), ElementsAre(0, -1, -1, 0, 1, -1, 0, 1, 2, 0, 1, 2, 0, 1, 4));
}

TEST_F(QsaSelect, AcceptsAnyOrderAndEitherSideOfATie) {
  EXPECT_EQ(judge(1, {1, -1, 0}).ratio, 0);
  EXPECT_EQ(judge(3, {3, 1, 0}).ratio, 0);
}

TEST_F(QsaSelect, NamesWhatIsWrong) {
  EXPECT_GT(judge(4, {0, 1, 2}).ratio, 1);
  EXPECT_THAT(judge(4, {0, 1, 2}).reason, HasSubstr("drops block 4"));
  EXPECT_THAT(judge(1, {0, 2, -1}).reason, HasSubstr("has 2 complete blocks"));
  EXPECT_THAT(judge(3, {0, 1, 1}).reason, HasSubstr("twice"));
  EXPECT_THAT(judge(3, {0, 1, -1}).reason, HasSubstr("keeps 2 blocks, not 3"));
  EXPECT_EQ(judge(3, {0, 1, -7}).ratio, kInfinity);
}

TEST(QsaSelectTies, EqualKeysTieExactlyWhereverTheyStand) {
  const Problem problem = make_problem("qsa_select hi=3 di=37 block_size=1 topk=2", {61});
  TensorMap inputs = random_inputs(problem);
  Tensor& keys = inputs.at("k_blocks");
  for (int64_t i = 37; i < keys.size(); ++i) keys.set(i, keys.get(i % 37));
  const Tensor blocks = evaluate(problem, inputs).at("blocks").value;
  for (int64_t row = 1; row < 61; ++row) {
    EXPECT_THAT(slice(blocks, row, row + 1).values(), ElementsAre(0, 1)) << row;
  }
}

TEST(QsaAttention, SeesItsBlocksAndItsTailOnly) {
  const Problem problem = make_problem("qsa_attention hq=1 d=1 block_size=2 topk=1", {6});
  const Tensor zeros(DType::fp64, {6});
  const TensorMap inputs{{"q", zeros},
                         {"k", zeros},
                         {"v", doubles({1, 3, 5, 7, 12, 20})},
                         {"blocks", doubles({-1, 0, 0, 0, 1, -1})}};
  EXPECT_THAT(output(problem, inputs, "o"), near({1, 2, 3, 2, 8, 0}));
}

TEST(Qsa, AttendsOnTheGivenSelectionWithoutItsBadIds) {
  const std::string sizes = " hq=1 d=2 block_size=2 topk=3";
  const Problem problem = make_problem("qsa di=2 rope_dim=2" + sizes, {4});
  TensorMap inputs = random_inputs(problem);
  inputs["blocks"] = doubles({0, 1e9, -7, 0, 0, 0, 5, -1, 1, 1, 2, 1});
  const std::vector<double> got = output(problem, inputs, "o");
  inputs["blocks"] = doubles({-1, -1, -1, 0, -1, -1, -1, -1, -1, 1, -1, -1});
  EXPECT_EQ(got, output(make_problem("qsa_attention" + sizes, {4}), inputs, "o"));
}

TEST(Gdn, FollowsTheRecurrenceAndKeepsAnEmptySequencesState) {
  const Problem problem = make_problem("gdn hv=1 k=1 scale=2 +h0", {2, 0});
  const TensorMap inputs{{"q", doubles({1, 3})},      {"k", doubles({1, 2})},
                         {"v", doubles({6, 10})},     {"g", doubles({-std::log(2), 0})},
                         {"beta", doubles({0.5, 1})}, {"h0", doubles({4, 7})}};
  // S = 2 + 0.5 (6 - 2) = 4, and then 4 + 2 (10 - 8) = 8.
  EXPECT_THAT(output(problem, inputs, "o"), near({8, 48}));
  EXPECT_THAT(output(problem, inputs, "ht"), near({8, 7}));
}

TEST(Conv1d, StartsEachSequenceFromZeros) {
  Problem problem = make_problem("conv1d c=1 w=2 +bias", {2, 1});
  const TensorMap inputs{
      {"x", doubles({1, 2, -1})}, {"weight", doubles({10, 1})}, {"bias", doubles({1})}};
  EXPECT_THAT(output(problem, inputs, "y"), near({2, 13, 0}));
  problem.set("activation", "silu");
  EXPECT_THAT(output(problem, inputs, "y"),
              near({2 / (1 + std::exp(-2)), 13 / (1 + std::exp(-13)), 0}));
}

TEST(Evaluate, ServesEveryOpEvenWithoutTokens) {
  for (const Signature& signature : signatures()) {
    Problem problem = make_problem(signature.name, {0, 0});
    problem.gradients = signature.has_gradients();
    EXPECT_EQ(evaluate(problem, random_inputs(problem)).size(), problem.outputs().size());
  }
}

TEST(Evaluate, RefusesMisshapenInputsAndSamples) {
  const Problem problem = make_problem("conv1d", {3});
  TensorMap inputs = random_inputs(problem);
  EXPECT_THROW(evaluate(problem, inputs, Sample{{3}}), InvalidInput);
  EXPECT_THROW(evaluate(problem, inputs, Sample{{1, 1}}), InvalidInput);
  inputs["x"] = doubles({1});
  EXPECT_THROW(evaluate(problem, inputs), InvalidInput);
  inputs.erase("x");
  EXPECT_THROW(evaluate(problem, inputs), InvalidInput);
}

}  // namespace
}  // namespace seamcheck::reference
