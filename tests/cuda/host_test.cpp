// What the CUDA kernels decide on the host, which needs no card: support and workspace.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "optimized/kernels.hpp"

namespace seamcheck::optimized {
namespace {

using testing::HasSubstr;

std::string refusal(const Problem& problem) {
  try {
    cuda_kernels().check_support(problem);
    return "";
  } catch (const Unsupported& error) {
    return error.what();
  }
}

std::string refusal(const char* op, const char* name, int size) {
  Problem problem{.op = op};
  problem.set(name, std::to_string(size));
  return refusal(problem);
}

TEST(CudaSupport, HeadSizesAreMultiplesOfEightUpTo256) {
  for (const auto& [op, name] : {std::pair{"attention", "d"},
                                 {"qsa_attention", "dv"},
                                 {"qsa_select", "di"},
                                 {"gdn", "k"},
                                 {"gdn", "v"}}) {
    EXPECT_EQ(refusal(op, name, 8), "");
    EXPECT_EQ(refusal(op, name, 256), "");
    EXPECT_THAT(refusal(op, name, 20), HasSubstr(std::string(name) + "=20"));
    EXPECT_THAT(refusal(op, name, 264), HasSubstr(std::string(name) + "=264"));
  }
  EXPECT_EQ(refusal("conv1d", "c", 1001), "");
}

TEST(CudaSupport, OnlyMovingRowsAndTheLossTakeWiderTypes) {
  EXPECT_THAT(refusal({.op = "attention", .dtype = DType::fp32}), HasSubstr("not fp32"));
  EXPECT_THAT(refusal({.op = "rope", .dtype = DType::fp32}), HasSubstr("not fp32"));
  EXPECT_EQ(refusal({.op = "loss", .dtype = DType::fp32}), "");
  EXPECT_EQ(refusal({.op = "roll", .dtype = DType::int64}), "");
  EXPECT_EQ(refusal({.op = "partition", .dtype = DType::fp64}), "");
}

// One sequence at the sizes of a real model.
struct Sequence {
  explicit Sequence(int32_t length) : piece{.rows = length, .length = length} {}

  Table<Piece> table() const { return {&piece, nullptr, 1, piece.rows}; }
  View view(int32_t heads, int32_t dim, DType dtype = DType::bf16) const {
    return {nullptr, dtype, 1, piece.rows, heads, dim};
  }
  SparseAttentionForward sparse() const {
    return {view(24, 256),
            view(2, 256),
            view(2, 256),
            view(1, 512, DType::int32),
            view(24, 256),
            view(24, 1, DType::fp32),
            table(),
            table(),
            4};
  }

  Piece piece;
};

template <class Call>
void expect_linear_workspace(Call call) {
  const auto workspace = [&](int32_t length) {
    Context context;
    call(Sequence(length), context);
    return static_cast<double>(context.peak());
  };
  const double shorter = workspace(1 << 18);
  EXPECT_GT(shorter, 0);
  EXPECT_LE(workspace(1 << 20), 4.01 * shorter);
}

TEST(CudaWorkspace, AttentionIsLinearInTokens) {
  expect_linear_workspace([](const Sequence& sequence, Context& context) {
    const SparseAttentionForward s = sequence.sparse();
    cuda_kernels().attention_backward(
        {s.q, s.k, s.v, s.o, s.lse, s.o, s.q, s.k, s.v, s.queries, s.keys}, context);
  });
}

TEST(CudaWorkspace, SelectionIsLinearInTokens) {
  expect_linear_workspace([](const Sequence& sequence, Context& context) {
    const Sequence blocks(sequence.piece.rows / 4);
    cuda_kernels().select_blocks({sequence.view(4, 128), blocks.view(1, 128),
                                  sequence.sparse().blocks, sequence.table(), blocks.table(), 4},
                                 context);
  });
}

TEST(CudaWorkspace, SparseAttentionIsLinearInTokens) {
  expect_linear_workspace([](const Sequence& sequence, Context& context) {
    cuda_kernels().sparse_attention_forward(sequence.sparse(), context);
  });
  expect_linear_workspace([](const Sequence& sequence, Context& context) {
    const SparseAttentionForward s = sequence.sparse();
    cuda_kernels().sparse_attention_backward({s, s.o, s.q, s.k, s.v}, context);
  });
}

}  // namespace
}  // namespace seamcheck::optimized
