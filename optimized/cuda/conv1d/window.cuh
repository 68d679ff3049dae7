// What both passes of the convolution share. A block takes a strip of rows, counted over all
// pieces, and each thread walks down it with its own channels.
//
// The fast kernels hold 8 channels' window in registers, and keep memory busy through a ring of
// rows in shared memory. Each thread has its own ring, so they need no barrier. The plain kernels
// serve every other width and alignment.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "optimized/arguments.hpp"
#include "optimized/cuda/common/tables.cuh"

namespace seamcheck::optimized::cuda::conv {

constexpr int kThreads = 128;
constexpr int kVector = 8;  // Channels of a thread, in the fast kernels.
constexpr int kRingRows = 16;

// How the blocks divide the work. Neighbouring blocks take neighbouring channels.
struct Strips {
  int32_t rows;
  int32_t count;
  int32_t channel_blocks;

  Strips(const ConvForward& arguments, int32_t strip_rows, int32_t channels_per_thread)
      : rows(strip_rows),
        count(ceil_div(arguments.pieces.rows, strip_rows)),
        channel_blocks(ceil_div(arguments.x.dim, kThreads * channels_per_thread)) {}

  int64_t blocks() const { return int64_t{count} * channel_blocks; }
  __device__ int32_t strip() const { return blockIdx.x / channel_blocks; }
  __device__ int32_t column() const { return blockIdx.x % channel_blocks * kThreads + threadIdx.x; }
};

// The rows [begin, end) of one piece.
struct Segment {
  Piece piece;
  int32_t index;
  int32_t begin, end;

  __device__ bool is_in_sequence(int32_t row) const {
    return piece.first_position + row >= 0 && piece.first_position + row < piece.length;
  }
  // The first row of the sequence in the window of row `begin`.
  __device__ int32_t first_needed(int32_t width) const {
    return max(begin - (width - 1), -piece.first_position);
  }
};

template <class Body>
__device__ __forceinline__ void for_each_segment(const Table<Piece>& pieces, const Strips& strips,
                                                 Body body) {
  int32_t row = strips.strip() * strips.rows;
  const int32_t end = row + min(strips.rows, held_rows(pieces) - row);
  for (TablePlace place = find_row(pieces, row); row < end; place = {place.entry + 1, 0}) {
    const Piece piece = pieces.device[place.entry];
    const int32_t count = min(end - row, piece.rows - place.row);
    if (count > 0) body(Segment{piece, place.entry, place.row, place.row + count});
    row += count;
  }
}

// One channel of a piece's rows, continued into its halos.
template <class T>
class Column {
 public:
  // `before` and `after` may be absent if the rows that they would hold are not asked for.
  __device__ Column(const View& before, const View& view, const View& after, const Segment& segment,
                    int32_t channel)
      : before_(before),
        after_(after),
        segment_(segment),
        channel_(channel),
        first_(row_of<T>(view, segment.piece, 0, 0) + channel),
        stride_(view.token_stride) {}

  __device__ __forceinline__ const T* own(int32_t row) const {
    const T* element = first_ + row * stride_;
    __builtin_assume(element != nullptr);
    return element;
  }

  // Null outside the sequence.
  __device__ __forceinline__ const T* at(int32_t row, int32_t width) const {
    const Piece& piece = segment_.piece;
    if (static_cast<uint32_t>(row) < static_cast<uint32_t>(piece.rows)) return own(row);
    if (!segment_.is_in_sequence(row)) return nullptr;
    if (row < 0) return before_.at<T>(segment_.index, row + width - 1, 0) + channel_;
    return after_.at<T>(segment_.index, row - piece.rows, 0) + channel_;
  }

  __device__ __forceinline__ float value(int32_t row, int32_t width) const {
    const T* element = at(row, width);
    return element == nullptr ? 0.0F : to_float(*element);
  }

 private:
  const View& before_;
  const View& after_;
  const Segment& segment_;
  int32_t channel_;
  const T* first_;
  int64_t stride_;
};

// A thread's rows in flight.
template <class T>
class RingBuffer {
 public:
  static constexpr int kBytes = kRingRows * kThreads * kVector * sizeof(T);

  // A block may have several rings, numbered from 0.
  __device__ explicit RingBuffer(int number)
      : first_(reinterpret_cast<T*>(shared_memory() + number * kBytes) + threadIdx.x * kVector) {}

  __device__ __forceinline__ void start_copy(int32_t row, const T* from) const {
    copy_async_16(slot(row), from, from != nullptr);
  }
  __device__ __forceinline__ void read(float (&to)[kVector], int32_t row) const {
    load_8(to, slot(row));
  }

