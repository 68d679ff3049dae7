#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "core/error.hpp"
#include "harness/transport/device.hpp"
#include "optimized/api/passes.hpp"
#include "reference/placement.hpp"
#include "tests/parallel/world.hpp"

namespace seamcheck::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

struct Cut {
  Layout layout;
  Sharding sharding;
};

// Empty sequences, pieces shorter than a halo, ranks with no real token, and tail rows.
std::vector<Cut> awkward_cuts() {
  std::vector<Cut> cuts;
  for (const Partition partition : {Partition::zigzag, Partition::contiguous, Partition::striped}) {
    for (const auto& [cp, sp] : {std::pair{2, 1}, {3, 2}, {1, 3}}) {
      const Sharding sharding{cp, sp, partition};
      for (const Format format : {Format::thd, Format::bshd, Format::sbhd}) {
        Layout layout = padded_layout(format, {7, 0, 23, 1, 14}, sharding);
        if (format == Format::thd) layout.tail = 2 * sharding.ranks();
        cuts.push_back({layout, sharding});
      }
      cuts.push_back({padded_layout(Format::thd, {2}, sharding), sharding});
      cuts.push_back({padded_layout(Format::thd, {0, 0}, sharding), sharding});
    }
  }
  return cuts;
}

void expect_close(const Tensor& got, const Tensor& expected, double tolerance) {
  ASSERT_EQ(got.shape(), expected.shape());
  for (int64_t i = 0; i < got.size(); ++i) {
    if (got.get(i) == expected.get(i)) continue;
    ASSERT_NEAR(got.get(i), expected.get(i), tolerance * (1 + std::abs(expected.get(i)))) << i;
  }
}

using OpAndSettings = std::pair<const char*, const char*>;
class Sharded : public testing::TestWithParam<OpAndSettings> {};

