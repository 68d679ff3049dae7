// Blocks sum their shares of the rows in 64 bits, and one more block sums their results. The shares
// depend on the shape alone, so the order is fixed.
#include <algorithm>
#include <type_traits>

#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/numbers.cuh"
#include "optimized/cuda/rows/rows.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int64_t kMaxBlocks = 1024;

// Integers wrap round, which only unsigned ones may do.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

template <class T, class Total>
__global__ void __launch_bounds__(kThreads)
    sum_shares(const View x, int threads_per_row, Total* totals) {
  const int64_t rows = int64_t{x.batch} * x.tokens * x.heads;
  const int64_t rows_per_block = kThreads / threads_per_row;
  Wide<T> sum = 0;
  for (int64_t row = blockIdx.x * rows_per_block + threadIdx.x / threads_per_row; row < rows;
       row += gridDim.x * rows_per_block) {
    const int64_t token = row / x.heads;
    const T* elements = x.at<T>(token / x.tokens, token % x.tokens, row % x.heads);
#pragma unroll 8
    for (int i = threadIdx.x % threads_per_row; i < x.dim; i += threads_per_row) {
      if constexpr (std::is_arithmetic_v<T>) {
        sum += elements[i];
      } else {
        sum += to_float(elements[i]);
      }
    }
  }

  auto* warp_sums = reinterpret_cast<Wide<T>*>(shared_memory());
  sum = sum_over_lanes(sum);
  if (lane_index() == 0) warp_sums[warp_index()] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += warp_sums[warp];
  totals[blockIdx.x] = static_cast<Total>(sum);
}

template <class T, class Total>
void sum_as(const SumRows& arguments, Context& context) {
  constexpr std::size_t kSharedBytes = kWarps * sizeof(Wide<T>);
  const View& x = arguments.x;
  int threads_per_row = 1;
  while (threads_per_row < std::min(x.dim, kThreads)) threads_per_row *= 2;
  const int64_t rows = int64_t{x.batch} * x.tokens * x.heads;
  const int64_t blocks = std::min(ceil_div(rows, kThreads / threads_per_row), kMaxBlocks);

  const Context::Scope scope(context);
  auto* partial_sums = context.take<Wide<T>>(blocks);
  launch(sum_shares<T, Wide<T>>, {blocks, kThreads, kSharedBytes}, context, x, threads_per_row,
         partial_sums);
  View one_row;
  one_row.data = partial_sums;
  one_row.batch = one_row.tokens = one_row.heads = 1;
  one_row.dim = static_cast<int32_t>(blocks);
  launch(sum_shares<Wide<T>, Total>, {1, kThreads, kSharedBytes}, context, one_row, kThreads,
         static_cast<Total*>(arguments.total));
}

}  // namespace

void sum_rows(const SumRows& arguments, Context& context) {
  switch (arguments.x.dtype) {
    case DType::bf16:
      return sum_as<bf16, float>(arguments, context);
    case DType::fp16:
      return sum_as<fp16, float>(arguments, context);
    case DType::fp32:
      return sum_as<float, float>(arguments, context);
    case DType::fp64:
      return sum_as<double, double>(arguments, context);
    case DType::int32:
      return sum_as<int32_t, uint64_t>(arguments, context);
    case DType::int64:
      return sum_as<uint64_t, uint64_t>(arguments, context);
    case DType::uint8:
      return sum_as<uint8_t, uint64_t>(arguments, context);
  }
}

}  // namespace seamcheck::optimized::cuda
