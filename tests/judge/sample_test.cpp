// Spoils a sound call in rows that a small sample would not pick.
#include <gmock/gmock.h>

#include <cmath>

#include "cases/fill.hpp"
#include "harness/judge/judge.hpp"
#include "tests/judge/answered.hpp"

namespace seamcheck {
namespace {

using testing::HasSubstr;

// Multiplies these rows of an output.
Observation spoiled(Observation call, const std::string& name, int64_t begin, int64_t end,
                    double factor) {
  Tensor& tensor = call.outputs.at(name)[0];
  tensor = tensor.clone();
  const int64_t width = tensor.size() / tensor.shape()[0];
  for (int64_t i = begin * width; i < end * width; ++i) tensor.set(i, factor * tensor.get(i));
  return call;
}

Verdict sampled(const Observation& call) { return check_observation(call, {.sample = 8}); }

TEST(Sample, JudgesTheGradientsOfKeysFromAllOverASequence) {
  for (const char* c : {"attention lens=700 hq=2 d=16 grad=1",
                        "attention lens=700 hq=2 d=16 grad=1 causal=1 dtype=fp32",
                        "qsa_attention lens=700 hq=2 d=16 grad=1 topk=32"}) {
    Observation call = sound_call(c);
    // With the call's own lse and o, with its o alone, and with neither.
    for (const char* dropped : {"", "lse", "o"}) {
      SCOPED_TRACE(std::string(c) + " without " + dropped);
      call.outputs.erase(dropped);
      EXPECT_LT(sampled(call).worst_ratio(), 0.3);
      for (const char* name : {"dk", "dv"}) {
        for (const int64_t begin : {1, 250, 500}) {
          const Verdict verdict = sampled(spoiled(call, name, begin, begin + 180, 1.25));
          EXPECT_THAT(verdict.reason, testing::StartsWith(name)) << begin;
        }
      }
    }
  }
}

TEST(Sample, JudgesTheGradientOfTheSinks) {
  Observation call =
      sound_call("attention lens=300,9 hq=8 d=16 causal=1 with=sinks softcap=5 grad=1");
  for (const char* dropped : {"", "lse", "o"}) {
    call.outputs.erase(dropped);
    EXPECT_LT(sampled(call).worst_ratio(), 0.3) << dropped;
    EXPECT_THAT(sampled(spoiled(call, "dsinks", 0, 8, 2)).reason, testing::StartsWith("dsinks"));
  }
}

TEST(Sample, PassesSoundGradientsOnEveryFill) {
  for (const std::string& data : fill_names("attention")) {
    for (const char* dtype : {"bf16", "fp16", "fp32"}) {
      const Verdict verdict = sampled(sound_call(
          "attention lens=150,9 hq=2 d=16 causal=1 grad=1 data=" + data + " dtype=" + dtype));
      EXPECT_LT(verdict.worst_ratio(), 0.5) << data << " " << dtype;
    }
  }
}

TEST(Sample, DoesNotBlameKeysForAWrongLse) {
  const Observation call = sound_call("attention lens=200 hq=1 d=16 grad=1");
  const Verdict verdict = sampled(spoiled(call, "lse", 0, 200, 1 / std::log(2)));
  EXPECT_EQ(verdict.findings.size(), 1);
  EXPECT_EQ(verdict.diagnosis.cause_id, "lse_base_two");
}

TEST(Sample, SeesNanAndInfinityInAnyRowOfAnyOutput) {
  for (const char* c :
       {"attention lens=300,0,9 hq=1 d=8 with=sinks grad=1", "rope lens=300,0,9 grad=1",
        "loss lens=300,0,9 grad=1", "conv1d lens=300,0,9 c=3 grad=1",
        "gdn lens=300,0,9 hv=1 k=8 with=h0,dht grad=1", "qsa_compress lens=900,0,9"}) {
    const Observation call = sound_call(c);
    for (const auto& [name, copies] : call.outputs) {
      if (!is_float(copies[0].dtype())) continue;
      const int64_t row = copies[0].shape()[0] / 3;
      for (const double factor : {std::nan(""), HUGE_VAL}) {
        EXPECT_THAT(sampled(spoiled(call, name, row, row + 1, factor)).reason,
                    testing::StartsWith(name + " at"))
            << c << " " << factor;
      }
    }
  }
}

TEST(Sample, JudgesEachOfManyInfinitiesOnItsMerits) {
  // The first 200 queries see no key.
  const Observation empty_rows = sound_call("attention lens=300 lens_k=100 hq=1 d=8 causal=1");
  EXPECT_EQ(sampled(empty_rows).status, Status::pass);
  EXPECT_THAT(sampled(spoiled(empty_rows, "lse", 257, 258, HUGE_VAL)).reason,
              HasSubstr("position 257"));

  const Case c = parse_case("conv1d lens=300 c=1 w=1 dtype=fp16");
  TensorMap inputs = make_inputs(c);
  inputs["weight"].fill(4);
  for (int64_t row = 0; row < 200; ++row) inputs["x"].set(row, 60000);
  const Observation overflowing = answered(c.problem, inputs);
  ASSERT_TRUE(std::isinf(overflowing.outputs.at("y")[0].get(0)));
  EXPECT_EQ(sampled(overflowing).status, Status::pass);
  EXPECT_THAT(sampled(spoiled(overflowing, "y", 257, 258, HUGE_VAL)).reason,
              HasSubstr("position 257"));
}

}  // namespace
}  // namespace seamcheck
