// The convolution's cache, the weighted selection, and a gate for each channel.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/reference/problems.hpp"

namespace seamcheck::reference {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

TEST(ConvolutionCache, StandsBeforeEachSequenceAndKeepsItsLastRawInputs) {
  const Results results =
      evaluate(make_problem("conv1d c=1 w=3 +x0 +xt +dxt +gradients", {3, 1, 0}),
               {{"x", doubles({1, 2, 3, 4})},
                {"weight", doubles({100, 10, 1})},
                {"x0", doubles({5, 6, 7, 8, -1, -2})},
                {"dy", doubles({0, 0, 0, 1})},
                {"dxt", doubles({1, 2, 3, 4, 5, 6})}});
  EXPECT_THAT(results.at("y").value.values(), ElementsAre(561, 612, 123, 784));
  EXPECT_THAT(results.at("xt").value.values(), ElementsAre(2, 3, 8, 4, -1, -2));
  EXPECT_THAT(results.at("xt").limit.values(), testing::Each(0));
  EXPECT_THAT(results.at("dx").value.values(), ElementsAre(0, 1, 2, 5));
  EXPECT_THAT(results.at("dx0").value.values(), ElementsAre(0, 0, 100, 13, 5, 6));
}

TEST(ConvolutionCache, IsGivenWholeBesideASample) {
  const Problem problem = make_problem("conv1d c=2 +x0 +xt", {300, 2});
  const TensorMap inputs = random_inputs(problem);
  EXPECT_EQ(evaluate(problem, inputs, Sample{{0}}).at("xt").value.values(),
            evaluate(problem, inputs).at("xt").value.values());
}

TEST(WeightedSelection, MultipliesEachHeadAfterItsRelu) {
  // The heads give (0, 0), (3, 0) and (0, 1) for the three keys.
  const auto best = [](double first, double second) {
    return evaluate(make_problem("qsa_select hi=2 di=1 block_size=1 topk=1 +weights", {3}),
                    {{"q", doubles({0, 0, 0, 0, 1, -1})},
                     {"k_blocks", doubles({0, 3, -1})},
                     {"weights", doubles({1, 1, 1, 1, first, second})}})
        .at("blocks");
  };
  EXPECT_EQ(best(1, 2).value.get(2), 1);
  EXPECT_EQ(best(1, 4).value.get(2), 2);
  EXPECT_EQ(best(-1, -1).value.get(2), 0);
  EXPECT_THAT(
      best(2, -1).judge_selection(2, std::vector{2}).reason,
      testing::HasSubstr("block 1 (score 4.2426407) but keeps block 2 (score -0.70710678)"));
}

TEST(ChannelGates, DecayTheRowsOfTheState) {
  const Results results = evaluate(make_problem("gdn hv=1 k=2 scale=1 g_per=channel +h0", {1}),
                                   {{"q", doubles({1, 1})},
                                    {"k", doubles({1, 0})},
                                    {"v", doubles({3, 3})},
                                    {"g", doubles({std::log(0.5), std::log(0.25)})},
                                    {"beta", doubles({2})},
                                    {"h0", doubles({2, 4, 8, 16})}});
  // P is (1 2; 2 4), and r is (2 1).
  EXPECT_THAT(results.at("ht").value.values(), Pointwise(DoubleNear(1e-14), {5, 4, 2, 4}));
  EXPECT_THAT(results.at("o").value.values(), Pointwise(DoubleNear(1e-14), {7, 8}));
}

TEST(ChannelGates, ThatAreAllAlikeGiveAHeadsGateWithItsLimits) {
  const std::string words = "gdn k=4 l2norm=1 dtype=bf16 +h0 +dht +gradients";
  TensorMap inputs = random_inputs(make_problem(words, {70, 3}));
  const Results by_head = evaluate(make_problem(words, {70, 3}), inputs);
  Tensor g(DType::fp32, {73, 2, 4});
  for (int64_t i = 0; i < g.size(); ++i) g.set(i, inputs["g"].get(i / 4));
  inputs["g"] = g;
  const Results by_channel = evaluate(make_problem(words + " g_per=channel", {70, 3}), inputs);
  for (const auto& [name, expected] : by_head) {
    if (name == "dg") continue;
    EXPECT_EQ(by_channel.at(name).value.values(), expected.value.values()) << name;
    EXPECT_EQ(by_channel.at(name).limit.values(), expected.limit.values()) << name;
  }
}

TEST(ChannelGates, HaveAFastChannelsGradientJudgedBesideASlowOnes) {
  const Problem problem =
      make_problem("gdn hv=1 k=32 l2norm=1 g_per=channel dtype=bf16 +gradients", {200});
  TensorMap inputs = random_inputs(problem);
  for (int64_t i = 0; i < inputs["g"].size(); ++i) inputs["g"].set(i, i % 2 == 0 ? -0.001 : -6);
  const Expected dg = evaluate(problem, inputs).at("dg");
  std::array<int, 2> seen{};
  for (int64_t i = 0; i < dg.value.size(); ++i) {
    seen[i % 2] += dg.limit.get(i) < std::abs(dg.value.get(i)) ? 1 : 0;
  }
  // Zeros would fail in over a quarter of each kind.
  EXPECT_THAT(seen, testing::Each(testing::Gt(dg.value.size() / 8)));
}

}  // namespace
}  // namespace seamcheck::reference
