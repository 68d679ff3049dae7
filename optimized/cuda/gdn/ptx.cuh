// The one portable instruction that only the delta rule uses.
#pragma once

#include <cstdint>

namespace seamcheck::optimized::cuda::gdn {

// Transposes an 8 x 8 matrix of 16-bit elements that lies across the warp, a pair to a lane.
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace seamcheck::optimized::cuda::gdn
