#include <gmock/gmock.h>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "optimized/cpu/lanes.hpp"
#include "optimized/cpu/softmax.hpp"
#include "optimized/cpu/streaming.hpp"
#include "tests/cpu/arrays.hpp"

namespace seamcheck::optimized {
namespace {

template <class T>
View rows_of(std::vector<T>& elements, DType dtype, int32_t dim) {
  return {
      elements.data(), dtype, 1, static_cast<int32_t>(elements.size()) / dim, 1, dim, 0, dim, dim};
}

void move(const View& from, const View& to) {
  const RowRun run{.rows = to.tokens};
  launch(cpu_kernels().move_rows, {from, to, {&run, &run, 1, run.rows}});
}

TEST(CpuRows, MovesFillsAndSumsIntegers) {
  std::vector<int64_t> from = {1, 2, 3, int64_t{1} << 60};
  std::vector<int64_t> to(4, 9);
  const std::vector<RowRun> runs = {
      {.from_row = 1, .from_step = 2, .rows = 2},
      {.from_row = RowRun::kFill, .to_row = 3, .rows = 1, .offset = 2}};
  const View target = rows_of(to, DType::int64, 1);
  launch(cpu_kernels().move_rows,
         {rows_of(from, DType::int64, 1), target, {runs.data(), runs.data(), 2, 3}, ~uint64_t{0}});
  EXPECT_THAT(to, testing::ElementsAre(2, from[3], 9, -1));
  int64_t total = 0;
  launch(cpu_kernels().sum_rows, {target, &total});
  EXPECT_EQ(total, from[3] + 10);
}

TEST(CpuRows, StreamsLargeMovesAtAnyAlignment) {
  constexpr int32_t kDim = 1031;
  const auto rows = static_cast<int32_t>(cpu::least_streamed_bytes() / kDim + 1);
  std::vector<uint8_t> from(int64_t{rows} * kDim);
  for (std::size_t i = 0; i < from.size(); ++i) from[i] = i % 251;
  for (const int32_t gap : {0, 2}) {
    std::vector<uint8_t> to(int64_t{rows} * (kDim + gap), 255);
    std::vector<uint8_t> expected = to;
    for (int64_t row = 0; row < rows; ++row)
      std::copy_n(&from[row * kDim], kDim, &expected[row * (kDim + gap)]);
    View target = rows_of(to, DType::uint8, kDim + gap);
    target.dim = kDim;
    move(rows_of(from, DType::uint8, kDim), target);
    EXPECT_TRUE(to == expected) << gap;
  }
}

// Rows of 1 take the scalar path, and rows of 16 the vector path.
TEST(CpuRows, ConvertsEverySixteenBitValueAndMidpoint) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    for (const int32_t dim : {1, 16}) {
      std::vector<uint16_t> halves(1 << 16);
      for (std::size_t i = 0; i < halves.size(); ++i) halves[i] = i;
      std::vector<float> floats(halves.size());
      move(rows_of(halves, dtype, dim), rows_of(floats, DType::fp32, dim));
      const auto same = [](double a, double b) {
        return a == b || (std::isnan(a) && std::isnan(b));
      };
      for (std::size_t i = 0; i < halves.size(); ++i) {
        ASSERT_TRUE(same(floats[i], load(dtype, &halves[i]))) << i;
        if (i > 0) floats[i - 1] += (floats[i] - floats[i - 1]) / 2;
      }
      move(rows_of(floats, DType::fp32, dim), rows_of(halves, dtype, dim));
      for (std::size_t i = 0; i < halves.size(); ++i) {
        ASSERT_TRUE(same(load(dtype, &halves[i]), round_to(dtype, floats[i]))) << i;
      }
    }
  }
}

TEST(CpuLanes, ExponentialIsAccurateAndExactAtItsEnds) {
  for (int step = -8700; step < 8700; ++step) {
    const float x = static_cast<float>(step) * 0.01F;
    ASSERT_NEAR(cpu::exponential(cpu::splat(x))[0] / std::exp(double{x}), 1, 0x1p-23) << x;
  }
  EXPECT_EQ(cpu::exponential(cpu::splat(0))[0], 1);
  EXPECT_EQ(cpu::exponential(cpu::splat(-INFINITY))[0], 0);
  EXPECT_TRUE(std::isnan(cpu::exponential(cpu::splat(NAN))[0]));
}

TEST(CpuLanes, SoftcapAndItsSlopeAreAccurateNearZeroAndFarFromIt) {
  cpu::Scratch scratch;
  const cpu::Matrix scores = scratch.matrix(1, cpu::kLanes);
  const cpu::Matrix slopes = scratch.matrix(1, cpu::kLanes);
  for (int step = -2000; step < 200; ++step) {
    const float u = (step % 2 == 0 ? 32 : -32) * std::exp2(0.02F * static_cast<float>(step));
    cpu::put(scores[0], cpu::splat(u));
    cpu::cap_scores(scores, 32, slopes);
    ASSERT_NEAR(scores[0][0] / (32 * std::tanh(u / 32.0)), 1, 0x1p-22) << u;
    ASSERT_NEAR(slopes[0][0] * std::pow(std::cosh(u / 32.0), 2), 1, 0x1p-21) << u;
  }
}

TEST(CpuKernels, DeclineArithmeticInFp64) {
  EXPECT_THROW(cpu_kernels().check_support({.op = "gdn", .dtype = DType::fp64}), Unsupported);
  EXPECT_NO_THROW(cpu_kernels().check_support({.op = "roll", .dtype = DType::fp64}));
}

}  // namespace
}  // namespace seamcheck::optimized
