// Spoils a sound call in rows that a small sample would not pick.
#include <gmock/gmock.h>

#include <cmath>

#include "cases/fill.hpp"
#include "harness/judge/judge.hpp"
#include "reference/reference.hpp"

namespace seamcheck {
namespace {

using testing::HasSubstr;

// Of an unpadded pack, with the reference's results rounded to their types.
Observation answered(const Problem& problem, const TensorMap& inputs) {
  Observation call{.problem = problem, .inputs = inputs};
  for (const auto& [name, expected] : reference::evaluate(problem, inputs)) {
    const TensorSpec& spec = *problem.signature().output(name);
    call.outputs[name] = {expected.value.converted(problem.dtype_of(spec))};
  }
  return call;
}

Observation sound_call(const std::string& descriptor) {
  const Case c = parse_case(descriptor);
  return answered(c.problem, make_inputs(c));
}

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
       {"attention lens=300,0,9 hq=1 d=8 grad=1", "conv1d lens=300,0,9 c=3 grad=1",
        "gdn lens=300,0,9 hv=1 k=8 with=h0,dht grad=1", "qsa_compress lens=900,0,9"}) {
    const Observation call = sound_call(c);
    for (const auto& [name, copies] : call.outputs) {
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
