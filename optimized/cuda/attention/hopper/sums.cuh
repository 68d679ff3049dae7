// The backward pass's scratch, which is laid out by head and tile so that it moves in whole lines.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cuda/common/hopper/semaphore.cuh"
#include "optimized/cuda/common/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::hopper {

// A gradient's fp32 sums. Each 8 columns of 64 rows lie as a warpgroup's registers do, with a quad
// of four floats for each thread.
struct Sums {
  float4* quads;
  int32_t tiles;
  int32_t tile_rows;
  int32_t dim;

  __device__ __forceinline__ int64_t index(int32_t head, int32_t tile) const {
    return int64_t{head} * tiles + tile;
  }
  __device__ __forceinline__ float4* at(int64_t index, int row, int column) const {
    return quads + (index * tile_rows + row) * (dim / 4) + column / 8 * kGroupThreads;
  }
  int64_t count_quads(int32_t heads) const { return int64_t{heads} * tiles * tile_rows * dim / 4; }
};

// A job's place among those that add to the same sums. The first one stores, so the sums need no
// zeros; the last one reads them, and stores the gradient itself.
struct alignas(2) SumPosition {
  bool first, last;

  // Tells the compiler that the warp agrees on it.
  __device__ __forceinline__ SumPosition uniform() const {
    return {__any_sync(kAllLanes, first) != 0, __any_sync(kAllLanes, last) != 0};
  }
};

// Calls body(quad in memory, four of the thread's values) for a warpgroup's result.
template <bool kGlobal = false, int kCount, class Body>
__device__ __forceinline__ void for_each_quad(float4* quads, float (&values)[kCount], Body body) {
  quads += group_thread();
  if constexpr (kGlobal) asm("" : "+l"(quads));  // Leaves the places below as constant offsets.
#pragma unroll
  for (int quad = 0; quad < kCount / 4; ++quad)
    body(quads + quad * kGroupThreads, values + quad * 4);
}
__device__ __forceinline__ float4 quad_of(const float* four) {
  return {four[0], four[1], four[2], four[3]};
}
__device__ __forceinline__ void add_quad(float* four, float4 quad) {
  four[0] += quad.x;
  four[1] += quad.y;
  four[2] += quad.z;
  four[3] += quad.w;
}

// Joins a warpgroup's result with sums in global memory. For the last job, `values` get the total.
template <int kCount>
__device__ __forceinline__ void accumulate(float4* sums, float (&values)[kCount],
                                           SumPosition position) {
  if (position.last) {
    if (position.first) return;
    for_each_quad<true>(sums, values,
                        [](float4* quad, float* four) { add_quad(four, __ldcg(quad)); });
  } else if (position.first) {
    for_each_quad<true>(sums, values,
                        [](float4* quad, float* four) { __stcg(quad, quad_of(four)); });
  } else {
    for_each_quad<true>(sums, values,
                        [](float4* quad, float* four) { add_atomically(quad, quad_of(four)); });
  }
}

// The statistics of a tile of queries. Of each 16 rows, the four that a lane needs are neighbours.
// A query that is absent or sees no key has lse = +inf, and so no weights.
template <int kRows>
struct alignas(16) TileStatistics {
  float lse_log2[kRows];
  float delta[kRows];
};

struct Semaphores {
  Semaphore* first;
  int64_t count;
};

// These two take their results from the context.
Sums take_sums(const Table<Piece>& pieces, int32_t heads, int tile_rows, int dim, Context& context);
// TileStatistics for each head and tile of `dq`. It also clears the gradient of queries that see no
// key, which no job may reach, the `semaphores`, and the sums unless they are `ordered`.
const float* take_tile_statistics(const AttentionBackward& arguments, const Sums& dq,
                                  const bool* ordered, Semaphores semaphores, Context& context);

// Does nothing if the sums are `ordered`, as their last job has then stored the gradient.
void store_gradient(const Sums& sums, const bool* ordered, const View& gradient,
                    const Table<Piece>& pieces, Blend blend, Context& context);

}  // namespace seamcheck::optimized::cuda::hopper
