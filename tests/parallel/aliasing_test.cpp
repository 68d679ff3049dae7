#include "optimized/api/aliasing.hpp"

#include <gmock/gmock.h>

#include <bitset>
#include <random>

#include "harness/transport/device.hpp"
#include "optimized/api/plan.hpp"
#include "tests/refusal.hpp"

namespace seamcheck::test {
namespace {

using namespace optimized;

class SmallViews : public testing::Test {
 protected:
  static constexpr int kBytes = 4096;

  // Axes may be empty, and strides may be 0 or negative.
  View draw() {
    const auto between = [&](int low, int high) {
      return std::uniform_int_distribution(low, high)(random_);
    };
    return {.data = &memory_[kBytes / 2 + between(-40, 40)],
            .dtype = between(0, 1) == 0 ? DType::bf16 : DType::fp32,
            .batch = between(1, 2),
            .tokens = between(0, 6),
            .heads = between(1, 3),
            .dim = between(1, 3),
            .batch_stride = between(-60, 60),
            .token_stride = int64_t{4} * between(-6, 6),
            .head_stride = between(-9, 9)};
  }

  std::bitset<kBytes> bytes_of(const View& view) const {
    const auto size = static_cast<int64_t>(size_of(view.dtype));
    std::bitset<kBytes> bytes;
    for (int row = 0; row < view.batch * view.tokens * view.heads; ++row) {
      const int64_t first = static_cast<const char*>(view.data) - memory_.data() +
                            size * view.offset(row / view.heads / view.tokens,
                                               row / view.heads % view.tokens, row % view.heads);
      for (int64_t byte = 0; byte < view.dim * size; ++byte) bytes.set(first + byte);
    }
    return bytes;
  }

 private:
  std::mt19937 random_{1};
  std::array<char, kBytes> memory_{};
};

TEST_F(SmallViews, ShareAByteJustIfTheirListsOfBytesDo) {
  constexpr int kPairs = 20000;
  int sharing = 0;
  for (int pair = 0; pair < kPairs; ++pair) {
    const View a = draw(), b = draw();
    const bool shares = (bytes_of(a) & bytes_of(b)).any();
    ASSERT_EQ(Footprint(a).shares_byte_with(Footprint(b)), shares) << "pair " << pair;
    sharing += shares ? 1 : 0;
  }
  EXPECT_THAT(sharing, testing::AllOf(testing::Gt(kPairs / 4), testing::Lt(kPairs * 3 / 4)));
}

// q, k and v are slices of one buffer, and so are their gradients.
class FusedGdn : public testing::Test {
 protected:
  static constexpr int kTokens = 5, kDim = 8, kRow = 4 * kDim;

  FusedGdn() {
    for (View* view : {&t.g, &t.beta, &t.d_o, &t.dg, &t.dbeta, &t.q, &t.dq}) {
      view->data = buffers.emplace_back(kTokens * kRow).data();
    }
    for (const auto& [q, k, v] : {std::tie(t.q, t.k, t.v), std::tie(t.dq, t.dk, t.dv)}) {
      k.data = q.at<float>(0, 0, 0) + kDim;
      v.data = k.at<float>(0, 0, 0) + kDim;
      q.token_stride = k.token_stride = v.token_stride = kRow;
    }
  }

  std::string refusal() const {
    const std::size_t bytes = plan.workspace_bytes(Pass::backward);
    const transport::Handle workspace = transport::host_device().allocate(bytes);
    const std::array<int32_t, 2> offsets{0, kTokens};
    return refusal_of([&] {
      plan.backward(
          t, {.offsets = {offsets.data()}, .workspace = workspace.get(), .workspace_bytes = bytes});
    });
  }

  Plan<GdnOp> plan{cpu_kernels(),
                   {.dtype = DType::fp32, .hk = 1, .hv = 2, .k = kDim},
                   Capacity{.tokens = kTokens}};
  GdnOp::Tensors t = plan.tensors();
  std::vector<std::vector<float>> buffers;
};

TEST_F(FusedGdn, TakesSlicesThatInterleave) { EXPECT_EQ(refusal(), "(accepted)"); }

TEST_F(FusedGdn, LetsInputsShareMemory) {
  t.k = t.q;
  EXPECT_EQ(refusal(), "(accepted)");
}

TEST_F(FusedGdn, IgnoresTensorsOfTheOtherPass) {
  t.o = t.dv;
  EXPECT_EQ(refusal(), "(accepted)");
}

TEST_F(FusedGdn, RefusesAGradientInPlaceOfAnInput) {
  t.dv = t.d_o;
  EXPECT_EQ(refusal(), "the output dv shares memory with the input do");
}

TEST_F(FusedGdn, RefusesSlicesWithOneColumnInCommon) {
  t.dv.data = t.dv.at<float>(0, 0, 0) - 1;
  EXPECT_EQ(refusal(), "the output dv shares memory with the output dk");
}

}  // namespace
}  // namespace seamcheck::test
