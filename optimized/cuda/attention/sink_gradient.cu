#include "optimized/cuda/attention/attention.hpp"
#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/scan.cuh"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 1024;

// A block for each head.
__global__ void __launch_bounds__(kThreads)
    sum_sink_gradients(const __grid_constant__ SinkGradient arguments,
                       const Statistics* statistics) {
  const int32_t head = blockIdx.x;
  const float sink_log2 = arguments.sinks[head] * kLog2E;
  const int32_t rows =
      arguments.queries.rows == 0 || sink_log2 == -kInfinity ? 0 : held_rows(arguments.queries);
  double sum = 0;
#pragma unroll 4
  for (int32_t row = threadIdx.x; row < rows; row += kThreads) {
    const Statistics own = statistics[statistics_index(0, {row, head}, gridDim.x)];
    sum -= exp2f(sink_log2 - own.lse_log2) * own.delta;
  }
  sum = total_over_block<kThreads>(sum);
  if (threadIdx.x == 0) arguments.dsinks[head] = static_cast<float>(sum);
}

}  // namespace

void sink_gradient(const SinkGradient& arguments, Context& context) {
  const Context::Scope scope(context);
  AttentionBackward results{arguments.o, {}, {}, arguments.o, arguments.lse, arguments.d_o};
  results.queries = arguments.queries;
  const Statistics* statistics = compute_statistics(results, context);
  launch(sum_sink_gradients, {arguments.o.heads, kThreads, kThreads / kWarpSize * sizeof(double)},
         context, arguments, statistics);
}

}  // namespace seamcheck::optimized::cuda
