// The wgmma instruction: a warpgroup starts D (64 x N) += A (64 x 16) B (16 x N), and goes on.
//
// A thread holds N / 2 of the sums. B is in shared memory, and A there or in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "optimized/cuda/common/numbers.cuh"

namespace seamcheck::optimized::cuda::hopper {

// An operand in swizzled panels. This is the low half of its descriptor; the high half always says
// that the swizzle is 128 bytes wide and that groups of eight lines are 1024 bytes apart.
template <bool kSumOverRows>
struct Operand {
  uint32_t bits;
};

// Inline PTX has no arrays, so each width spells out its registers.
// clang-format off
#define SEAMCHECK_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SEAMCHECK_NAMES_24 SEAMCHECK_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SEAMCHECK_NAMES_32 SEAMCHECK_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SEAMCHECK_NAMES_40 SEAMCHECK_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SEAMCHECK_NAMES_48 SEAMCHECK_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SEAMCHECK_NAMES_64 SEAMCHECK_NAMES_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SEAMCHECK_NAMES_96 SEAMCHECK_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SEAMCHECK_NAMES_128 SEAMCHECK_NAMES_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SEAMCHECK_SUMS_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
  "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SEAMCHECK_SUMS_16(i) SEAMCHECK_SUMS_8(i), SEAMCHECK_SUMS_8(i + 8)
#define SEAMCHECK_SUMS_24(i) SEAMCHECK_SUMS_16(i), SEAMCHECK_SUMS_8(i + 16)
#define SEAMCHECK_SUMS_32(i) SEAMCHECK_SUMS_16(i), SEAMCHECK_SUMS_16(i + 16)
#define SEAMCHECK_SUMS_40(i) SEAMCHECK_SUMS_32(i), SEAMCHECK_SUMS_8(i + 32)
#define SEAMCHECK_SUMS_48(i) SEAMCHECK_SUMS_32(i), SEAMCHECK_SUMS_16(i + 32)
#define SEAMCHECK_SUMS_64(i) SEAMCHECK_SUMS_32(i), SEAMCHECK_SUMS_32(i + 32)
#define SEAMCHECK_SUMS_96(i) SEAMCHECK_SUMS_64(i), SEAMCHECK_SUMS_32(i + 64)
#define SEAMCHECK_SUMS_128(i) SEAMCHECK_SUMS_64(i), SEAMCHECK_SUMS_64(i + 64)

#define SEAMCHECK_WGMMA_AS(TYPE, N, COUNT, B, ADD, BEFORE, OPERANDS, ...) \
  asm volatile("{ .reg .pred add; .reg .b64 a, b;\n" BEFORE \
               "mov.b64 b, {%" #B ", 0x40000040}; setp.ne.b32 add, %" #ADD ", 0;\n" \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE \
               " {" SEAMCHECK_NAMES_##COUNT "}, " OPERANDS "; }" \
               : SEAMCHECK_SUMS_##COUNT(0) \
               : "r"(b.bits), "r"(int{add}), "n"(int{kRowsB}), __VA_ARGS__)
#define SEAMCHECK_WGMMA(...) \
  if constexpr (std::is_same_v<T, bf16>) { \
    SEAMCHECK_WGMMA_AS("bf16", __VA_ARGS__); \
  } else { \
    SEAMCHECK_WGMMA_AS("f16", __VA_ARGS__); \
  }

// The arguments from COUNT on are also the numbers of the inputs, which follow the sums.
#define SEAMCHECK_DEFINE_WGMMA(N, COUNT, ADD, ROWS_B, A0, A1, A2, A3) \
  template <class T, bool kRowsA, bool kRowsB> \
  __device__ __forceinline__ void wgmma(float (&d)[COUNT], Operand<kRowsA> a, Operand<kRowsB> b, \
                                        bool add) { \
    SEAMCHECK_WGMMA(N, COUNT, COUNT, ADD, "mov.b64 a, {%" #A0 ", 0x40000040};\n", \
                    "a, b, add, 1, 1, %" #A1 ", %" #ROWS_B, "r"(a.bits), "n"(int{kRowsA})) \
  } \
  template <class T, bool kRowsB> \
  __device__ __forceinline__ void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], \
                                        Operand<kRowsB> b, bool add) { \
    SEAMCHECK_WGMMA(N, COUNT, COUNT, ADD, "", \
                    "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, b, add, 1, 1, %" #ROWS_B, \
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])) \
  }

SEAMCHECK_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
SEAMCHECK_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
SEAMCHECK_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
SEAMCHECK_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
SEAMCHECK_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
SEAMCHECK_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
SEAMCHECK_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
SEAMCHECK_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

// Comes between any other use of a product's registers and its start.
__device__ __forceinline__ void begin_product() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void end_product() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
  for (int i = 0; i < kCount * 4; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4])::"memory");
}

// Waits for all but the latest `kPending` products. `results` are those that may then be used.
template <int kPending, class... Results>
__device__ __forceinline__ void wait_for_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

}  // namespace seamcheck::optimized::cuda::hopper
