// The fp32 sums of dk and dv, laid out by block of keys as a warpgroup's registers hold them.
#pragma once

#include "optimized/cuda/qsa/hopper/sparse_tile.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {

// A block has a line of 8 quads for each 8 columns. Quad i of a line has the columns 2 (i % 4) and
// the next, first of key i / 4 and then of key i / 4 + 2.
struct KeySums {
  static constexpr int kLineQuads = 8;
  static constexpr int kBlockQuads = kSparseDim / 8 * kLineQuads;

  float4* quads;
  int32_t blocks;  // Of each head, numbered as in tables.cuh.
  int32_t copies;  // The gradient is their total.

  __device__ __forceinline__ float4* at(int32_t head, int32_t copy, int32_t block) const {
    return quads + ((int64_t{head} * copies + copy) * blocks + block) * kBlockQuads;
  }
};

// Takes them from the context. They start at 0.
KeySums take_key_sums(const Table<Piece>& keys, int32_t heads, int32_t copies, Context& context);

void store_key_gradient(const KeySums& sums, const View& gradient, const Table<Piece>& keys,
                        float scale, Context& context);

}  // namespace seamcheck::optimized::cuda::hopper::sparse
