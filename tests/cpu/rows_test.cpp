#include <gmock/gmock.h>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "optimized/cpu/lanes.hpp"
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

TEST(CpuKernels, DeclineArithmeticInFp64) {
  EXPECT_THROW(cpu_kernels().check_support({.op = "gdn", .dtype = DType::fp64}), Unsupported);
  EXPECT_NO_THROW(cpu_kernels().check_support({.op = "roll", .dtype = DType::fp64}));
}

}  // namespace
}  // namespace seamcheck::optimized
