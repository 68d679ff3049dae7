#include <gmock/gmock.h>

#include "core/error.hpp"
#include "optimized/api/backend.hpp"
#include "tests/parallel/packs.hpp"

namespace seamcheck::test {
namespace {

using namespace optimized;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class OnePlan : public testing::TestWithParam<TypedOp> {};

TEST_P(OnePlan, ServesEveryPackOfItsCapacity) {
  for (const std::vector<Layout>& packs : packs_of(160)) {
    expect_plan_serves(GetParam(), packs, cpu_kernels(), transport::host_device(), nullptr,
                       [](const std::function<void()>& passes) { return passes; });
  }
}

INSTANTIATE_TEST_SUITE_P(Ops, OnePlan, testing::ValuesIn(typed_ops(16)));
INSTANTIATE_TEST_SUITE_P(Features, OnePlan, testing::ValuesIn(typed_ops_with_features(16)));

class TypedRoll : public testing::Test {
 protected:
  TypedRoll() {
    tensors.x.data = x.data();
    tensors.y.data = y.data();
  }

  void forward(const std::vector<int32_t>& cu_seqlens) const {
    optimized::Run own = run;
    own.offsets.cu_seqlens = cu_seqlens.data();
    plan.forward(tensors, own);
  }

  void expect_refusal(const std::vector<int32_t>& cu_seqlens, const std::string& cause) const {
    EXPECT_THAT([&] { forward(cu_seqlens); }, ThrowsMessage<InvalidInput>(HasSubstr(cause)));
  }

  Plan<RollOp> plan{cpu_kernels(),
                    {.dtype = DType::int32, .fill = -100},
                    Capacity{.tokens = 6, .sequences = 2, .longest = 4}};
  std::vector<int32_t> x{1, 2, 3, 4, 5, 6};
  std::vector<int32_t> y = std::vector<int32_t>(6);
  RollOp::Tensors tensors = plan.tensors();
  transport::Handle workspace =
      transport::host_device().allocate(plan.workspace_bytes(Pass::forward));
  optimized::Run run{.workspace = workspace.get(),
                     .workspace_bytes = plan.workspace_bytes(Pass::forward)};
};

TEST_F(TypedRoll, FollowsTheOffsetsOfEachRun) {
  forward({0, 2, 6});
  EXPECT_THAT(y, ElementsAre(2, -100, 4, 5, 6, -100));
  forward({0, 4, 4});
  EXPECT_THAT(y, ElementsAre(2, 3, 4, -100, -100, -100));
}

TEST_F(TypedRoll, RefusesBadOffsetsBeforeItWrites) {
  expect_refusal({}, "needs offsets.cu_seqlens");
  expect_refusal({1, 2, 6}, "must start at 0");
  expect_refusal({0, 3, 2}, "sequence 1 a length of -1");
  expect_refusal({0, 4, 7}, "end at 7, but the tensors have 6 rows");
  expect_refusal({0, 5, 6}, "allows 0 to 4");
  run.offsets.seqlens = x.data();
  expect_refusal({0, 2, 6}, "seqlens are read only");
  EXPECT_THAT(y, testing::Each(0));
}

TEST_F(TypedRoll, NamesMistakesInTensors) {
  const auto expect_named = [&](const auto& spoil, const std::string& cause) {
    const RollOp::Tensors good = tensors;
    spoil(tensors);
    expect_refusal({0, 2, 6}, cause);
    tensors = good;
  };
  expect_named([](auto& t) { t.x.tokens = 5; }, "x has the shape");
  expect_named([](auto& t) { t.x.dtype = DType::fp32; }, "must be int32");
  expect_named([](auto& t) { t.x.data = nullptr; }, "x has no data");
  expect_named([](auto& t) { t.x = {}; }, "needs the tensor 'x'");
  expect_named([](auto& t) { t.y.token_stride = 0; }, "overlaps itself");
  expect_named([](auto& t) { t.y.data = t.x.data; }, "the output y shares memory with the input x");
  expect_named([](auto& t) { t.sum.data = t.y.data; }, "'sum' was given");
}

TEST(Plan, GivesTheReasonForNo) {
  const Capacity capacity{.tokens = 8};
  EXPECT_THAT([&] { Plan(cpu_kernels(), AttentionOp{.hq = 3, .hkv = 2, .d = 8}, capacity); },
              ThrowsMessage<InvalidInput>(HasSubstr("hkv")));
  EXPECT_THAT([&] { Plan(cpu_kernels(), Conv1dOp{.dtype = DType::fp64, .c = 1}, capacity); },
              ThrowsMessage<Unsupported>(HasSubstr("fp64")));
  EXPECT_THAT([&] { Plan(cpu_kernels(), RollOp{}, Capacity{.sequences = 0}); },
              ThrowsMessage<InvalidInput>(HasSubstr("sequences, not 0")));
}

TEST(Plan, NeverGivesKernelsAnOptionThatTheyDoNotList) {
  Kernels kernels = cpu_kernels();
  kernels.features = {"attention.sinks"};
  const Capacity capacity{.tokens = 8};
  AttentionOp op{.hq = 1, .hkv = 1, .d = 8, .sinks = true};
  EXPECT_TRUE(Plan(kernels, op, capacity).tensors().dsinks.present());
  op.softcap = 30;
  EXPECT_THAT([&] { Plan(kernels, op, capacity); },
              ThrowsMessage<Unsupported>(HasSubstr("attention.softcap")));
  EXPECT_THAT([&] { Plan(kernels, RopeOp{.h = 1, .d = 8}, capacity); },
              ThrowsMessage<Unsupported>(HasSubstr("'rope'")));
  EXPECT_EQ(make_backend("old", Kernels{})->features(), first_features());
}

TEST(Plan, ChecksTheAlignmentThatTheKernelsNeed) {
  Kernels kernels = cpu_kernels();
  kernels.row_alignment = 16;
  const Plan plan(kernels, AttentionOp{.hq = 1, .hkv = 1, .d = 8}, Capacity{.tokens = 8});
  AttentionOp::Tensors tensors = plan.tensors();
  tensors.k.head_stride = 3;  // Of one head, so never used.
  EXPECT_EQ(plan.workspace_bytes(Pass::forward, tensors), plan.workspace_bytes(Pass::forward));
  tensors.k.token_stride = 12;
  EXPECT_THAT([&] { plan.workspace_bytes(Pass::forward, tensors); },
              ThrowsMessage<Unsupported>(HasSubstr("rows of k")));
}

TEST(Plan, ForAShardUploadsNothingWhenItRuns) {
  Kernels kernels = cpu_kernels();
  kernels.upload = nullptr;
  kernels.read_offsets = nullptr;
  const Plan plan(kernels, RollOp{.dtype = DType::int32},
                  Shard{{.lengths = {2, 1}, .padded = {2, 2}}});
  const transport::Handle tables = transport::host_device().allocate(plan.tables().size());
  std::ranges::copy(plan.tables(), static_cast<std::byte*>(tables.get()));
  std::vector<int32_t> x{1, 2, 3, 4}, y(4, 9);
  RollOp::Tensors tensors = plan.tensors();
  tensors.x.data = x.data();
  tensors.y.data = y.data();
  EXPECT_THAT([&] { plan.forward(tensors, {}); }, ThrowsMessage<InvalidInput>(HasSubstr("tables")));
  plan.forward(tensors, {.tables = tables.get()});
  EXPECT_THAT(y, ElementsAre(2, 0, 0, 0));
}

}  // namespace
}  // namespace seamcheck::test
