// A warpgroup's last steps to a chunk's dq and dk.
#pragma once

#include "optimized/cuda/gdn/hopper/gradient_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

using KeySums = float[kDim / 2];

// Calls body(i, element) for the thread's part of Q or K.
template <class T, class Body>
__device__ __forceinline__ void for_each_element(const KeyTile& x, Body body) {
  const int offset = block_offset(0, fresh_thread_index());
#pragma unroll
  for (int block = 0; block < kDim / 16; ++block) {
    uint32_t pairs[4];
    load_matrices(
        pairs, x.bytes + block / kBlocks * KeyTile::kPanelBytes + (offset ^ block % kBlocks * 32));
#pragma unroll
    for (int e = 0; e < 8; ++e) body(8 * block + e, element_of<T>(pairs, e));
  }
}

// With u = x / n, dx = (du - u (u . du)) / n. Folded norms have given du / n, and left x.
template <class T>
__device__ __forceinline__ void project_gradient(KeySums& gradient, const KeyTile& x,
                                                 const RowSums& inverse) {
  RowSums along = {};
  KeySums u;
  for_each_element<T>(x, [&](int i, float element) {
    u[i] = element;
    along[slot_of(i)] += element * gradient[i];
  });
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    along[slot] = sum_over_lanes<4>(along[slot]);
    if constexpr (kFolds<T>) along[slot] = along[slot] * inverse[slot] * inverse[slot];
  }

#pragma unroll
  for (int i = 0; i < kDim / 2; ++i) {
    gradient[i] -= u[i] * along[slot_of(i)];
    if constexpr (!kFolds<T>) gradient[i] *= inverse[slot_of(i)];
  }
  pin(gradient);
}

template <class T>
__device__ __forceinline__ void store_gradient(const View& view, const Span& span, int chunk,
                                               const KeySums& gradient) {
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int row = row_in_group(slot);
    const bool is_real = row >= span.skipped_rows(chunk);
    T* to = span.at<T>(view, chunk, row, span.key_head) + lane_index() % 4 * 8;
#pragma unroll
    for (int part = 0; part < kDim / 32; ++part) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = 16 * part + 4 * i + 2 * slot;
        words[i] = pack<T>(gradient[first], gradient[first + 1]);
      }
      transpose_in_quads(words);
      if (is_real) *reinterpret_cast<uint4*>(to + 32 * part) = bits_as<uint4>(words);
    }
  }
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
