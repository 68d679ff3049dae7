// The scans on Hopper. A block's four warps hold 64 columns of the state, which is the left operand
// of a warpgroup's product, so the keys are read from shared memory once rather than four times.
// The products run in the background, behind the copies and the small triangular products.
#include "seamcheck/optimized/cuda/gdn/scan_kernels.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

// A swizzled tile of 64 columns, from `corner` on: groups of 8 rows lie 1024 bytes apart.
__device__ __forceinline__ uint64_t describe(const void* corner) {
  constexpr uint64_t kGroupStride = 1024 / 16;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (shared_address(corner) & 0x3FFFF) / 16 | kGroupStride << 16 | kGroupStride << 32 |
         kSwizzle128;
}

#define SEAMCHECK_SUMS(c) \
  "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
#define SEAMCHECK_WGMMA(type)                                                                  \
  asm volatile(                                                                                \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                              \
      " "                                                                                      \
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, " \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "                     \
      "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"                                               \
      : SEAMCHECK_SUMS(c[0]), SEAMCHECK_SUMS(c[1]), SEAMCHECK_SUMS(c[2]), SEAMCHECK_SUMS(c[3]) \
      : "r"(a.bits[0]), "r"(a.bits[1]), "r"(a.bits[2]), "r"(a.bits[3]), "l"(b),                \
        "n"(int{kRowsAreDepth}))

// Starts c (64 x 64) += a (64 x 16) b.
template <class T, bool kRowsAreDepth>
__device__ __forceinline__ void start_product(Strip& c, const FragmentA& a, uint64_t b) {
  if constexpr (std::is_same_v<T, fp16>) {
    SEAMCHECK_WGMMA("f16");
  } else {
    SEAMCHECK_WGMMA("bf16");
  }
}

// These keep the compiler from moving work on the registers across a fence or a wait.
__device__ __forceinline__ void pin(Strip& strip) {
#pragma unroll
  for (Accumulator& c : strip) asm volatile("" : SEAMCHECK_SUMS(c)::"memory");
}
__device__ __forceinline__ void pin(StripOperand& strip) {
#pragma unroll
  for (FragmentA& a : strip) {
    asm volatile("" : "+r"(a.bits[0]), "+r"(a.bits[1]), "+r"(a.bits[2]), "+r"(a.bits[3])::"memory");
  }
}

__device__ __forceinline__ void fence_registers() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// The functions are those of WarpEngine, in ../scan.cu.
struct WarpgroupEngine {
  static constexpr bool kAsynchronous = true;

  template <bool kQueries, class T, int kSlices, class Visit>
  __device__ __forceinline__ static void read(ScanStep<T, kSlices>& step,
                                              const Strip (&state)[kSlices], Visit visit) {
    StripOperand left[kSlices];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        left[slice][block] = to_operand<T>(state[slice][block]);
      pin(left[slice]);
    }
    pin(step.to_keys);
    if constexpr (kQueries) pin(step.to_queries);
    fence_registers();
    const auto multiply = [&](Strip& sums, KeyTiles<T, kSlices>& tiles) {
      const uint64_t corner = describe(&tiles);
#pragma unroll
      for (int key = 0; key < kSlices * kBlocks; ++key) {
        const int element = key / kBlocks * kChunk * kSlice + key % kBlocks * 16;
        start_product<T, false>(sums, left[key / kBlocks][key % kBlocks], corner + element / 8);
      }
      commit_products();
    };
    multiply(step.to_keys, step.stage.k);
    if constexpr (kQueries) multiply(step.to_queries, step.stage.q);
#pragma unroll
    for (int key = 0; key < kSlices * kBlocks; ++key) {
      visit(key / kBlocks, key % kBlocks, left[key / kBlocks][key % kBlocks]);
    }
  }

  template <class T, int kSlices>
  __device__ __forceinline__ static void write(Strip (&state)[kSlices], StripOperand& values,
                                               KeyTiles<T, kSlices>& keys) {
    pin(values);
    fence_registers();
    const uint64_t corner = describe(&keys);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        start_product<T, true>(state[slice], values[i],
                               corner + (slice * kChunk + 16 * i) * kSlice / 8);
      }
    }
    commit_products();
  }

  template <int kPending>
  __device__ __forceinline__ static void wait(Strip& result) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
    pin(result);
  }

  __device__ __forceinline__ static void publish_copies() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Only here: settle() fixes a result's place in the program, and prefetch() calls a line to L2.
  __device__ __forceinline__ static void settle(Strip& result) { pin(result); }
  __device__ __forceinline__ static void prefetch(const void* line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
  }
};

}  // namespace

template <class T>
void scan_on_hopper(const Job<T>& job, Goal goal, Context& context) {
  launch_scan<T, 2, WarpgroupEngine>(job, goal, context);
}

template void scan_on_hopper(const Job<bf16>&, Goal, Context&);
template void scan_on_hopper(const Job<fp16>&, Goal, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
