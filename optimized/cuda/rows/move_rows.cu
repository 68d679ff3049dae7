// All runs together are one stream of units, each the widest access that the views allow, and every
// block takes an equal share of it. So the time depends on the bytes, and not on how they are cut
// into rows and runs. A block first looks up the addresses of its rows.
#include <algorithm>
#include <type_traits>

#include "optimized/cuda/common/dispatch.cuh"
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/rows/rows.hpp"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kUnitsPerThread = 8;
constexpr int kUnitsPerBlock = kThreads * kUnitsPerThread;

// A view with its strides in bytes.
struct Side {
  char* data;
  int64_t batch_stride, token_stride, head_stride;

  __device__ char* row(int64_t batch, int64_t token) const {
    return data + batch * batch_stride + token * token_stride;
  }
};

struct Move {
  Side from, to;
  Table<RowRun> runs;
  int64_t units;
  uint32_t units_per_row, units_per_head;
  uint64_t fill;  // The fill value, repeated.
  bool add;
};

struct alignas(16) RowAddresses {
  const char* from;  // Null for a fill.
  char* to;
};

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Elements {
  T values[kCount];
};

template <class Unit>
__device__ __forceinline__ Unit fill_unit(uint64_t fill, uint32_t column) {
  if constexpr (sizeof(Unit) == 16) {
    return bits_as<Unit>(Elements<uint64_t, 2>{{fill, fill}});
  } else {
    // A misaligned view has units that are narrower than its elements.
    const uint64_t bits = fill >> (column * sizeof(Unit) % 8 * 8);
    Unit unit;
    memcpy(static_cast<void*>(&unit), &bits, sizeof(Unit));
    return unit;
  }
}

template <class Unit>
struct Copy {
  using From = Unit;
  using To = Unit;

  __device__ static To apply(From from, const To* /*old*/, bool /*add*/) { return from; }
};

template <class FromElement, class ToElement, int kCount>
struct Convert {
  using From = Elements<FromElement, kCount>;
  using To = Elements<ToElement, kCount>;

  __device__ static To apply(From from, const To* old, bool add) {
    To to{};
    if (add) to = *old;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float value = to_float(from.values[i]);
      to.values[i] = from_float<ToElement>(add ? to_float(to.values[i]) + value : value);
    }
    return to;
  }
};

// find_row() by a whole warp, which makes 3 trips to memory where one thread would make 13.
__device__ __forceinline__ TablePlace find_row_together(const Table<RowRun>& runs, int32_t row) {
  int32_t low = 0;
  for (int32_t count = runs.count; count > 1;) {
    const int32_t step = ceil_div(count, kWarpSize);
    const int32_t probe = lane_index() * step;
    const bool reached = probe < count && runs.device[low + probe].offset <= row;
    const int32_t passed = (__popc(__ballot_sync(kAllLanes, reached)) - 1) * step;
    low += passed;
    count = min(step, count - passed);
  }
  return {low, row - runs.device[low].offset};
}

template <class Operation>
__global__ void __launch_bounds__(kThreads) move_units(const __grid_constant__ Move move) {
  using From = typename Operation::From;
  using To = typename Operation::To;
  auto* rows = reinterpret_cast<RowAddresses*>(shared_memory());
  const Table<RowRun>& runs = move.runs;

  const int64_t first_unit = int64_t{blockIdx.x} * kUnitsPerBlock;
  const auto first_row = static_cast<int32_t>(first_unit / move.units_per_row);
  const auto skipped = static_cast<uint32_t>(first_unit - int64_t{first_row} * move.units_per_row);
  const auto units = static_cast<uint32_t>(min(move.units - first_unit, int64_t{kUnitsPerBlock}));
  const uint32_t row_count = ceil_div(skipped + units, move.units_per_row);
  const auto record = [&](uint32_t i, const TablePlace& place) {
    const RowRun run = runs.device[place.entry];
    rows[i] = {run.from_row == RowRun::kFill
                   ? nullptr
                   : move.from.row(run.from_batch, run.from_row + place.row * run.from_step),
               move.to.row(run.to_batch, run.to_row + place.row * run.to_step)};
  };
  if (row_count <= 2 * kWarps) {
#pragma unroll 1
    for (uint32_t i = warp_index(); i < row_count; i += kWarps) {
      const TablePlace place = find_row_together(runs, first_row + i);
      if (lane_index() == 0) record(i, place);
    }
  } else {
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < row_count; i += kThreads) {
      record(i, find_row(runs, first_row + i));
    }
  }
  __syncthreads();

  // All loads start before the first store.
  To* targets[kUnitsPerThread] = {};
  To values[kUnitsPerThread];
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const uint32_t unit = i * kThreads + threadIdx.x;
    if (unit >= units) break;
    const RowAddresses row = rows[(skipped + unit) / move.units_per_row];
    const uint32_t within_row = (skipped + unit) % move.units_per_row;
    const uint32_t head = within_row / move.units_per_head;
    const uint32_t column = within_row % move.units_per_head;
    targets[i] = reinterpret_cast<To*>(row.to + head * move.to.head_stride) + column;
    if (row.from == nullptr) {
      values[i] = fill_unit<To>(move.fill, column);
    } else {
      const auto* source = reinterpret_cast<const From*>(row.from + head * move.from.head_stride);
      values[i] = Operation::apply(source[column], targets[i], move.add);
    }
  }
