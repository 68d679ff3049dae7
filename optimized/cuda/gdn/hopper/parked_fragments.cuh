#pragma once

#include "optimized/cuda/gdn/hopper/tiles.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// In the thread's local memory. The assembler would put them there too, but fetch them too late.
class ParkedFragments {
 public:
  __device__ __forceinline__ void put(const Fragments& from) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      asm volatile(
          "st.local.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_local(&blocks_[i])),
          "r"(from[i][0]), "r"(from[i][1]), "r"(from[i][2]), "r"(from[i][3])
          : "memory");
    }
  }
  __device__ __forceinline__ void get(Fragments& to) const {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      asm volatile("ld.local.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[i][0]), "=r"(to[i][1]), "=r"(to[i][2]), "=r"(to[i][3])
                   : "l"(__cvta_generic_to_local(&blocks_[i]))
                   : "memory");
    }
  }

 private:
  uint4 blocks_[kBlocks];
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
