// A warp's products in TF32, whose operands and results all lie as accumulators do.
#pragma once

#include "optimized/cuda/common/tile.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// A block of 16 x 16, in the order of an Accumulator.
struct Tf32Block {
  uint32_t bits[8];
};

// The tensor cores drop the last 13 bits, so adding half of that rounds.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  return bits_as<uint32_t>(value) + 0x1000;
}
__device__ __forceinline__ Tf32Block round_to_tf32(const Accumulator& c) {
  Tf32Block block;
#pragma unroll
  for (int e = 0; e < 8; ++e) block.bits[e] = round_to_tf32(c[e]);
  return block;
}

// c += a b^T. Both operands permute the depth alike.
__device__ __forceinline__ void multiply_tf32(Accumulator& c, const Tf32Block& a,
                                              const Tf32Block& b) {
#pragma unroll
  for (int k = 0; k < 8; k += 4) {
    const uint32_t left[4] = {a.bits[k], a.bits[k + 2], a.bits[k + 1], a.bits[k + 3]};
    mma_16x8x8_tf32(c.halves[0], left, b.bits[k], b.bits[k + 1]);
    mma_16x8x8_tf32(c.halves[1], left, b.bits[k + 2], b.bits[k + 3]);
  }
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