#pragma unroll
  for (int i = 0; i < kUnitsPerThread; ++i) {
    if (targets[i] != nullptr) *targets[i] = values[i];
  }
}

// Axes of one entry get no stride, so that theirs cannot narrow the units.
Side side_of(const View& view, int32_t heads) {
  const int64_t size = size_of(view.dtype);
  return {static_cast<char*>(view.data), view.batch > 1 ? view.batch_stride * size : 0,
          view.tokens > 1 ? view.token_stride * size : 0, heads > 1 ? view.head_stride * size : 0};
}

bool is_aligned(const Side& side, int64_t bytes) {
  return (reinterpret_cast<std::uintptr_t>(side.data) | side.batch_stride | side.token_stride |
          side.head_stride) %
             bytes ==
         0;
}

uint64_t repeated(uint64_t element, int64_t size) {
  if (size < 8) element &= (uint64_t{1} << (8 * size)) - 1;
  for (; size < 8; size *= 2) element |= element << (8 * size);
  return element;
}

// Queues the move, unless the views are too narrow or misaligned for the operation's units.
template <class Operation>
bool try_move(const MoveRows& arguments, Context& context) {
  constexpr int64_t kUnitBytes = sizeof(typename Operation::To);
  const View& from = arguments.from;
  const View& to = arguments.to;
  const bool dense = to.head_stride == to.dim && (!from.present() || from.head_stride == to.dim);
  const int32_t heads = dense ? 1 : to.heads;
  const int64_t head_bytes = int64_t{to.heads / heads} * to.dim * size_of(to.dtype);

  Move move{side_of(from, heads), side_of(to, heads), arguments.runs};
  if (head_bytes % kUnitBytes != 0 || !is_aligned(move.to, kUnitBytes) ||
      !is_aligned(move.from, sizeof(typename Operation::From))) {
    return false;
  }
  const int64_t units_per_row = head_bytes / kUnitBytes * heads;
  if (units_per_row > std::numeric_limits<int32_t>::max()) {
    throw Unsupported("the CUDA kernels move rows of up to 2^31 accesses");
  }
  move.units_per_row = static_cast<uint32_t>(units_per_row);
  move.units_per_head = move.units_per_row / heads;
  move.fill = repeated(arguments.fill_bits, size_of(to.dtype));
  move.add = arguments.add;
  move.units = units_per_row * move.runs.rows;
  const std::size_t rows_per_block = kUnitsPerBlock / units_per_row + 2;
  launch(move_units<Operation>,
         {ceil_div(move.units, kUnitsPerBlock), kThreads, rows_per_block * sizeof(RowAddresses)},
         context, move);
  return true;
}

template <class... Operations>
void move_with_first_that_fits(const MoveRows& arguments, Context& context) {
  if (!(try_move<Operations>(arguments, context) || ...)) {
    throw InvalidInput("a tensor to convert or add is not aligned to its elements");
  }
}

template <class From, class To>
void convert(const MoveRows& arguments, Context& context) {
  move_with_first_that_fits<Convert<From, To, 4>, Convert<From, To, 1>>(arguments, context);
}

}  // namespace

void move_rows(const MoveRows& arguments, Context& context) {
  if (arguments.runs.rows == 0 || arguments.to.heads == 0 || arguments.to.dim == 0) return;
  const DType to = arguments.to.dtype;
  const DType from = arguments.from.present() ? arguments.from.dtype : to;
  if (from == to && !arguments.add) {
    move_with_first_that_fits<Copy<uint4>, Copy<uint2>, Copy<uint32_t>, Copy<uint16_t>,
                              Copy<uint8_t>>(arguments, context);
  } else if (from == DType::fp32 && to == DType::fp32) {
    convert<float, float>(arguments, context);
  } else if (to == DType::fp32) {
    dispatch_dtype(from, [&](auto type) { convert<decltype(type), float>(arguments, context); });
  } else if (from == DType::fp32) {
    dispatch_dtype(to, [&](auto type) { convert<float, decltype(type)>(arguments, context); });
  } else {
    throw Unsupported("rows convert only to and from fp32");
  }
}

}  // namespace seamcheck::optimized::cuda
