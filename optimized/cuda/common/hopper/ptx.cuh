// Hopper's barriers and copy engine. Shared memory is named by its 32-bit addresses.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "optimized/cuda/common/ptx.cuh"

namespace seamcheck::optimized::cuda::hopper {

// The block's dynamic shared memory, aligned to the period of the swizzle.
template <class Layout>
__device__ __forceinline__ Layout& shared_as() {
  extern __shared__ __align__(1024) char swizzled_memory[];
  return *reinterpret_cast<Layout*>(swizzled_memory);
}

// A phase ends when its arrivals, and the bytes that they announced, have all come.
class Barrier {
 public:
  __device__ __forceinline__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // On a new barrier, parity 1 counts as ended.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  __device__ __forceinline__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// The hardware's named barriers, for `threads` threads. __syncthreads() has number 0.
__device__ __forceinline__ void named_barrier_sync(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
__device__ __forceinline__ void named_barrier_arrive(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// Lets the tensor cores and the copy engine see this thread's stores to shared memory.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders the copy engine's accesses to global memory with this thread's own.
__device__ __forceinline__ void fence_async_proxy_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// A whole warpgroup changes its registers per thread.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Where a tile starts in a map from map_panels().
struct Corner {
  int32_t row, first_token, head, batch;
};

__device__ __forceinline__ void copy_panel(uint32_t to, const CUtensorMap& map, int column,
                                           Corner corner, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(column), "r"(corner.row), "r"(corner.first_token), "r"(corner.head),
      "r"(corner.batch), "r"(done.address())
      : "memory");
}

// Asks the panel into L2.
__device__ __forceinline__ void prefetch_panel(const CUtensorMap& map, int column, Corner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               "r"(column), "r"(corner.row), "r"(corner.first_token), "r"(corner.head),
               "r"(corner.batch));
}

__device__ __forceinline__ void copy_bytes(void* to, const void* from, uint32_t bytes,
                                           Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address())
      : "memory");
}

// These two start a copy out of shared memory. The second adds floats to what is there.
__device__ __forceinline__ void start_bulk_store(void* to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}
__device__ __forceinline__ void start_bulk_add(void* to, const void* from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
}
// For all that this thread has started. The first must come before the second.
__device__ __forceinline__ void wait_until_bulk_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
__device__ __forceinline__ void wait_until_bulk_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ __forceinline__ void add_atomically(float4* to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

__device__ __forceinline__ void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The inverse of load_matrices().
__device__ __forceinline__ void store_matrices(uint32_t row, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

}  // namespace seamcheck::optimized::cuda::hopper
