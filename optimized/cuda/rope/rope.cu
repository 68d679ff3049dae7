// A thread takes two runs of channels in a few heads of one token, so that it holds whole pairs and
// its heads share their sines. It starts all of its loads before it works out the angles.
#undef NDEBUG  // As in read_offsets.cu.
#include <cassert>

#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/rotation.cuh"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/rope/rope.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHeads = 4;
constexpr int kVector = 8;

// Runs have kWidth channels. Under kInterleaved both channels of a pair lie in the same run.
template <int kWidth, bool kInterleaved>
struct Runs {
  using Bits = std::conditional_t<kWidth == 1, uint16_t, uint4>;

  int32_t columns[2];
  bool turn;
  int32_t unit;

  // Units that turn come first, and each of the others copies two runs, or the same one twice.
  __device__ __forceinline__ Runs(const Rope& rope, int32_t unit) : unit(unit) {
    const int32_t channel = unit * kWidth;
    turn = channel < rope.pairs;
    if (turn) {
      const bool neighbours = kWidth == 1 && rope.adjacent;
      columns[0] = rope.first_channel + (neighbours ? 2 * channel : channel);
      columns[1] = columns[0] + (neighbours ? 1 : rope.pairs);
      return;
    }
    const int32_t others = rope.x.dim - 2 * rope.pairs;
    columns[0] = channel - rope.pairs;
    columns[1] = min(columns[0] + ceil_div(others, 2 * kWidth) * kWidth, others - kWidth);
    for (int32_t& column : columns) column += column < rope.first_channel ? 0 : 2 * rope.pairs;
  }

  // Which pair the thread's i-th is, and where its channels lie among the 2 * kWidth values.
  __device__ __forceinline__ int32_t pair(const Rope& rope, int i) const {
    if constexpr (!kInterleaved) return unit * kWidth + i;
    return (unit * kWidth + (2 * i < kWidth ? 0 : rope.pairs - kWidth)) / 2 + i;
  }
  __device__ __forceinline__ static constexpr int place(int i, int side) {
    return kInterleaved ? 2 * i + side : side * kWidth + i;
  }
};

__device__ __forceinline__ float2 rotation_of(const Rope& rope, const Piece& piece, int32_t row,
                                              int32_t pair) {
  int32_t position = piece.position(row);
  if (rope.positions.present()) {
    const int32_t column = rope.axis == nullptr ? 0 : rope.axis[pair];
    assert(column >= 0 && column < rope.positions.dim &&
           "seamcheck: axis names a column that positions lacks");
    position = row_of<int32_t>(rope.positions, piece, row, 0)[column];
  }
  const float2 rotation = rotation_by(position * static_cast<double>(rope.inv_freq[pair]));
  return {rotation.x * rope.factor, rotation.y * (rope.inverse ? -rope.factor : rope.factor)};
}

template <class T, int kWidth, bool kInterleaved>
__global__ void __launch_bounds__(kThreads, 6)
    turn_pairs(const __grid_constant__ Rope rope, uint32_t units, uint32_t threads_per_row) {
  using Bits = typename Runs<kWidth, kInterleaved>::Bits;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto flat_row = static_cast<int64_t>(index / threads_per_row);
  if (flat_row >= held_rows(rope.pieces)) return;
  const auto within_row = static_cast<uint32_t>(index - flat_row * threads_per_row);
  const int32_t first_head = within_row / units * kHeads;
  const Runs<kWidth, kInterleaved> runs(rope, within_row % units);
  const TablePlace place = find_row(rope.pieces, flat_row);
  const Piece piece = rope.pieces.device[place.entry];
  const auto for_each_run = [&](const View& view, auto body) {
    T* first = row_of<T>(view, piece, place.row, first_head);
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) {
      if (first_head + i / 2 >= view.heads) break;
      body(i / 2, i % 2,
           *reinterpret_cast<Bits*>(first + i / 2 * view.head_stride + runs.columns[i % 2]));
    }
  };

  struct Elements {
    T values[2 * kWidth];
  };
  struct TwoRuns {
    Bits runs[2];
  } held[kHeads] = {};
  for_each_run(rope.x, [&](int head, int run, const Bits& x) { held[head].runs[run] = x; });
  if (runs.turn) {
    float2 rotations[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      rotations[i] = rotation_of(rope, piece, place.row, runs.pair(rope, i));
    }
#pragma unroll
    for (TwoRuns& head : held) {
      auto elements = bits_as<Elements>(head);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        T& first = elements.values[runs.place(i, 0)];
        T& second = elements.values[runs.place(i, 1)];
        const float2 pair{to_float(first), to_float(second)};
        first = from_float<T>(pair.x * rotations[i].x - pair.y * rotations[i].y);
        second = from_float<T>(pair.y * rotations[i].x + pair.x * rotations[i].y);
      }
      head = bits_as<TwoRuns>(elements);
    }
  }
  for_each_run(rope.y, [&](int head, int run, Bits& y) { y = held[head].runs[run]; });
}

}  // namespace

void rope(const Rope& arguments, Context& context) {
  const bool aligned = (arguments.first_channel | arguments.pairs) % kVector == 0;
  const uint32_t units = ceil_div(arguments.x.dim, 2 * (aligned ? kVector : 1));
  const uint32_t threads_per_row = units * ceil_div(arguments.x.heads, kHeads);
  const Grid grid{ceil_div(int64_t{arguments.pieces.rows} * threads_per_row, kThreads), kThreads};
  dispatch_dtype(arguments.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto wide =
        arguments.adjacent ? turn_pairs<T, kVector, true> : turn_pairs<T, kVector, false>;
    launch(aligned ? wide : turn_pairs<T, 1, false>, grid, context, arguments, units,
           threads_per_row);
  });
}

}  // namespace seamcheck::optimized::cuda
