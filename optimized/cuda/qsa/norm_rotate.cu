// A warp makes one output row, with eight channels in each lane.
#include <cmath>

#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/rotation.cuh"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/qsa/qsa.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMaxChannels = 8 * kWarpSize;

struct alignas(16) WarpMemory {
  float channels[kMaxChannels];
  float2 rotations[kMaxChannels / 2];  // The cosine and sine of each pair.
};

// Leaves this lane's channels of the mean of the rows from `first_row` on, normed.
template <class T>
__device__ __forceinline__ void pool_and_norm(float (&values)[8], const NormRotate& arguments,
                                              const Piece& piece, int32_t first_row, int32_t head) {
  const int column = lane_index() * 8;
  const bool present = column < arguments.x.dim;
  for (int32_t row = 0; present && row < arguments.pool; ++row) {
    float addend[8];
    load_8(addend, row_of<T>(arguments.x, piece, first_row + row, head) + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += addend[i];
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] *= 1.0F / arguments.pool;
    squares += values[i] * values[i];
  }
  const float inverse_rms = rsqrtf(sum_over_lanes(squares) / arguments.x.dim + arguments.eps);
  if (!present) return;
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= inverse_rms * (1 + arguments.weight[column + i]);
}

// Pair i turns by 2^(i * log2_ratio) radians for each position.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    norm_and_rotate(const __grid_constant__ NormRotate arguments, double log2_ratio) {
  const int64_t flat_row = int64_t{blockIdx.x} * kWarps + warp_index();
  const int column = lane_index() * 8;
  if (flat_row >= held_rows(arguments.y_pieces)) {
    // Blocks have a table of their own. Clearing their spare rows here saves the caller a launch.
    if (arguments.y_pieces.device != arguments.x_pieces.device &&
        flat_row < arguments.y_pieces.rows && column < arguments.y.dim) {
      const float zeros[8] = {};
      store_8(arguments.y.at<T>(0, static_cast<int32_t>(flat_row), 0) + column, zeros);
    }
    return;
  }
  const TablePlace place = find_row(arguments.y_pieces, flat_row);
  const Piece x_piece = arguments.x_pieces.device[place.entry];
  const Piece y_piece = arguments.y_pieces.device[place.entry];
  const int32_t first_row = place.row * arguments.pool;
  const int pairs = arguments.rope_dim / 2;
  WarpMemory& memory = reinterpret_cast<WarpMemory*>(shared_memory())[warp_index()];

  for (int pair = lane_index(); pair < pairs; pair += kWarpSize) {
    memory.rotations[pair] = rotation_by(x_piece.position(first_row) * exp2(pair * log2_ratio));
  }

  for (int32_t head = 0; head < arguments.x.heads; ++head) {
    float values[8] = {};
    pool_and_norm<T>(values, arguments, x_piece, first_row, head);
#pragma unroll
    for (int i = 0; i < 8; ++i) memory.channels[column + i] = values[i];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int channel = column + i;
      if (channel >= 2 * pairs) continue;
      const bool first = channel < pairs;
      const float2 rotation = memory.rotations[first ? channel : channel - pairs];
      const float partner = memory.channels[first ? channel + pairs : channel - pairs];
      values[i] = values[i] * rotation.x + (first ? -partner : partner) * rotation.y;
    }
    __syncwarp();
    if (column < arguments.y.dim) {
      store_8(row_of<T>(arguments.y, y_piece, place.row, head) + column, values);
    }
  }
}

}  // namespace

void norm_rotate(const NormRotate& arguments, Context& context) {
  if (arguments.y_pieces.rows == 0) return;
  if (arguments.x.dim > kMaxChannels) {
    throw Unsupported("the CUDA kernels serve head sizes up to 256");
  }
  const double log2_ratio =
      arguments.rope_dim > 0 ? -2 * std::log2(arguments.rope_theta) / arguments.rope_dim : 0;
  const Grid grid{ceil_div(int64_t{arguments.y_pieces.rows}, kWarps), kWarps * kWarpSize,
                  kWarps * sizeof(WarpMemory)};
  dispatch_dtype(arguments.x.dtype, [&](auto zero) {
    launch(norm_and_rotate<decltype(zero)>, grid, context, arguments, log2_ratio);
  });
}

}  // namespace seamcheck::optimized::cuda
