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
  template <int kCount>
  __device__ __forceinline__ void squash_all(float (&products)[kCount]) const {
#pragma unroll
    for (float& product : products) product = squash(product);
  }
  // Of the capped score, by the scaled one. It is 0 for a score that has been hidden as -inf.
  __device__ __forceinline__ static float slope(float squashed) {
    return fmaxf(fmaf(-squashed, squashed, 1), 0);
  }
};

// How a kernel gets from products to scores in base 2. It squashes them only under a softcap.
struct Scoring {
  Softcap softcap;
  float scale_log2;

  static Scoring of(float scale, float softcap) {
    return {Softcap::of(scale, softcap), (softcap == 0 ? scale : softcap) * kLog2E};
  }
};

}  // namespace seamcheck::optimized::cuda
