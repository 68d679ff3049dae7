// A chunk's tiles in shared memory: their copies, their hand-over, and the products over them.
#pragma once

#include "optimized/cuda/common/hopper/pipeline.cuh"
#include "optimized/cuda/gdn/fused.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

using namespace hopper;

using KeyTile = Panels<kChunk, kDim>;      // Tokens, or a slice of values, by keys.
using SliceTile = Panels<kChunk, kSlice>;  // Tokens by a slice of values, or by tokens.

// A warpgroup's 64 x 64 result, and the same as a left operand.
constexpr int kSums = kChunk / 2;
using Sums = float[kSums];
using Fragments = uint32_t[kBlocks][4];

template <class T>
__device__ __forceinline__ float element_of(const uint32_t (&block)[4], int e) {
  const float2 pair = unpack<T>(block[e / 2]);
  return e % 2 == 0 ? pair.x : pair.y;
}

// The warp's place in its warpgroup. The shuffle tells the compiler that the lanes agree on it.
__device__ __forceinline__ int group_warp() {
  return __shfl_sync(kAllLanes, group_thread() / kWarpSize, 0);
}

// What comes of this is computed in place, and not kept in registers across a loop.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

__device__ __forceinline__ int skipped_rows(const Chunk& chunk) {
  return max(kChunk - chunk.rows(), 0);
}
__device__ __forceinline__ Corner corner_of(const Chunk& chunk, int32_t head) {
  return {-skipped_rows(chunk), chunk.piece.first_row + chunk.first_row, head, chunk.piece.batch};
}

// A tile that lies wholly before its tensor, and so is filled with zeros.
__device__ constexpr Corner corner_of_zeros() { return {-kChunk, 0, 0, 0}; }

// The mask of a pair's first `count` elements.
__device__ __forceinline__ uint32_t first_elements(int count) {
  return __funnelshift_lc(~0U, 0, 16 * max(count, 0));
}

// Step n has buffer n % kStages. Every thread that touches a buffer arrives for itself.
template <int kStages>
class Handover {
 public:
  __device__ __forceinline__ void initialize(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].initialize(writers);
      empty_[stage].initialize(readers);
    }
  }
  __device__ __forceinline__ Barrier& full(uint32_t step) { return full_[step % kStages]; }
  __device__ __forceinline__ void release(uint32_t step) { empty_[step % kStages].arrive(); }

  __device__ __forceinline__ void wait_until_full(uint32_t step) {
    full(step).wait(step / kStages % 2);
  }
  __device__ __forceinline__ void wait_for_room(uint32_t step) {
    empty_[step % kStages].wait((step / kStages + 1) % 2);
  }

  // For a writer of ordinary stores.
  __device__ __forceinline__ void publish(uint32_t step) {
    fence_async_proxy();
    full(step).arrive();
  }
  // For the one thread that starts a step's copies.
  __device__ __forceinline__ Barrier& fill(uint32_t step, uint32_t bytes) {
    wait_for_room(step);
    full(step).arrive_expecting(bytes);
    return full(step);
  }

 private:
  Barrier full_[kStages], empty_[kStages];
};

// One thread posts a block's work, and the others go through it. An item that `is_end()` ends it.
template <class Item, int kStages>
class WorkQueue : public Handover<kStages> {
 public:
  __device__ __forceinline__ Item& operator[](uint32_t number) { return items_[number % kStages]; }

  // Calls body(item, number) for each. A whole warp calls, or one thread.
  template <bool kWholeWarp, class Body>
  __device__ __forceinline__ void for_each(Body body) {
#pragma unroll 1
    for (uint32_t number = 0;; ++number) {
      this->wait_until_full(number);
      const Item& item = (*this)[number];
      if (kWholeWarp ? __any_sync(kAllLanes, item.is_end()) : item.is_end()) return;
      body(item, number);
      this->release(number);
    }
  }

 private:
  Item items_[kStages];
};

// Starts a copy out of shared memory. The corner's row must not be negative.
template <int kRows>
__device__ __forceinline__ void store_tile(const CUtensorMap& map, int column, Corner corner,
                                           const Panels<kRows, kSlice>& from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];" ::
          "l"(&map),
      "r"(column), "r"(corner.row), "r"(corner.first_token), "r"(corner.head), "r"(corner.batch),
      "r"(shared_address(&from))
      : "memory");
}
// wait_until_bulk_read() in two parts, for a thread that has work to do between them.
__device__ __forceinline__ void commit_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
__device__ __forceinline__ void wait_until_committed_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// A tile as vectors of 8 elements, in the order of their addresses.
constexpr int kVectorsPerLine = kLineBytes / sizeof(uint4);
constexpr int kVectorsPerPanel = kChunk * kVectorsPerLine;
template <int kRows, int kColumns>
__device__ __forceinline__ uint4 vector_at(const Panels<kRows, kColumns>& tile, int index) {
  return reinterpret_cast<const uint4*>(tile.bytes)[index];
}
template <class T, int kColumns>
__device__ __forceinline__ void load_vector(float (&to)[8], const Panels<kChunk, kColumns>& tile,
                                            int index) {
  load_8(to, reinterpret_cast<const T*>(tile.bytes) + 8 * index);
}
__device__ __forceinline__ int column_of_vector(int index) {
  return (index ^ index / kVectorsPerLine) % kVectorsPerLine * 8;
}

