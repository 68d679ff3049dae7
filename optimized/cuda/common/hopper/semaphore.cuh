// How blocks add to sums in global memory in a fixed order: each waits for the one before it.
//
// A block waits only for work that was taken from a counter before its own, and so is under way.
// The earliest unfinished work then waits for nothing, however few blocks the card holds at once.
#pragma once

#include <cstdint>

namespace seamcheck::optimized::cuda::hopper {

// A number in global memory. Whoever reads a value also sees all that its writer had seen.
class Semaphore {
 public:
  __device__ __forceinline__ void release(int32_t value) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(&value_), "r"(value) : "memory");
  }
  __device__ __forceinline__ int32_t acquire() const {
    int32_t value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(&value_) : "memory");
    return value;
  }
  __device__ __forceinline__ void wait_for_at_least(int32_t least) const {
    asm volatile(
        "{ .reg .pred early; .reg .s32 value;\n"
        "again: ld.acquire.gpu.global.s32 value, [%0];\n"
        "setp.lt.s32 early, value, %1;\n"
        "@early bra again; }" ::"l"(&value_),
        "r"(least)
        : "memory");
  }

 private:
  int32_t value_;
};

}  // namespace seamcheck::optimized::cuda::hopper
