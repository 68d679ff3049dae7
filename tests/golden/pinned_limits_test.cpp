// The limits of release 0.1.0. `golden regen` cannot touch these, so a limit moves only by an edit
// here. A wider one lets wrong kernels pass, and a narrower one changes verdicts on users' files.
#include <gtest/gtest.h>

#include <cmath>

#include "cases/fill.hpp"
#include "golden/goldens.hpp"

namespace seamcheck::golden {
namespace {

constexpr double kTolerance = 1e-6;  // Relative.

TEST(PinnedLimits, AreThoseOfTheFrozenFilesInEveryElement) {
  int64_t compared = 0;
  for (const Golden& golden : load_goldens(TEST_FOLDER "/release-0.1.0")) {
    const reference::Results today = reference::evaluate(golden.c.problem, golden.inputs);
    for (const auto& [name, stored] : golden.results) {
      SCOPED_TRACE(describe(golden.c) + ": " + name);
      const Tensor& limit = today.at(name).limit;
      ASSERT_EQ(limit.shape(), stored.limit.shape());
      for (int64_t i = 0; i < limit.size(); ++i, ++compared) {
        ASSERT_NEAR(limit.get(i), stored.limit.get(i), kTolerance * stored.limit.get(i)) << i;
      }
    }
  }
  EXPECT_GT(compared, 500);
}

// Of the limits that are not 0.
double geometric_mean(const Tensor& limits) {
  double logs = 0;
  double count = 0;
  for (const double limit : limits.values()) {
    if (limit == 0) continue;
    logs += std::log(limit);
    ++count;
  }
  return std::exp(logs / count);
}

// The frozen files have no gradients, and no sequence as long as a chunk. These cases do. The
// figures are each output's geometric_mean() as the release computed it, except that three of dg
// are narrower: the release had 1.60, 23.6 and 2.76e-5.
const std::map<std::string, std::map<std::string, double>> kReleasedMeans = {
    {"attention dtype=bf16 lens=70,9 hq=2 hkv=1 d=16 causal=1 grad=1",
     {{"dk", 1.341402e-02},
      {"dq", 1.909560e-02},
      {"dv", 1.195103e-02},
      {"lse", 1.212461e-04},
      {"o", 9.732071e-03}}},
    {"attention dtype=fp16 lens=70,9 hq=2 hkv=1 d=16 grad=1 data=tiny",
     {{"dk", 9.199007e-06},
      {"dq", 7.762728e-06},
      {"dv", 6.503876e-06},
      {"lse", 1.252034e-04},
      {"o", 8.176025e-04}}},
    {"attention dtype=fp32 lens=70,9 hq=1 hkv=1 d=16 grad=1 data=sharp",
     {{"dk", 5.471796e-05},
      {"dq", 1.751253e-03},
      {"dv", 7.541692e-06},
      {"lse", 2.299149e-04},
      {"o", 1.473287e-04}}},
    {"attention dtype=fp64 lens=70,9 hq=1 hkv=1 d=16 grad=1",
     {{"dk", 8.841076e-12},
      {"dq", 1.207653e-11},
      {"dv", 8.679366e-12},
      {"lse", 1.473084e-12},
      {"o", 6.322249e-12}}},
    {"qsa dtype=bf16 lens=70 hq=1 hkv=1 d=8 hi=2 di=16 topk=2 rope_dim=8 grad=1",
     {{"blocks", 8.311408e-02},
      {"dk", 4.484249e-03},
      {"dq", 3.083951e-02},
      {"dv", 4.133041e-03},
      {"lse", 1.156975e-04},
      {"o", 1.312046e-02}}},
    {"qsa_compress dtype=fp32 lens=4000 di=8 rope_dim=4", {{"k_blocks", 4.486298e-05}}},
    {"gdn dtype=bf16 lens=150,9 hk=1 hv=2 k=8 v=8 l2norm=1 with=h0,dht grad=1",
     {{"dbeta", 2.404590e-01},
      {"dg", 1.295248e+00},
      {"dh0", 3.638962e-02},
      {"dk", 6.563428e-02},
      {"dq", 2.045609e-02},
      {"dv", 1.505640e-02},
      {"ht", 4.384064e-02},
      {"o", 1.496246e-02}}},
    {"gdn dtype=fp16 lens=150 hk=1 hv=1 k=8 v=8 l2norm=1 grad=1 data=aligned",
     {{"dbeta", 2.279291e+00},
      {"dg", 1.993835e+01},
      {"dk", 2.390998e-01},
      {"dq", 5.523129e-03},
      {"dv", 5.256031e-02},
      {"ht", 6.335809e-02},
      {"o", 2.109427e-02}}},
    {"gdn dtype=bf16 lens=150 hk=1 hv=1 k=8 v=8 l2norm=1 grad=1 data=repeated",
     {{"dbeta", 8.836975e-01},
      {"dg", 5.539864e+00},
      {"dk", 9.796537e-02},
      {"dq", 2.501729e-02},
      {"dv", 3.308515e-02},
      {"ht", 1.119735e-01},
      {"o", 4.026295e-02}}},
    {"gdn dtype=fp32 lens=150 hk=1 hv=1 k=8 v=8 grad=1 data=fast",
     {{"dbeta", 5.295258e-04},
      {"dg", 3.604496e-06},
      {"dk", 1.751456e-04},
      {"dq", 1.395377e-04},
      {"dv", 5.333618e-05},
      {"ht", 1.279593e-04},
      {"o", 5.232244e-05}}},
    {"conv1d dtype=bf16 lens=150,9 c=3 w=4 activation=silu with=bias grad=1",
     {{"dbias", 6.450271e-01},
      {"dweight", 7.262979e-01},
      {"dx", 4.448923e-02},
      {"y", 2.391563e-02}}},
    {"conv1d dtype=fp16 lens=150,9 c=3 w=4 grad=1 data=tiny",
     {{"dweight", 2.115256e-04}, {"dx", 1.144355e-05}, {"y", 2.773725e-03}}},
};

TEST(PinnedLimits, AreTheReleasedOnesForGradientsAndHardInputs) {
  for (const auto& [descriptor, means] : kReleasedMeans) {
    const Case c = parse_case(descriptor);
    const reference::Results today = reference::evaluate(c.problem, make_inputs(c));
    for (const auto& [name, released] : means) {
      EXPECT_NEAR(geometric_mean(today.at(name).limit) / released, 1, kTolerance)
          << descriptor << ": " << name;
    }
  }
}

// flash-linear-attention 0.6.2 gave these on an H200, at gates that reset the state.
TEST(PinnedLimits, AllowForKeysThatAreRoundedOnOneSideOfTheGateGradient) {
  const std::string common = "gdn hk=1 hv=2 k=128 with=dht,h0 grad=1 data=reset ";
  for (const auto& [rest, index, error] : {std::tuple{"lens=1,65,700,130", 774 * 2 + 1, 0.00142},
                                           {"lens=197,37 l2norm=1", 216 * 2, 0.0131}}) {
    const Case c = parse_case(common + rest);
    const double limit = reference::evaluate(c.problem, make_inputs(c)).at("dg").limit.get(index);
    EXPECT_GT(limit, 3 * error) << rest;
    EXPECT_LT(limit, 6 * error) << rest;
  }
}

}  // namespace
}  // namespace seamcheck::golden
