// Mistakes with sinks, rope and the loss, each made by answering another call than was asked.
#include <gmock/gmock.h>

#include <cmath>

#include "harness/judge/judge.hpp"
#include "tests/judge/answered.hpp"

namespace seamcheck {
namespace {

std::string cause_of(const Observation& call) {
  const Verdict verdict = check_observation(call);
  return verdict.failed() ? verdict.diagnosis.cause_id : "passed";
}

// The call `asked`, with the outputs that it has after `change`.
std::string cause_of(const std::string& asked,
                     const std::function<void(Problem&, TensorMap&)>& change) {
  Case c = parse_case(asked);
  TensorMap inputs = make_inputs(c);
  change(c.problem, inputs);
  Observation call = sound_call(asked);
  call.outputs = answered(c.problem, inputs).outputs;
  return cause_of(call);
}

auto turned_by(const std::vector<double>& positions) {
  return [=](Problem& problem, TensorMap& inputs) {
    problem.extras.insert("positions");
    inputs["positions"] = Tensor(DType::int32, {std::ssize(positions)}, positions);
  };
}

TEST(Causes, OfRope) {
  const std::string asked = "rope lens=4,4 cp=2 d=16 grad=1";
  EXPECT_EQ(cause_of(asked, turned_by({0, 1, 2, 3, 0, 1, 2, 3})), "passed");
  EXPECT_EQ(cause_of(asked, turned_by({0, 1, 2, 3, 4, 5, 6, 7})), "positions_run_on");
  EXPECT_EQ(cause_of(asked, turned_by({0, 0, 1, 1, 0, 0, 1, 1})), "positions_local");
  EXPECT_EQ(cause_of(asked, turned_by({0, 0, 1, 1, 2, 2, 3, 3})), "positions_local");
  EXPECT_EQ(cause_of(asked, turned_by({0, 1, 2, 1, 0, 1, 2, 1})), "other_positions");
  EXPECT_EQ(cause_of(asked, turned_by({0, -1, -2, -3, 0, -1, -2, -3})), "turned_back");
  EXPECT_EQ(cause_of(asked, [](Problem& p, TensorMap& /*inputs*/) { p.set("pairs", "adjacent"); }),
            "other_option");
  EXPECT_EQ(cause_of(asked + " with=positions", turned_by({0, 1, 2, 3, 0, 1, 2, 3})),
            "input_ignored");
  EXPECT_EQ(cause_of(asked + " with=positions,axis data=far",
                     [](Problem& /*problem*/, TensorMap& inputs) {
                       inputs["inv_freq"] = inputs["inv_freq"].converted(DType::bf16);
                     }),
            "precision");
}

TEST(Causes, OfSinksAndRanges) {
  const std::string asked = "attention lens=138,72 cp=3 d=8 with=key_range,sinks grad=1";
  EXPECT_EQ(cause_of(asked,
                     [](Problem& /*problem*/, TensorMap& inputs) {
                       Tensor& sinks = inputs["sinks"];
                       for (const int64_t h : {0, 1}) sinks.set(h, sinks.get(h) + std::log(3));
                     }),
            "sink_repeated");
  EXPECT_EQ(cause_of(asked, [](Problem& p, TensorMap& /*inputs*/) { p.extras.erase("sinks"); }),
            "input_ignored");
  EXPECT_EQ(cause_of(asked, [](Problem& p, TensorMap& /*inputs*/) { p.extras.erase("key_range"); }),
            "input_ignored");
  EXPECT_EQ(cause_of(asked + " softcap=2",
                     [](Problem& p, TensorMap& /*inputs*/) {
                       p.parameters["softcap"] = 2 * p.real("scale");
                     }),
            "cap_before_scale");
  Observation call = sound_call("attention lens=12 d=8 with=sinks");
  call.outputs["lse"] = sound_call("attention lens=12 d=8").outputs["lse"];
  EXPECT_EQ(cause_of(call), "lse_without_sinks");
}

TEST(Causes, OfTheLoss) {
  // One rank holds four tokens, and the other one.
  Observation call = sound_call("loss lens=5 padded=8 cp=2 partition=contiguous dtype=fp32");
  const std::vector<double> x = call.inputs["x"].values();
  call.outputs["loss"][0].set(0, ((x[0] + x[1] + x[2] + x[3]) / 4 + x[4]) / 2);
  EXPECT_EQ(cause_of(call), "mean_of_means");

  call.outputs["loss"] = {Tensor(DType::fp32, {1}, {(x[0] + x[1] + x[2] + x[3]) / 5}),
                          Tensor(DType::fp32, {1}, {x[4] / 5})};
  EXPECT_EQ(cause_of(call), "not_reduced");

  call = sound_call("loss lens=3 padded=8 cp=2 partition=contiguous");
  call.outputs["loss"][0].set(0, std::nan(""));
  EXPECT_EQ(cause_of(call), "nothing_counted");

  EXPECT_EQ(cause_of("loss lens=9,7 shift=-1 with=mask grad=1",
                     [](Problem& p, TensorMap& /*inputs*/) { p.set("shift", "0"); }),
            "other_option");
  call = sound_call("loss lens=90,7");
  call.outputs["loss"][0] = call.outputs["loss"][0].converted(DType::bf16);
  EXPECT_EQ(cause_of(call), "precision");
}

TEST(Evidence, GivenPositionsNeedNoBoundaries) {
  EXPECT_EQ(cause_of(sound_call("rope lens=9,7 with=positions")), "passed");
}

}  // namespace
}  // namespace seamcheck
