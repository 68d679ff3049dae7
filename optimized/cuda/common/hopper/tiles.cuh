// Tiles in shared memory, and a warpgroup's products over them.
//
// Of a 64 x N result, a warp holds 16 rows and a thread two, 8 apart. Its sum i lies in the row
// with slot i / 2 % 2, and in column i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "optimized/cuda/common/hopper/card.hpp"
#include "optimized/cuda/common/hopper/ptx.cuh"
#include "optimized/cuda/common/hopper/wgmma.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = kGroupThreads / kWarpSize;
constexpr int kGroupRows = 64;

// The shuffle tells the compiler that a warp agrees on it.
__device__ __forceinline__ int group_index() {
  return __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
}
__device__ __forceinline__ int group_thread() { return threadIdx.x % kGroupThreads; }

__device__ __forceinline__ constexpr int slot_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int row_in_group(int slot) {
  return group_thread() / kWarpSize * 16 + lane_index() / 4 + slot * 8;
}

// A product's columns cannot start within a panel and run on into the next. A tile that is cut in
// such a place uses only `kWidth` columns of each panel.
template <int kRows, int kColumns, int kWidth = kPanelColumns>
struct alignas(1024) Panels {
  static constexpr int kPanelBytes = kRows * kLineBytes;
  static constexpr int kBytes = ceil_div(kColumns, kWidth) * kPanelBytes;

  char bytes[kBytes];

  __device__ __forceinline__ void load(const CUtensorMap& map, Corner corner, Barrier& done) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      copy_panel(shared_address(bytes) + offset(0, column), map, column, corner, done);
    }
  }
  __device__ __forceinline__ static void prefetch(const CUtensorMap& map, Corner corner) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) prefetch_panel(map, column, corner);
  }

  template <bool kSumOverRows>
  __device__ __forceinline__ Operand<kSumOverRows> operand(int row, int column) const {
    return {(shared_address(bytes) + offset(row, column)) / 16 + (kPanelBytes / 16 << 16)};
  }

  // Stores a warpgroup's rounded result, from `first_row` on.
  __device__ __forceinline__ void store(int first_row,
                                        const uint32_t (&fragments)[kColumns / 16][4]) {
    const uint32_t start = shared_address(bytes) + matrix_row(first_row);
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      store_matrices((start ^ k % 4 * 32) + k / 4 * kPanelBytes, fragments[k]);
    }
  }

  // Reads a warpgroup's left operand, from `first_row` on.
  __device__ __forceinline__ void read(int first_row,
                                       uint32_t (&fragments)[kColumns / 16][4]) const {
    const uint32_t start = matrix_row(first_row);
#pragma unroll
    for (int k = 0; k < kColumns / 16; ++k) {
      load_matrices(fragments[k], bytes + (start ^ k % 4 * 32) + k / 4 * kPanelBytes);
    }
  }

  // The 16 bytes that this lane names for the first fragment.
  __device__ __forceinline__ static uint32_t matrix_row(int first_row) {
    const int row = first_row + group_thread() / kWarpSize * 16 + lane_index() % 16;
    return row * kLineBytes + (lane_index() / 16 ^ row % 8) * 16;
  }

  // Before the swizzle.
  __device__ __forceinline__ static constexpr uint32_t offset(uint32_t row, uint32_t column) {
    return column / kWidth * kPanelBytes + row * kLineBytes + column % kWidth * 2;
  }
};

template <bool kSumOverRows>
__device__ __forceinline__ Operand<kSumOverRows> moved(Operand<kSumOverRows> operand,
                                                       uint32_t bytes) {
  return {operand.bits + bytes / 16};
}

// Starts result = A B^T, with the 64 rows of `a` from `first_row` on.
template <class T, int kRowsA, int kRowsB, int kDim, int kWidth>
__device__ __forceinline__ void start_row_products(float (&result)[kRowsB / 2],
                                                   const Panels<kRowsA, kDim, kWidth>& a,
                                                   int first_row, const Panels<kRowsB, kDim>& b) {
  const auto left = a.template operand<false>(first_row, 0);
  const auto right = b.template operand<false>(0, 0);
  begin_product();
#pragma unroll
  for (int k = 0; k < kDim; k += 16) {
    wgmma<T>(result, moved(left, a.offset(0, k)), moved(right, b.offset(0, k)), k > 0);
  }
  end_product();
}

// The same with A in registers.
template <class T, int kRowsB, int kDim>
__device__ __forceinline__ void start_row_products(float (&result)[kRowsB / 2],
                                                   uint32_t (&a)[kDim / 16][4],
                                                   const Panels<kRowsB, kDim>& b) {
  const auto right = b.template operand<false>(0, 0);
  pin(a);
  begin_product();
#pragma unroll
  for (int k = 0; k < kDim; k += 16)
    wgmma<T>(result, a[k / 16], moved(right, b.offset(0, k)), k > 0);
  end_product();
}

// Starts sums += A B, with A in registers.
template <class T, int kRows, int kDim>
__device__ __forceinline__ void start_weighted_sum(float (&sums)[kDim / 2],
                                                   uint32_t (&a)[kRows / 16][4],
                                                   const Panels<kRows, kDim>& b) {
  const auto right = b.template operand<true>(0, 0);
  pin(a);
  pin(sums);
  begin_product();
#pragma unroll
  for (int k = 0; k < kRows; k += 16) wgmma<T>(sums, a[k / 16], moved(right, b.offset(k, 0)), true);
  end_product();
}

// Starts result = A^T B, with the columns of each from the given one on.
template <class T, int kCount, int kRows, int kColumnsA, int kColumnsB, int kWidth>
__device__ __forceinline__ void start_column_products(float (&result)[kCount],
                                                      const Panels<kRows, kColumnsA>& a,
                                                      int a_column,
                                                      const Panels<kRows, kColumnsB, kWidth>& b,
                                                      int b_column) {
  const auto left = a.template operand<true>(0, a_column);
  const auto right = b.template operand<true>(0, b_column);
  begin_product();
#pragma unroll
  for (int k = 0; k < kRows; k += 16) {
    wgmma<T>(result, moved(left, a.offset(k, 0)), moved(right, b.offset(k, 0)), k > 0);
  }
  end_product();
}

// Makes a result the left operand of the next product.
template <class T, int kCount>
__device__ __forceinline__ void round_to_fragments(uint32_t (&to)[kCount / 8][4],
                                                   const float (&from)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) to[i / 8][i / 2 % 4] = pack<T>(from[i], from[i + 1]);
}

// Word w of lane l changes places with word l of lane w, within each group of four lanes.
__device__ __forceinline__ void transpose_in_quads(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & bit) != 0) continue;
      const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? got : words[low];
      words[low + bit] = upper ? words[low + bit] : got;
    }
  }
}

}  // namespace seamcheck::optimized::cuda::hopper
