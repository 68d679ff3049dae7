#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerHead = 8;

template <class T>
__global__ void __launch_bounds__(kThreads)
    gather_statistics(const __grid_constant__ AttentionBackward arguments, Statistics* statistics) {
  const int32_t heads = arguments.q.heads;
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanesPerHead;
  const bool present = index < int64_t{held_rows(arguments.queries)} * heads;
  const int lane = threadIdx.x % kLanesPerHead;
  Statistics result{0, 0};
  if (present) {
    const TablePlace place = find_row(arguments.queries, index / heads);
    const Piece piece = arguments.queries.device[place.entry];
    const int32_t head = index % heads;
    result.lse_log2 = *row_of<float>(arguments.lse, piece, place.row, head) * kLog2E;
    for (int column = lane * 8; column < arguments.o.dim; column += kLanesPerHead * 8) {
      float o[8];
      float d_o[8];
      load_8(o, row_of<T>(arguments.o, piece, place.row, head) + column);
      load_8(d_o, row_of<T>(arguments.d_o, piece, place.row, head) + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) result.delta += o[i] * d_o[i];
    }
  }
  result.delta = sum_over_lanes<kLanesPerHead>(result.delta);
  if (present && lane == 0) statistics[index] = result;
}

}  // namespace

const Statistics* compute_statistics(const AttentionBackward& arguments, Context& context) {
  const int64_t count = int64_t{arguments.queries.rows} * arguments.q.heads;
  Statistics* statistics = context.take<Statistics>(count);
  dispatch_dtype(arguments.o.dtype, [&](auto zero) {
    launch(gather_statistics<decltype(zero)>, {ceil_div(count * kLanesPerHead, kThreads), kThreads},
           context, arguments, statistics);
  });
  return statistics;
}

}  // namespace seamcheck::optimized::cuda