// The scans hold values by tokens, so a warp's rows are 16 of a tile's columns.
__device__ __forceinline__ int transposed_offset(int block) {
  const int lane = lane_index();
  const int vector = group_thread() / kWarpSize * 2 + lane / 8 % 2;
  return (16 * block + lane / 16 * 8 + lane % 8) * kLineBytes + (vector ^ lane % 8) * 16;
}
__device__ __forceinline__ void load_transposed(uint32_t (&to)[4], const SliceTile& tile,
                                                int block) {
  load_matrices_transposed(to, tile.bytes + transposed_offset(block));
}
__device__ __forceinline__ void store_transposed(SliceTile& tile, const Fragments& from) {
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(tile.bytes) + transposed_offset(i)),
                 "r"(from[i][0]), "r"(from[i][1]), "r"(from[i][2]), "r"(from[i][3])
                 : "memory");
  }
}

// Where Gates hold a token: a thread's four columns of each block of 16 are neighbours.
__device__ __forceinline__ constexpr int place_of(int token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token % 16 / 8 * 2 + token % 2;
}
__device__ __forceinline__ int place_of_row(int slot, uint32_t thread = threadIdx.x) {
  return place_of(thread % kGroupThreads / kWarpSize * 16 + thread % kWarpSize / 4) + 2 * slot;
}

// Of numbers by token, those of the thread's columns in kCount blocks. The index is that of a sum.
template <int kCount = kBlocks>
class ByColumn {
 public:
  __device__ __forceinline__ explicit ByColumn(const float* by_token, int first_block = 0) {
    const float4* own = reinterpret_cast<const float4*>(by_token) + lane_index() % 4;
#pragma unroll
    for (int block = 0; block < kCount; ++block) quads_[block] = own[4 * (first_block + block)];
  }
  __device__ __forceinline__ float operator[](int i) const {
    const float4& quad = quads_[i / 8];
    if (i % 8 < 4) return i % 2 == 0 ? quad.x : quad.y;
    return i % 2 == 0 ? quad.z : quad.w;
  }

 private:
  float4 quads_[kCount];
};

// The same for the thread's two rows.
class ByRow {
 public:
  __device__ __forceinline__ explicit ByRow(const float* by_token)
      : values_{by_token[place_of_row(0)], by_token[place_of_row(1)]} {}
  __device__ __forceinline__ float operator[](int i) const { return values_[slot_of(i)]; }

 private:
  float values_[2];
};

// The row that this lane names to ldmatrix or stmatrix, for a block of the warp's own rows.
__device__ __forceinline__ int block_offset(int block, uint32_t thread = threadIdx.x) {
  const int lane = thread % kWarpSize;
  const int row = thread % kGroupThreads / kWarpSize * 16 + lane % 16;
  return (row * kLineBytes + (lane / 16 ^ lane % 8) * 16) ^ block * 32;
}

// A product sums over the rows of its right operand's tile, or over its columns.
constexpr bool kOverRows = true;
constexpr bool kOverColumns = false;

// After begin_product(), starts sums = a b, or adds it, with `a` in registers.
template <class T, bool kOver, int kCount, int kDepth, int kRows, int kColumns>
__device__ __forceinline__ void queue_product(float (&sums)[kCount], uint32_t (&a)[kDepth][4],
                                              const Panels<kRows, kColumns>& b, bool adds) {
  const auto right = b.template operand<kOver>(0, 0);
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    const uint32_t offset = kOver == kOverRows ? b.offset(16 * k, 0) : b.offset(0, 16 * k);
    wgmma<T>(sums, a[k], moved(right, offset), adds || k > 0);
  }
  end_product();
}
template <class T, bool kOver, class Result, class Left, class Right>
__device__ __forceinline__ void start_product(Result& sums, Left& a, const Right& b, bool adds) {
  begin_product();
  queue_product<T, kOver>(sums, a, b, adds);
}

// The same if column i of the result takes only the columns of `a` up to i. It leaves out the
// quarter of `b` that is 0. The halves of the result go apart, since products on the same sums must
// have one width.
template <class T, bool kOver>
__device__ __forceinline__ void start_triangular_product(Sums& sums, Fragments& a,
                                                         const SliceTile& b, bool adds) {
  auto& halves = reinterpret_cast<float(&)[2][kSums / 2]>(sums);
  const auto right = b.template operand<kOver>(0, 0);
  begin_product();
#pragma unroll
  for (int k = 0; k < kChunk; k += 16) {
#pragma unroll
    for (int n = kChunk / 2; n >= 0; n -= kChunk / 2) {
      if (k >= n + kChunk / 2) continue;
      const uint32_t offset = kOver == kOverRows ? b.offset(k, n) : b.offset(n, k);
      wgmma<T>(halves[2 * n / kChunk], a[k / 16], moved(right, offset), adds || k > 0);
    }
  }
  end_product();
}

// After begin_product(), starts sums = a b^T.
template <class T>
__device__ __forceinline__ void queue_row_products(Sums& sums, const KeyTile& a, const KeyTile& b) {
  const auto left = a.operand<kOverColumns>(0, 0), right = b.operand<kOverColumns>(0, 0);
#pragma unroll
  for (int k = 0; k < kDim; k += 16) {
    wgmma<T>(sums, moved(left, a.offset(0, k)), moved(right, b.offset(0, k)), k > 0);
  }
  end_product();
}

// Starts sums = a b, or adds it, with `a` in shared memory and a depth of 64.
template <class T, int kCount, bool kOverA, bool kOverB>
__device__ __forceinline__ void start_product(float (&sums)[kCount], Operand<kOverA> a,
                                              Operand<kOverB> b, bool adds) {
  begin_product();
#pragma unroll
  for (int k = 0; k < kChunk; k += 16) {
    wgmma<T>(sums, moved(a, k * (kOverA == kOverRows ? kLineBytes : sizeof(T))),
             moved(b, k * (kOverB == kOverRows ? kLineBytes : sizeof(T))), adds || k > 0);
  }
  end_product();
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
