#pragma once

#include "optimized/cuda/common/numbers.cuh"

namespace seamcheck::optimized::cuda {

// Within 2^-11 of its value.
__device__ __forceinline__ float fast_tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// A product q . k has the capped score squash(product) * cap_log2, in base 2.
struct Softcap {
  float gain = 0;
  float cap_log2 = 0;

  SEAMCHECK_HOST_DEVICE static Softcap of(float scale, float softcap) {
    return softcap == 0 ? Softcap{} : Softcap{scale / softcap, softcap * kLog2E};
  }

  SEAMCHECK_HOST_DEVICE bool present() const { return cap_log2 != 0; }
  __device__ __forceinline__ float squash(float product) const { return fast_tanh(product * gain); }
  // Of the capped score, by the scaled one.
  __device__ __forceinline__ static float slope(float squashed) {
    return fmaf(-squashed, squashed, 1);
  }
};

}  // namespace seamcheck::optimized::cuda
