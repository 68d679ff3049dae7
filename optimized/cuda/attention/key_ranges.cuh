// Key ranges, which may differ freely from one query to the next.
//
// A block that keeps keys needs the inverse: the queries that see each key. Those need not be
// neighbours, so two ranges enclose them, whose ends ascend with the key. The two are the same
// where the queries' own ranges ascend, as they do under chunked, prefix and block-wise masks.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cuda/common/tables.cuh"

namespace seamcheck::optimized::cuda {

// `key_range` may be absent.
__device__ __forceinline__ RowRange keys_seen(const Mask& mask, const View& key_range,
                                              const Piece& queries, int32_t row,
                                              const Piece& keys) {
  const RowRange seen = mask.keys_of(queries, row, keys);
  if (!key_range.present()) return seen;
  const int32_t* ends = row_of<int32_t>(key_range, queries, row, 0);
  return keys_within(seen, keys, ends[0], ends[1]);
}

// What some of a tile's rows see, and what all of them see.
struct Extent {
  RowRange some{INT32_MAX, 0};
  RowRange all{0, INT32_MAX};

  __device__ __forceinline__ void include(RowRange seen) {
    all = {max(all.begin, seen.begin), min(all.end, seen.end)};
    if (seen.begin < seen.end) some = {min(some.begin, seen.begin), max(some.end, seen.end)};
  }

  // The whole warp calls.
  __device__ __forceinline__ static Extent of(const RowRange* ranges, int32_t count) {
    Extent own;
    for (int32_t row = lane_index(); row < count; row += kWarpSize) own.include(ranges[row]);
    const auto least = [](int32_t value) { return __reduce_min_sync(kAllLanes, value); };
    const auto most = [](int32_t value) { return __reduce_max_sync(kAllLanes, value); };
    const int32_t end = most(own.some.end);
    return {{min(least(own.some.begin), end), end}, {most(own.all.begin), least(own.all.end)}};
  }
};

// The queries that may see a key, and those among them that surely do.
struct alignas(16) Watchers {
  RowRange possible, certain;

  __device__ __forceinline__ bool exact() const {
    return possible.begin == possible.end ||
           (possible.begin == certain.begin && possible.end == certain.end);
  }
  // The whole warp calls.
  __device__ __forceinline__ static bool any_inexact(const Watchers* watchers, int32_t count) {
    bool inexact = false;
    for (int32_t row = lane_index(); row < count; row += kWarpSize) {
      inexact |= !watchers[row].exact();
    }
    return __any_sync(kAllLanes, inexact);
  }
};

// Both are indexed by a piece's offset plus a row, and are null without key ranges.
struct KeyRanges {
  const RowRange* seen = nullptr;  // For each query.
  const Watchers* watchers = nullptr;
};

// Takes the result from the context.
KeyRanges invert_key_ranges(const AttentionBackward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
