// Tiles of 16-bit elements in shared memory, and the warp-level products over them.
//
// Products work in 16 x 16 fragments. An operand is named by how its tile is stored: in
// C (m x n) += A (m x k) B (k x n), load_b_nk() reads a tile whose rows are n, as the keys are in
// Q K^T, and load_b_kn() one whose rows are k, as the values are in P V.
#pragma once

#include <cstdint>

#include "optimized/cuda/common/numbers.cuh"

namespace seamcheck::optimized::cuda {

// Eight rows of one column must fall in different banks. Wide tiles permute each row's 16-byte
// chunks for that; narrow ones pad their rows.
template <class T, int kColumns>
struct Tile {
  static_assert(sizeof(T) == 2 && kColumns % 16 == 0);
  static constexpr bool kSwizzled = kColumns % 64 == 0;
  static constexpr int kStride = kSwizzled ? kColumns : kColumns + 8;

  T* data;  // Aligned to 16 bytes.

  SEAMCHECK_HOST_DEVICE static constexpr int bytes(int rows) { return rows * kStride * 2; }

  // The part from `row` on, a multiple of 8.
  __device__ __forceinline__ Tile from_row(int row) const { return {data + row * kStride}; }

  // The elements of an aligned group of 8 columns are neighbours.
  __device__ __forceinline__ T* at(int row, int column) const {
    return data + row * kStride + (kSwizzled ? column ^ (row % 8 * 8) : column);
  }

  // at(row + lane_row, column + lane_column) for a fragment's corner and a place within it. In
  // this form a lane's part is computed once, and constant corners become immediate offsets.
  __device__ __forceinline__ T* at(int row, int column, int lane_row, int lane_column) const {
    if constexpr (kSwizzled) {
      const int within = lane_row * kStride + (((column & 48) | lane_column) ^ (lane_row % 8 * 8));
      return data + within + (row * kStride + (column & ~63));
    } else {
      return data + (lane_row * kStride + lane_column) + (row * kStride + column);
    }
  }
};

// Hands out the block's shared memory in order.
class SharedArena {
 public:
  template <class T>
  __device__ __forceinline__ T* take(int count) {
    T* start = reinterpret_cast<T*>(shared_memory() + used_);
    used_ += ceil_div(count * static_cast<int>(sizeof(T)), 16) * 16;
    return start;
  }
  template <class T, int kColumns>
  __device__ __forceinline__ Tile<T, kColumns> tile(int rows) {
    return {take<T>(rows * Tile<T, kColumns>::kStride)};
  }

 private:
  int used_ = 0;
};

// Threads 0 .. kThreads - 1 start to copy `kRows` rows, where source(r) is the start of row r, or
// null. Null rows and the columns from `columns` on become 0. `thread` is the caller's number.
template <int kRows, int kThreads, class T, int kColumns, class Source>
__device__ __forceinline__ void gather_tile_async(Tile<T, kColumns> tile, int columns, int thread,
                                                  Source source) {
  constexpr int kLanesPerRow = kColumns % 64 == 0 ? 8 : 2;
  constexpr int kRowsPerPass = kThreads / kLanesPerRow;
  const int lane_column = thread % kLanesPerRow * 8;
#pragma unroll
  for (int pass = 0; pass < ceil_div(kRows, kRowsPerPass); ++pass) {
    const int row = pass * kRowsPerPass + thread / kLanesPerRow;
    if (kRows % kRowsPerPass != 0 && row >= kRows) break;
    const T* from = source(row);
#pragma unroll
    for (int column = 0; column < kColumns; column += kLanesPerRow * 8) {
      copy_async_16(tile.at(row, lane_column) + column, from + lane_column + column,
                    from != nullptr && lane_column + column < columns);
    }
  }
}

// Evenly spaced rows in global memory, each aligned to 16 bytes.
template <class T>
struct Rows {
  const T* first;
  int64_t stride;
  int count;    // May be negative, or more than a tile holds.
  int columns;  // A multiple of 8.
};

// Copies one tile of `kRows` rows after another, with threads 0 .. kThreads - 1. What the rows lack
// becomes 0.
template <class T, int kRows, int kColumns, int kThreads>
class TileLoader {
 public:
  __device__ __forceinline__ explicit TileLoader(const Rows<T>& rows)
      : from_(rows.first + lane_row() * rows.stride + lane_column()),
        stride_(rows.stride),
        rows_left_(rows.count - lane_row()),
        columns_(rows.columns) {}

  __device__ __forceinline__ void load_next_async(Tile<T, kColumns> tile) {
    T* to = tile.at(lane_row(), lane_column());
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsPerPass) {
      if (kRows % kRowsPerPass != 0 && row + lane_row() >= kRows) break;
#pragma unroll
      for (int column = 0; column < kColumns; column += kLanesPerRow * 8) {
        copy_async_16(to + row * tile.kStride + column, from_ + column,
                      row < rows_left_ && lane_column() < columns_ - column);
      }
      from_ += (kRows - row < kRowsPerPass ? kRows - row : kRowsPerPass) * stride_;
    }
    rows_left_ -= kRows;
  }

 private:
  static constexpr int kLanesPerRow = kColumns % 64 == 0 ? 8 : 2;
  static constexpr int kRowsPerPass = kThreads / kLanesPerRow;
  static_assert(kRowsPerPass % 8 == 0);

