// Matrices that only these kernels see are stored as they lie in registers: in 16 x 16 blocks, each
// of four 8 x 8 matrices. A warp writes whole cache lines, a copy to shared memory is linear, and
// reading a block in any role meets no bank conflict.
#pragma once

#include "optimized/cuda/common/tile.cuh"
#include "optimized/cuda/gdn/ptx.cuh"

namespace seamcheck::optimized::cuda::gdn {

template <class T>
struct alignas(16) Block {
  uint32_t pairs[4][kWarpSize];  // In the order of FragmentA.
};

template <class T>
__device__ __forceinline__ void store_block(Block<T>& block, const FragmentA& fragment) {
#pragma unroll
  for (int i = 0; i < 4; ++i) block.pairs[i][lane_index()] = fragment.bits[i];
}

// The row that this lane names to ldmatrix. Crossing swaps the two matrices off the diagonal.
template <bool kCrossed, class T>
__device__ __forceinline__ const void* matrix_row(const Block<T>& block) {
  const int lane = lane_index();
  const int row = kCrossed ? (lane & 7) | (lane & 8) * 2 | (lane & 16) / 2 : lane;
  return reinterpret_cast<const uint4*>(&block) + row;
}

// As for tiles, the letters name the block's rows and then its columns.
template <class T>
__device__ __forceinline__ FragmentA load_a_mk(const Block<T>& block) {
  FragmentA a;
  load_matrices(a.bits, matrix_row<false>(block));
  return a;
}
template <class T>
__device__ __forceinline__ FragmentA load_a_km(const Block<T>& block) {
  FragmentA a;
  load_matrices_transposed(a.bits, matrix_row<true>(block));
  return a;
}
template <class T>
__device__ __forceinline__ FragmentB load_b_nk(const Block<T>& block) {
  FragmentB b;
  load_matrices(b.bits, matrix_row<true>(block));
  return b;
}
template <class T>
__device__ __forceinline__ FragmentB load_b_kn(const Block<T>& block) {
  FragmentB b;
  load_matrices_transposed(b.bits, matrix_row<false>(block));
  return b;
}

// The transpose of a left operand is a right operand, in the same lanes.
__device__ __forceinline__ FragmentB transposed(const FragmentA& a) {
  return {{a.bits[0], a.bits[2], a.bits[1], a.bits[3]}};
}

// Transposes it across the lanes, so that it stays a left operand.
__device__ __forceinline__ FragmentA flipped(const FragmentA& a) {
  return {{transpose_matrix(a.bits[0]), transpose_matrix(a.bits[2]), transpose_matrix(a.bits[1]),
           transpose_matrix(a.bits[3])}};
}

template <class T>
__device__ __forceinline__ Accumulator to_accumulator(const FragmentA& a) {
  Accumulator c;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(a.bits[i]);
    c[2 * i] = pair.x;
    c[2 * i + 1] = pair.y;
  }
  return c;
}

// Multiplies element i by factor(i).
template <class Factor>
__device__ __forceinline__ Accumulator scaled(Accumulator c, Factor factor) {
#pragma unroll
  for (int i = 0; i < 8; ++i) c[i] *= factor(i);
  return c;
}
__device__ __forceinline__ Accumulator operator*(const Accumulator& c, float factor) {
  return scaled(c, [=](int) { return factor; });
}
__device__ __forceinline__ Accumulator operator+(Accumulator a, const Accumulator& b) {
#pragma unroll
  for (int i = 0; i < 8; ++i) a[i] += b[i];
  return a;
}

// Each takes 16 factors.
__device__ __forceinline__ Accumulator scale_rows(const Accumulator& c, const float* factors) {
  return scaled(c, [=](int i) { return factors[Accumulator::row(i)]; });
}
__device__ __forceinline__ Accumulator scale_columns(const Accumulator& c, const float* factors) {
  const auto* pairs = reinterpret_cast<const float2*>(factors) + lane_index() % 4;
  const float2 halves[2] = {pairs[0], pairs[4]};
  return scaled(c, [&](int i) { return i % 2 == 0 ? halves[i / 4].x : halves[i / 4].y; });
}

// The whole block of threads starts to copy an object to shared memory.
template <int kThreads, class Object>
__device__ __forceinline__ void copy_async(Object& to, const Object& from) {
  static_assert(alignof(Object) % 16 == 0);
  constexpr int kVectors = sizeof(Object) / 16;
#pragma unroll
  for (int first = 0; first < kVectors; first += kThreads) {
    if (first + kThreads > kVectors && first + threadIdx.x >= kVectors) break;
    copy_async_16(reinterpret_cast<uint4*>(&to) + threadIdx.x + first,
                  reinterpret_cast<const uint4*>(&from) + threadIdx.x + first, true);
  }
}

// These write what lies within `rows` and `columns`, a multiple of 8. The whole warp calls.
template <class T>
__device__ __forceinline__ void store_rows(T* corner, int64_t stride, int rows, int columns,
                                           const FragmentA& a) {
  // Neighbouring lanes trade pairs, so that each holds four neighbouring columns.
  const bool odd = lane_index() % 2 != 0;
  const int column = (lane_index() & 2) * 2 + (odd ? 8 : 0);
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int row = Accumulator::row(2 * slot);
    const uint32_t low = a.bits[slot];
    const uint32_t high = a.bits[slot + 2];
    const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
    auto* to = reinterpret_cast<uint2*>(corner + row * stride + column);
    if (row < rows && column < columns) *to = uint2{odd ? traded : low, odd ? high : traded};
  }
}
template <class To>
__device__ __forceinline__ void store_rows(To* corner, int64_t stride, int rows, int columns,
                                           const Accumulator& c) {
  if constexpr (sizeof(To) == 2) {
    store_rows(corner, stride, rows, columns, to_operand<To>(c));
  } else {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      if (Accumulator::row(i) >= rows || Accumulator::column(i) >= columns) continue;
      To* to = corner + Accumulator::row(i) * stride + Accumulator::column(i);
      *reinterpret_cast<float2*>(to) = {c[i], c[i + 1]};
    }
  }
}

// Calls use(step) for each step, after the copies that fetch(step) started have landed for the
// whole block. Step s may use buffer s % kStages.
template <int kStages, class Fetch, class Use>
__device__ __forceinline__ void run_pipeline(int steps, Fetch fetch, Use use) {
#pragma unroll 1
  for (int step = 1 - kStages; step < steps; ++step) {
    wait_copies<kStages - 2>();
    __syncthreads();
    if (step + kStages - 1 < steps) fetch(step + kStages - 1);
    commit_copies();
    if (step >= 0) use(step);
  }
}

}  // namespace seamcheck::optimized::cuda::gdn
