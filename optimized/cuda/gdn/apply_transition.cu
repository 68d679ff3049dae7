// out = M s + b in plain fp32: a state that crosses ranks must not be rounded on the way.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/numbers.cuh"
#include "optimized/cuda/gdn/gdn.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kSide = kWarpSize;  // Of a block's square of the result.
constexpr int kWarps = 4;
constexpr int kRowsPerWarp = kSide / kWarps;

struct Shared {
  float m[kSide][kSide + 1];
  float s[kSide][kSide];
};

__global__ void __launch_bounds__(kWarps* kWarpSize)
    transform_states(const ApplyTransition arguments) {
  auto& shared = *reinterpret_cast<Shared*>(shared_memory());
  const int keys = arguments.key_dim;
  const int values = arguments.out.dim / keys;
  const int column_squares = ceil_div(values, kSide);
  const int squares = ceil_div(keys, kSide) * column_squares;
  const int first_row = blockIdx.x % squares / column_squares * kSide;
  const int column = blockIdx.x % column_squares * kSide + lane_index();
  const int32_t head = blockIdx.x / squares % arguments.out.heads;
  const int32_t token = blockIdx.x / squares / arguments.out.heads;
  const auto element = [&](const View& view, int columns, int i, int j) {
    const bool exists = view.present() && i < keys && j < columns;
    return exists ? view.at<float>(0, token, head)[i * columns + j] : 0.0F;
  };

  float sums[kRowsPerWarp] = {};
  for (int depth = 0; depth < keys; depth += kSide) {
#pragma unroll
    for (int step = 0; step < kRowsPerWarp; ++step) {
      const int i = step * kWarps + warp_index();
      if (arguments.transpose) {
        shared.m[lane_index()][i] = element(arguments.m, keys, depth + i, first_row + lane_index());
      } else {
        shared.m[i][lane_index()] = element(arguments.m, keys, first_row + i, depth + lane_index());
      }
      shared.s[i][lane_index()] = element(arguments.s, values, depth + i, column);
    }
    __syncthreads();
#pragma unroll 4
    for (int j = 0; j < kSide; ++j) {
#pragma unroll
      for (int step = 0; step < kRowsPerWarp; ++step) {
        sums[step] += shared.m[step * kWarps + warp_index()][j] * shared.s[j][lane_index()];
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int step = 0; step < kRowsPerWarp; ++step) {
    const int row = first_row + step * kWarps + warp_index();
    if (row >= keys || column >= values) continue;
    arguments.out.at<float>(0, token, head)[row * values + column] =
        sums[step] + element(arguments.b, values, row, column);
  }
}

}  // namespace

void apply_transition(const ApplyTransition& arguments, Context& context) {
  const View& out = arguments.out;
  const int keys = arguments.key_dim;
  const int64_t squares = ceil_div(keys, kSide) * ceil_div(out.dim / keys, kSide);
  launch(transform_states, {squares * out.tokens * out.heads, kWarps * kWarpSize, sizeof(Shared)},
         context, arguments);
}

}  // namespace seamcheck::optimized::cuda