  __device__ __forceinline__ static int lane_row() { return threadIdx.x / kLanesPerRow; }
  __device__ __forceinline__ static int lane_column() { return threadIdx.x % kLanesPerRow * 8; }

  const T* from_;
  int64_t stride_;
  int rows_left_;
  int columns_;
};

template <int kRows, int kThreads, class T, int kColumns>
__device__ __forceinline__ void load_tile_async(Tile<T, kColumns> tile, const Rows<T>& rows) {
  TileLoader<T, kRows, kColumns, kThreads>(rows).load_next_async(tile);
}

struct FragmentA {
  uint32_t bits[4];
};
struct FragmentB {
  uint32_t bits[4];  // Two for each half of the columns.
};

// A lane holds 8 of the 16 x 16 sums: in two rows, 8 apart, two pairs of neighbouring columns.
// The four lanes of an aligned group share their rows.
struct Accumulator {
  float halves[2][4] = {};

  __device__ __forceinline__ float& operator[](int i) { return halves[i / 4][i % 4]; }
  __device__ __forceinline__ float operator[](int i) const { return halves[i / 4][i % 4]; }

  // Which of the lane's two rows holds element i.
  SEAMCHECK_HOST_DEVICE static constexpr int row_slot(int i) { return i / 2 % 2; }
  __device__ __forceinline__ static int row(int i) { return lane_index() / 4 + row_slot(i) * 8; }
  __device__ __forceinline__ static int column(int i) {
    return lane_index() % 4 * 2 + (i / 4 * 8 + i % 2);
  }
};

// The corners (m, k, n) of fragments are multiples of 16.
template <class T, int kColumns>
__device__ __forceinline__ FragmentA load_a_mk(Tile<T, kColumns> tile, int m, int k) {
  FragmentA a;
  load_matrices(a.bits, tile.at(m, k, lane_index() % 16, lane_index() / 16 * 8));
  return a;
}
template <class T, int kColumns>
__device__ __forceinline__ FragmentA load_a_km(Tile<T, kColumns> tile, int k, int m) {
  const int lane = lane_index();
  FragmentA a;
  load_matrices_transposed(a.bits, tile.at(k, m, lane % 8 + lane / 16 * 8, lane & 8));
  return a;
}
template <class T, int kColumns>
__device__ __forceinline__ FragmentB load_b_nk(Tile<T, kColumns> tile, int n, int k) {
  const int lane = lane_index();
  FragmentB b;
  load_matrices(b.bits, tile.at(n, k, lane % 8 + lane / 16 * 8, lane & 8));
  return b;
}
template <class T, int kColumns>
__device__ __forceinline__ FragmentB load_b_kn(Tile<T, kColumns> tile, int k, int n) {
  FragmentB b;
  load_matrices_transposed(b.bits, tile.at(k, n, lane_index() % 16, lane_index() / 16 * 8));
  return b;
}

// c += a b.
template <class T>
__device__ __forceinline__ void multiply_add(Accumulator& c, const FragmentA& a,
                                             const FragmentB& b) {
  mma_16x8x16<T>(c.halves[0], a.bits, b.bits[0], b.bits[1]);
  mma_16x8x16<T>(c.halves[1], a.bits, b.bits[2], b.bits[3]);
}

// Rounds a result, to be the left operand of the next product.
template <class T>
__device__ __forceinline__ FragmentA to_operand(const Accumulator& c) {
  return {{pack<T>(c[0], c[1]), pack<T>(c[2], c[3]), pack<T>(c[4], c[5]), pack<T>(c[6], c[7])}};
}

template <class T, int kColumns>
__device__ __forceinline__ void store_fragment(Tile<T, kColumns> tile, int row, int column,
                                               const Accumulator& c) {
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    T* to = tile.at(row, column, Accumulator::row(i), Accumulator::column(i));
    *reinterpret_cast<uint32_t*>(to) = pack<T>(c[i], c[i + 1]);
  }
}

// c += A B^T, over all columns of the two tiles, from their first rows.
template <int kM, int kN, class T, int kColumns>
__device__ __forceinline__ void multiply_transposed(Accumulator (&c)[kM][kN], Tile<T, kColumns> a,
                                                    Tile<T, kColumns> b) {
#pragma unroll
  for (int k = 0; k < kColumns; k += 16) {
    FragmentA left[kM];
#pragma unroll
    for (int m = 0; m < kM; ++m) left[m] = load_a_mk(a, m * 16, k);
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      const FragmentB right = load_b_nk(b, n * 16, k);
#pragma unroll
      for (int m = 0; m < kM; ++m) multiply_add<T>(c[m][n], left[m], right);
    }
  }
}

// c += A B, where A is an earlier result and B starts at the tile's corner.
template <int kM, int kN, int kK, class T, int kColumns>
__device__ __forceinline__ void multiply_result(Accumulator (&c)[kM][kN],
                                                const Accumulator (&a)[kM][kK],
                                                Tile<T, kColumns> b) {
#pragma unroll
  for (int k = 0; k < kK; ++k) {
    FragmentA left[kM];
#pragma unroll
    for (int m = 0; m < kM; ++m) left[m] = to_operand<T>(a[m][k]);
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      const FragmentB right = load_b_kn(b, k * 16, n * 16);
#pragma unroll
      for (int m = 0; m < kM; ++m) multiply_add<T>(c[m][n], left[m], right);
    }
  }
}

}  // namespace seamcheck::optimized::cuda
