// What the attention kernels share: the rows of a tile in global memory, and loops over fragments.
#pragma once

#include <algorithm>
#include <cstdint>

#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/common/tile.cuh"

namespace seamcheck::optimized::cuda {

// A block that keeps queries.
constexpr int kQueryWarps = 4;
constexpr int kQueryThreads = kQueryWarps * kWarpSize;

// A block that keeps keys.
constexpr int kOwnKeys = 64;
template <int kDim>
struct KeyShape {
  static constexpr int kFragments = kDim == 256 ? 1 : 2;  // Of 16 keys, for each pair of warps.
  static constexpr int kPairs = kOwnKeys / 16 / kFragments;
  static constexpr int kLoaders = kPairs * kWarpSize;  // The first threads, in the key warps.
  static constexpr int kThreads = 2 * kLoaders;
  static constexpr int kQueries = kDim == 64 ? 64 : 32;  // In each step.
};

// Calls body(T{}, std::integral_constant<int, kDim>{}), with room in kDim for both head sizes.
template <class Arguments, class Body>
void dispatch_attention(const Arguments& arguments, Body&& body) {
  dispatch_dtype(arguments.q.dtype, [&](auto zero) {
    dispatch_head_size(std::max(arguments.q.dim, arguments.v.dim),
                       [&](auto size) { body(zero, size); });
  });
}

// The same with std::bool_constant<kOptions>{} after those. Only kernels with kOptions know of
// softcaps, key ranges and sinks, so the others pay nothing for them.
template <class Arguments, class Body>
void dispatch_options(const Arguments& arguments, bool has_sinks, Body&& body) {
  const bool options = has_sinks || arguments.softcap != 0 || arguments.key_range.present();
  dispatch_attention(arguments, [&](auto zero, auto size) {
    options ? body(zero, size, std::true_type{}) : body(zero, size, std::false_type{});
  });
}

// One head of neighbouring tokens.
struct TokenSpan {
  int32_t batch = 0;
  int32_t first_token = 0;
  int32_t count = 0;
  int32_t head = 0;

  template <class T>
  __device__ __forceinline__ Rows<T> rows(const View& view, int32_t skipped = 0) const {
    return {view.at<T>(batch, first_token + skipped, head), view.token_stride, count - skipped,
            view.dim};
  }
};

// What a row of a tile holds: one head of a row of the piece, or nothing.
struct alignas(8) QueryRow {
  int32_t row = -1;
  int32_t head = 0;

  __device__ __forceinline__ bool present() const { return row >= 0; }
  __device__ __forceinline__ int64_t offset(const View& view, const Piece& piece) const {
    return view.offset(piece.batch, piece.first_row + row, head);
  }
};

// All that the backward pass needs to know of a query's whole softmax.
struct alignas(8) Statistics {
  float lse_log2;  // In base 2.
  float delta;     // o . do
};

SEAMCHECK_HOST_DEVICE inline int64_t statistics_index(int32_t piece_offset, QueryRow query,
                                                      int32_t heads) {
  return (int64_t{piece_offset} + query.row) * heads + query.head;
}

// Calls body(m, n, i) for element i of each fragment.
template <int kM, int kN, class Body>
__device__ __forceinline__ void for_each_element(Accumulator (&)[kM][kN], Body body) {
#pragma unroll
  for (int m = 0; m < kM; ++m) {
#pragma unroll
    for (int n = 0; n < kN; ++n) {
#pragma unroll
      for (int i = 0; i < 8; ++i) body(m, n, i);
    }
  }
}

// Calls body(index, column, half) for each half of each fragment. The lane's four elements lie in
// `column` and the next.
template <int kM, int kN, class Body>
__device__ __forceinline__ void for_each_half(Accumulator (&fragments)[kM][kN], Body body) {
#pragma unroll
  for (int index = 0; index < kM * kN * 2; ++index) {
    const int eighth = index % (kN * 2);
    body(index, eighth * 8 + Accumulator::column(0),
         fragments[index / (kN * 2)][eighth / 2].halves[eighth % 2]);
  }
}

// Calls body(m, slot, row) for each of this lane's rows, in a warp whose rows start at `first`.
template <int kM, class Body>
__device__ __forceinline__ void for_each_row(int first, Body body) {
#pragma unroll
  for (int m = 0; m < kM; ++m) {
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) body(m, slot, first + m * 16 + Accumulator::row(slot * 2));
  }
}

template <class T, int kDim, class Iterator>
__device__ __forceinline__ void load_queries_async(Tile<T, kDim> tile, const View& view,
                                                   const Iterator& iterator) {
  const Piece piece = iterator.queries();
  gather_tile_async<Iterator::kQueries, kQueryThreads>(
      tile, view.dim, threadIdx.x, [&](int row) -> const T* {
        const QueryRow query = iterator.query(row);
        return query.present() ? row_of<T>(view, piece, query.row, query.head) : nullptr;
      });
}

// A row becomes fresh * (new sums) + old * (what it held). Only fp32 rows have an old part.
struct Blend {
  float fresh = 1;
  float old = 0;
};

// Stores this lane's part of one row, as T or fp32.
template <class T, int kN>
__device__ __forceinline__ void store_row(const View& view, int64_t offset,
                                          const Accumulator (&sums)[kN], int slot, Blend blend) {
  const int lane_column = Accumulator::column(0);
  const auto for_each_pair = [&](auto store) {
#pragma unroll
    for (int column = 0; column < kN * 16; column += 8) {
      const float* pair = sums[column / 16].halves[column / 8 % 2] + slot * 2;
      if (column < view.dim) store(column, float2{pair[0] * blend.fresh, pair[1] * blend.fresh});
    }
  };
  if (view.dtype != DType::fp32) {
    T* to = static_cast<T*>(view.data) + offset + lane_column;
    for_each_pair([&](int column, float2 pair) {
      *reinterpret_cast<uint32_t*>(to + column) = pack<T>(pair.x, pair.y);
    });
    return;
  }
  float* to = static_cast<float*>(view.data) + offset + lane_column;
  for_each_pair([&](int column, float2 pair) {
    auto* target = reinterpret_cast<float2*>(to + column);
    const float2 held = blend.old != 0 ? *target : float2{0, 0};
    *target = float2{pair.x + blend.old * held.x, pair.y + blend.old * held.y};
  });
}

}  // namespace seamcheck::optimized::cuda