 private:
  __device__ __forceinline__ T* slot(int32_t row) const {
    return first_ + (row & (kRingRows - 1)) * (kThreads * kVector);
  }

  T* first_;
};

// Calls use(row, inner) for each of `rows`, after the copies that fetch(row, inner) started have
// landed. `inner` is a compile-time promise that the row is one of `inner_rows`; it lets most of a
// walk skip the tests for edges, which would cost a third of its instructions.
template <int kWidth, class Fetch, class Use>
__device__ __forceinline__ void stream_rows(RowRange rows, RowRange inner_rows, Fetch fetch,
                                            Use use) {
  constexpr int kAhead = kRingRows - 1;
  const auto prefetch = [&](int32_t row, auto inner) {
    if (inner || row < rows.end) fetch(row, inner);
    commit_copies();
  };
  // Unrolled by its width, a window slides by renaming registers.
  const auto unrolled_step = [&](int32_t first, auto inner) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      prefetch(first + i + kAhead, inner);
      wait_copies<kAhead>();
      if (!inner && first + i >= rows.end) return false;
      use(first + i, inner);
    }
    return true;
  };
#pragma unroll 1
  for (int i = 0; i < kAhead; ++i) prefetch(rows.begin + i, std::false_type{});
  for (int32_t row = rows.begin; unrolled_step(row, std::false_type{});) {
    for (row += kWidth; row >= inner_rows.begin && row + kWidth + kAhead <= inner_rows.end;
         row += kWidth) {
      unrolled_step(row, std::true_type{});
    }
  }
}

// The latest rows of a thread's channels, oldest first.
template <int kWidth>
struct Window {
  float rows[kWidth][kVector] = {};

  // Drops the oldest row, and gives the place of the newest.
  __device__ __forceinline__ auto& slide() {
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
#pragma unroll
      for (int c = 0; c < kVector; ++c) rows[tap][c] = rows[tap + 1][c];
    }
    return rows[kWidth - 1];
  }
};

template <int kWidth>
struct Filter {
  float weight[kWidth][kVector];
  float bias[kVector];

  __device__ Filter(const ConvForward& arguments, int32_t channel) {
#pragma unroll
    for (int c = 0; c < kVector; ++c) {
      bias[c] = arguments.bias == nullptr ? 0.0F : arguments.bias[channel + c];
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) {
        weight[tap][c] = arguments.weight[int64_t{channel + c} * kWidth + tap];
      }
    }
  }

  __device__ __forceinline__ float apply(const Window<kWidth>& x, int c) const {
    float sum = bias[c];
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) sum = fmaf(weight[tap][c], x.rows[tap][c], sum);
    return sum;
  }
};

// The value before the activation, for the plain kernels.
template <class T>
__device__ __forceinline__ float filter_row(const ConvForward& arguments, const Column<T>& x,
                                            int32_t row, int32_t channel) {
  const int32_t width = arguments.width;
  const float* weight = arguments.weight + int64_t{channel} * width;
  float sum = arguments.bias == nullptr ? 0.0F : arguments.bias[channel];
#pragma unroll 1
  for (int32_t tap = 0; tap < width; ++tap) {
    sum = fmaf(weight[tap], x.value(row - width + 1 + tap, width), sum);
  }
  return sum;
}

__device__ __forceinline__ float sigmoid(float x) {
  return fast_reciprocal(1.0F + fast_exp2(x * -kLog2E));
}
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }
__device__ __forceinline__ float silu_slope(float x) {
  const float gate = sigmoid(x);
  return fmaf(x * gate, 1.0F - gate, gate);
}

// Calls body(std::integral_constant<int, W>{}) with the width if a fast kernel serves it and the
// views, and otherwise with 0.
template <class Body>
void dispatch_width(int32_t width, std::initializer_list<View> views, Body&& body) {
  bool aligned = true;
  for (const View& view : views) {
    aligned = aligned && reinterpret_cast<std::uintptr_t>(view.data) % 16 == 0 &&
              (view.dim | view.batch_stride | view.token_stride) % kVector == 0;
  }
  if (aligned && width == 4) return body(std::integral_constant<int, 4>{});
  if (aligned && width == 3) return body(std::integral_constant<int, 3>{});
  if (aligned && width == 2) return body(std::integral_constant<int, 2>{});
  return body(std::integral_constant<int, 0>{});
}

}  // namespace seamcheck::optimized::cuda::conv
