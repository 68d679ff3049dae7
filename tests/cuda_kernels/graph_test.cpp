// A graph captured on one pack is right on another.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "tests/cuda_kernels/card.hpp"
#include "tests/parallel/packs.hpp"

namespace seamcheck::test {
namespace {

using namespace optimized;

class Graphs : public OnCard, public testing::WithParamInterface<std::tuple<TypedOp, bool>> {
 protected:
  void expect_replays(const std::vector<Layout>& packs) {
    const transport::Handle owner = device().make_stream();
    auto* stream = static_cast<cudaStream_t>(owner.get());
    // Capturing fails if a pass waits for the card, or allocates on it.
    const auto capture = [&](const std::function<void()>& passes) {
      cudaGraph_t graph = nullptr;
      cudaGraphExec_t instance = nullptr;
      EXPECT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
      passes();
      EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
      EXPECT_EQ(cudaGraphInstantiate(&instance, graph, 0), cudaSuccess);
      cudaGraphDestroy(graph);
      return [stream, kept = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)] {
        EXPECT_EQ(cudaGraphLaunch(kept.get(), stream), cudaSuccess);
      };
    };
    const auto& [op, portable] = GetParam();
    expect_plan_serves(op, packs, cuda_kernels({.portable = portable}), device(), stream, capture);
  }
};

// With so few heads, GDN cuts the sequences of more than 768 tokens.
TEST_P(Graphs, ReplayOnEveryPackOfTheirCapacity) {
  for (const std::vector<Layout>& packs : packs_of(1280)) expect_replays(packs);
}

// More than one block reads at a time, and than GDN takes in a batch.
TEST_P(Graphs, ReplayOnVeryManySequences) {
  constexpr int64_t kSequences = 1030;
  std::vector<Layout> packs(2, {.lengths = std::vector<int64_t>(kSequences)});
  for (int64_t i = 0; i < kSequences; ++i) packs[0].lengths[i] = i % 3;
  packs[1].lengths[5] = 70;
  packs[1].lengths[kSequences - 2] = 900;
  for (Layout& pack : packs) {
    pack.padded = pack.lengths;
    pack.tail = 1100 - pack.tokens();
  }
  expect_replays(packs);
}

std::vector<TypedOp> served_features() {
  std::vector<TypedOp> ops = typed_ops_with_features(128);
  std::erase_if(ops, [](const TypedOp& op) { return op.descriptor.starts_with("gdn"); });  // KDA.
  return ops;
}

INSTANTIATE_TEST_SUITE_P(Ops, Graphs,
                         testing::Combine(testing::ValuesIn(typed_ops(128)), testing::Bool()));

INSTANTIATE_TEST_SUITE_P(Features, Graphs,
                         testing::Combine(testing::ValuesIn(served_features()), testing::Bool()));

using BadOffsets = OnCard;

TEST_F(BadOffsets, FailAnAssertionThatNamesTheCause) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto roll = [&] {
    const Plan plan(cuda_kernels(), RollOp{}, Capacity{.tokens = 4});
    const std::size_t bytes = plan.workspace_bytes(Pass::forward);
    const std::array memory{device().allocate(8), device().allocate(8), device().allocate(8),
                            device().allocate(bytes)};
    const std::array<int32_t, 2> cu_seqlens{0, 5};
    device().copy(memory[2].get(), cu_seqlens.data(), sizeof cu_seqlens, nullptr);
    RollOp::Tensors tensors = plan.tensors();
    tensors.x.data = memory[0].get();
    tensors.y.data = memory[1].get();
    try {
      plan.forward(tensors, {.offsets = {static_cast<int32_t*>(memory[2].get())},
                             .workspace = memory[3].get(),
                             .workspace_bytes = bytes});
    } catch (const std::runtime_error& error) {
      std::fputs(error.what(), stderr);  // The next launch may already see the failure.
    }
    std::_Exit(cudaDeviceSynchronize() == cudaErrorAssert ? 3 : 0);
  };
  EXPECT_EXIT(roll(), testing::ExitedWithCode(3), "does not fit in its rows");
}

}  // namespace
}  // namespace seamcheck::test
