// The backward pass's scratch, which is laid out by head and tile so that it moves in whole lines.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/common/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::hopper {

// A gradient's fp32 sums, in blocks of 64 x 64 that lie as a warpgroup's registers do.
struct Sums {
  static constexpr int kThreadQuads = 8;  // Of four floats, in each block.
  static constexpr int kWarpQuads = kThreadQuads * kWarpSize;
  static constexpr int kBlockQuads = kWarpQuads * kGroupWarps;

  float4* quads;
  int32_t tiles;
  int32_t tile_rows;
  int32_t dim;

  // The calling warp's part of a block. The blocks of the next columns follow it.
  __device__ __forceinline__ float4* at(int32_t head, int32_t tile, int row, int column) const {
    const int64_t first_row = (int64_t{head} * tiles + tile) * tile_rows + row;
    return quads + first_row * (dim / 4) + column / kPanelColumns * kBlockQuads +
           group_thread() / kWarpSize * kWarpQuads;
  }
};

template <int kCount>
__device__ __forceinline__ float4 quad_of(const float (&sums)[kCount], int quad) {
  return {sums[quad * 4], sums[quad * 4 + 1], sums[quad * 4 + 2], sums[quad * 4 + 3]};
}

// Adds a warpgroup's result at a place from Sums::at().
template <int kCount>
__device__ __forceinline__ void add_from_registers(float4* to, const float (&sums)[kCount]) {
  to += lane_index();
  asm("" : "+l"(to));  // Leaves the places below as constant offsets.
#pragma unroll
  for (int quad = 0; quad < kCount / 4; ++quad) {
    const int place =
        quad / Sums::kThreadQuads * Sums::kBlockQuads + quad % Sums::kThreadQuads * kWarpSize;
    add_atomically(to + place, quad_of(sums, quad));
  }
}

// The statistics of a tile of queries. Of each 16 rows, the four that a lane needs are neighbours.
// A query that is absent or sees no key has lse = +inf, and so no weights.
template <int kRows>
struct alignas(16) TileStatistics {
  float lse_log2[kRows];
  float delta[kRows];
};

// These two take their results from the context. The sums start at 0.
Sums take_sums(const View& gradient, const Table<Piece>& pieces, int tile_rows, Context& context);
// TileStatistics<tile_rows> for each head and tile.
const float* take_tile_statistics(const AttentionBackward& arguments, int tile_rows,
                                  Context& context);

void store_gradient(const Sums& sums, const View& gradient, const Table<Piece>& pieces, Blend blend,
                    Context& context);

}  // namespace seamcheck::optimized::cuda::hopper
