// The running maxima of the ranges' ends from a piece's first query on, and their running minima
// from its last query back, all ascend. So four binary searches give a key's watchers.
#include "optimized/cuda/attention/key_ranges.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kScanWarps = 16;

// For each query. An empty range counts towards neither `highest.end` nor `lowest.begin`.
struct Envelope {
  RowRange* seen;
  RowRange* highest;
  RowRange* lowest;
};

__global__ void __launch_bounds__(kThreads)
    list_ranges(const __grid_constant__ AttentionBackward arguments, RowRange* seen) {
  const int64_t flat_row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (flat_row >= held_rows(arguments.queries)) return;
  const TablePlace place = find_row(arguments.queries, flat_row);
  seen[flat_row] =
      keys_seen(arguments.mask, arguments.key_range, arguments.queries.device[place.entry],
                place.row, arguments.keys.device[place.entry]);
}

// Two blocks for each piece. The second goes backward, and finds maxima of the negated ends. Each
// warp takes a share of the rows: first for its maximum, and then to scan it.
__global__ void __launch_bounds__(kScanWarps* kWarpSize)
    scan_ranges(const Table<Piece> queries, const Envelope envelope) {
  constexpr int32_t kLeast = -INT32_MAX;
  const Piece piece = queries.device[blockIdx.x / 2];
  const bool backward = blockIdx.x % 2 == 1;
  const auto index = [&](int32_t i) { return piece.offset + (backward ? piece.rows - 1 - i : i); };
  const auto read = [&](int32_t i) -> int2 {
    if (i >= piece.rows) return {kLeast, kLeast};
    const RowRange seen = envelope.seen[index(i)];
    const bool empty = seen.begin == seen.end;
    if (backward) return {empty ? kLeast : -seen.begin, -seen.end};
    return {seen.begin, empty ? kLeast : seen.end};
  };
  const auto join = [](int2 a, int2 b) { return int2{max(a.x, b.x), max(a.y, b.y)}; };
  const auto over_lanes = [](int2 own) {
    return int2{__reduce_max_sync(kAllLanes, own.x), __reduce_max_sync(kAllLanes, own.y)};
  };
  const int32_t steps = ceil_div(piece.rows, kScanWarps * kWarpSize);
  const int32_t first = warp_index() * steps * kWarpSize + lane_index();

  int2 most{kLeast, kLeast};
#pragma unroll 4
  for (int32_t step = 0; step < steps; ++step) most = join(most, read(first + step * kWarpSize));
  most = over_lanes(most);
  auto* shares = reinterpret_cast<int2*>(shared_memory());
  if (lane_index() == 0) shares[warp_index()] = most;
  __syncthreads();

  most = lane_index() < warp_index() ? shares[lane_index()] : int2{kLeast, kLeast};
  for (int32_t step = 0; step < steps; ++step) {
    const int32_t i = first + step * kWarpSize;
    most = join(over_lanes(most), read(i));
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      most = join(most, {__shfl_up_sync(kAllLanes, most.x, lanes),
                         __shfl_up_sync(kAllLanes, most.y, lanes)});
    }
    if (i < piece.rows && backward) envelope.lowest[index(i)] = {-most.x, -most.y};
    if (i < piece.rows && !backward) envelope.highest[index(i)] = {most.x, most.y};
  }
}

__global__ void __launch_bounds__(kThreads)
    find_watchers(const Table<Piece> queries, const Table<Piece> keys, const Envelope envelope,
                  Watchers* watchers) {
  const int64_t flat_row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (flat_row >= held_rows(keys)) return;
  const TablePlace key = find_row(keys, flat_row);
  const Piece piece = queries.device[key.entry];
  const auto first_past_key = [&](const RowRange* ranges, int32_t RowRange::*end) {
    return last_index_where(
        piece.rows + 1, [&](int32_t i) { return ranges[piece.offset + i - 1].*end <= key.row; });
  };
  const auto between = [&](const RowRange* ends, const RowRange* begins) {
    const int32_t begin = first_past_key(ends, &RowRange::end);
    return RowRange{begin, max(begin, first_past_key(begins, &RowRange::begin))};
  };
  watchers[flat_row] = {between(envelope.highest, envelope.lowest),
                        between(envelope.lowest, envelope.highest)};
}

}  // namespace

KeyRanges invert_key_ranges(const AttentionBackward& arguments, Context& context) {
  if (!arguments.key_range.present()) return {};
  const Table<Piece>& queries = arguments.queries;
  auto* seen = context.take<RowRange>(queries.rows);
  auto* watchers = context.take<Watchers>(arguments.keys.rows);
  const Context::Scope scope(context);
  const Envelope envelope{seen, context.take<RowRange>(queries.rows),
                          context.take<RowRange>(queries.rows)};
  const auto thread_per_row = [](const Table<Piece>& table) {
    return Grid{ceil_div(int64_t{table.rows}, kThreads), kThreads};
  };
  launch(list_ranges, thread_per_row(queries), context, arguments, seen);
  launch(scan_ranges,
         {int64_t{queries.count} * 2, kScanWarps * kWarpSize, kScanWarps * sizeof(int2)}, context,
         queries, envelope);
  launch(find_watchers, thread_per_row(arguments.keys), context, queries, arguments.keys, envelope,
         watchers);
  return {seen, watchers};
}

}  // namespace seamcheck::optimized::cuda