TEST_P(Sharded, EqualsUnshardedPaddingIncluded) {
  const auto [op, settings] = GetParam();
  for (const auto& [layout, sharding] : awkward_cuts()) {
    const Problem whole = problem_of(op, settings, layout);
    const TensorMap inputs = random_inputs(whole);
    const Results expected = run_world(whole, inputs);
    const Results got = run_world(problem_of(op, settings, layout, sharding), inputs);
    for (const auto& [name, copies] : got.outputs) {
      SCOPED_TRACE(fmt::format("{} of {} tokens in {}, {} cp={} sp={}", name, layout.tokens(),
                               to_string(layout.format), to_string(sharding.partition), sharding.cp,
                               sharding.sp));
      for (const Tensor& copy : copies) {
        ASSERT_NO_FATAL_FAILURE(expect_close(copy, expected.outputs.at(name)[0],
                                             whole.signature().moves_rows ? 0 : 2e-5));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Ops, Sharded,
                         testing::ValuesIn(std::vector<OpAndSettings>{
                             {"partition", "c=3"},
                             {"roll", "c=2 fill=9"},
                             {"roll", "shift=5 padding=shift"},
                             {"roll", "shift=-9223372036854775807"},
                             {"conv1d", "c=3 w=6 activation=silu bias"},
                             {"conv1d", "c=3 w=1"},
                             {"attention", "d=8 causal=1"},
                             {"attention", "d=8 dv=16 window_left=3 window_right=2 scheme=ring"},
                             {"attention", "d=8 causal=1 window_left=4 scheme=all_gather"},
                             {"attention", "hq=6 hkv=6 d=8 scheme=all_to_all"},
                             {"qsa_compress", "di=8 rope_dim=4"},
                             {"qsa_select", "di=8 topk=2"},
                             {"qsa", "d=8 di=8 rope_dim=4 topk=2"},
                             {"gdn", "hk=6 hv=6 k=8 h0 dht scheme=all_to_all"},
                             {"gdn", "k=8 v=16 l2norm=1 h0 dht scheme=state_passing"},
                             {"gdn", "k=8"},
                             {"gdn", "k=5 v=11 g_per=channel h0 dht scheme=state_passing"},
                             {"gdn", "hk=6 hv=6 k=8 g_per=channel scheme=all_to_all"},
                             {"conv1d", "c=3 w=6 activation=silu x0 xt dxt"},
                             {"conv1d", "c=3 w=2 xt dxt"},
                             {"attention", "d=8 softcap=0.5 sinks key_range scheme=ring"},
                             {"attention", "hq=6 hkv=6 d=8 sinks key_range scheme=all_to_all"},
                             {"qsa_select", "di=8 block_size=1 topk=2 weights"},
                             {"rope", "d=8 r=4 channels=last factor=1.5"},
                             {"loss", "mask shift=-2"},
                             {"loss", "shift=1 reduction=sequence_mean"}}));

TEST(Roll, GivesTheWorkedExample) {
  const Layout layout{.lengths = {7, 11}, .padded = {8, 12}};
  const Tensor x(DType::fp32, {20, 1},
                 {1, 2, 3, 4, 5, 6, 7, -1, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, -2});
  Problem problem = problem_of("roll", "sum", layout, {.cp = 2});
  problem.gradients = false;
  const Results results = run_world(problem, {{"x", x}});
  EXPECT_THAT(results.outputs.at("y")[0].values(),
              ElementsAre(2, 3, 4, 5, 6, 7, 0, 0, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 0, 0));
  EXPECT_EQ(results.outputs.at("sum")[0].get(0), 2 + 3 + 9 + 10 + 11 + 18);
}

TEST(IndexMap, AgreesWithThePlacementOfRows) {
  for (const auto& [layout, sharding] : awkward_cuts()) {
    if (layout.format == Format::sbhd) continue;
    const reference::Placement placement(layout, sharding);
    for (int rank = 0; rank < sharding.ranks(); ++rank) {
      std::vector<int64_t> first_batch_row = placement.shard_rows(rank);
      first_batch_row.resize(layout.axis_length() / sharding.ranks());
      EXPECT_EQ(optimized::partition_index_map(layout, sharding, rank), first_batch_row);
    }
  }
}

Problem one_sequence(const std::string& op, const std::string& settings, int64_t length, int cp) {
  return problem_of(op, settings, padded_layout(Format::thd, {length}, {.cp = cp}), {.cp = cp});
}

Traffic traffic_of_rank_1(const Problem& problem) {
  return run_world(problem, random_inputs(problem)).traffic[1];
}

TEST(Traffic, TheRingHoldsTwoForeignShards) {
  constexpr int64_t kShardTokens = 16;
  constexpr std::size_t kShardBytes = kShardTokens * 2 * 8 * sizeof(float);
  Problem problem = one_sequence("attention", "d=8", 8 * kShardTokens, 8);
  const auto workspace = [](int cp, optimized::Pass pass) {
    const optimized::Shard shard{padded_layout(Format::thd, {cp * kShardTokens}, {.cp = cp}),
                                 {.cp = cp}};
    const optimized::AttentionOp op{.dtype = DType::fp32, .hq = 2, .hkv = 1, .d = 8};
    return optimized::Plan(optimized::cpu_kernels(), op, shard).workspace_bytes(pass);
  };
  for (const auto pass : {optimized::Pass::forward, optimized::Pass::backward}) {
    EXPECT_EQ(workspace(64, pass), workspace(8, pass));
  }
  problem.gradients = false;
  const Traffic traffic = traffic_of_rank_1(problem);
  std::size_t held = 0;
  for (const auto& [address, bytes] : traffic.inboxes) held += bytes;
  EXPECT_EQ(held, 2 * kShardBytes);
  EXPECT_EQ(traffic.bytes_sent, 7 * kShardBytes);
}

TEST(Traffic, TheRollSendsOneRowForEachChunkAtAnyLength) {
  for (const int64_t length : {16, 4096}) {
    const Traffic traffic = traffic_of_rank_1(one_sequence("roll", "c=5", length, 4));
    EXPECT_EQ(traffic.bytes_sent, 2 * 2 * (5 * sizeof(float))) << "forward and adjoint";
  }
}

TEST(Traffic, OneExchangeCarriesTheHalosOfAWholePack) {
  const Sharding sharding{.cp = 4};
  const Layout layout = padded_layout(Format::thd, std::vector<int64_t>(50, 13), sharding);
  for (const char* op : {"roll", "conv1d"}) {
    Problem problem = problem_of(op, "", layout, sharding);
    problem.gradients = false;
    EXPECT_EQ(traffic_of_rank_1(problem).batches, 1) << op;
  }
}

TEST(Traffic, LongChunksOfAGatherArriveInPlace) {
  const Problem problem =
      one_sequence("partition", "c=1048576", 6, 3);  // A chunk is a row of 4 MB.
  EXPECT_EQ(cpu_backend().workspace_bytes(call_without_data(problem)) >> 20, 0);
  Tensor x(DType::fp32, {6, 1 << 20});
  std::iota(x.as<float>().begin(), x.as<float>().end(), 0.0F);
  const Results results = run_world(problem, {{"x", x}, {"dy", x}});
  ASSERT_EQ(results.outputs.at("dx").size(), 3);
  for (const Tensor& dx : results.outputs.at("dx")) {
    EXPECT_EQ(std::memcmp(dx.data(), x.data(), x.bytes()), 0);
  }
}

TEST(Support, AllToAllIsDeclinedAlikeOnAllRanks) {
  for (const auto& [op, heads] : {std::pair{"attention", "hq=4 hkv=2"}, {"gdn", "hk=2"}}) {
    const Problem problem = one_sequence(op, fmt::format("{} scheme=all_to_all", heads), 12, 3);
    EXPECT_THAT([&] { run_world(problem, random_inputs(problem)); },
                ThrowsMessage<Unsupported>(HasSubstr("2 key heads among 3 ranks")));
  }
}

TEST(Support, ALengthThatBreaksTheZigzagIsRefusedBeforeTheShards) {
  const Call call{.problem = problem_of("roll", "", {.lengths = {6}, .padded = {6}}, {.cp = 2})};
  EXPECT_THAT([&] { cpu_backend().check_support(call); },
              ThrowsMessage<InvalidInput>(HasSubstr("multiple")));
}

TEST(Support, MistakesInTensorsAreNamed) {
  const Call good = call_without_data(one_sequence("conv1d", "", 8, 1));
  const auto expect_refusal = [&](const auto& spoil, const std::string& cause) {
    Call call = good;
    spoil(call.tensors);
    EXPECT_THAT([&] { cpu_backend().run(call); }, ThrowsMessage<InvalidInput>(HasSubstr(cause)));
  };
  expect_refusal([](auto& tensors) { tensors.erase("dy"); }, "needs the tensor 'dy'");
  expect_refusal([](auto& tensors) { tensors["bias"] = {}; }, "does not ask for it");
  expect_refusal([](auto& tensors) { tensors["wieght"] = {}; }, "weight");
  expect_refusal([](auto& tensors) { tensors["x"].shape[0] = 7; }, "x has the shape");
  expect_refusal([](auto& tensors) { tensors["x"].dtype = DType::bf16; }, "must be fp32");
  expect_refusal([](auto& tensors) { tensors["y"].strides[0] = 0; }, "overlaps itself");
  expect_refusal([](auto& /*tensors*/) {}, "has no data");
}

TEST(Passes, BackwardRunsAloneAndOnWeightsWithGaps) {
  const Problem problem = one_sequence("conv1d", "c=2 w=2", 3, 1);
  std::vector<float> x{1, 2, 3, 4, 5, 6}, dy(6, 1), dx(6);
  std::vector<float> weight{1, 2, NAN, 3, 4}, dweight(5, -1);
  Call call{.problem = problem,
            .tensors = {{"x", {x.data(), DType::fp32, {3, 2}, {2, 1}}},
                        {"dy", {dy.data(), DType::fp32, {3, 2}, {2, 1}}},
                        {"dx", {dx.data(), DType::fp32, {3, 2}, {2, 1}}},
                        {"weight", {weight.data(), DType::fp32, {2, 2}, {3, 1}}},
                        {"dweight", {dweight.data(), DType::fp32, {2, 2}, {3, 1}}}}};
  const optimized::Kernels kernels = optimized::cpu_kernels();
  call.workspace_bytes = pass_workspace_bytes(kernels, call, optimized::Pass::backward);
  const transport::Handle workspace = transport::host_device().allocate(call.workspace_bytes);
  call.workspace = workspace.get();
  run_pass(kernels, call, optimized::Pass::backward);
  EXPECT_THAT(dx, ElementsAre(3, 7, 3, 7, 2, 4));
  EXPECT_THAT(dweight, ElementsAre(4, 9, -1, 6, 12));
}

}  // namespace
}  // namespace seamcheck::test
