// The iterators of dense attention. Each row sees one range of the other side, and the ranges
// ascend, so a tile's first and last rows say which steps to take and which of them need a mask.
// Key ranges need not ascend, and only the iterators with kRanges know of them.
#pragma once

#include "optimized/cuda/attention/key_ranges.cuh"
#include "optimized/cuda/attention/rows.cuh"

namespace seamcheck::optimized::cuda {

struct DensePlan {
  Table<Piece> queries, keys;
  Mask mask;
  int32_t query_heads = 0;
  int32_t key_heads = 0;
  int32_t group_size = 0;
  View key_range;
  KeyRanges inverse;  // For blocks that keep keys.

  template <class Arguments>
  static DensePlan of(const Arguments& arguments) {
    return {arguments.queries,  arguments.keys,    arguments.mask,
            arguments.q.heads,  arguments.k.heads, arguments.q.heads / arguments.k.heads,
            arguments.key_range};
  }
};

// What each of a tile's `kRows` rows sees, for steps of `kColumns` columns.
template <int kRows, int kColumns>
class Band {
 public:
  static constexpr int kSharedBytes = kRows * sizeof(RowRange);

  // The whole block calls, with at least kRows threads. Rows from `rows` on copy the last one.
  template <bool kAscending, class RangeOf>
  __device__ __forceinline__ void measure(SharedArena& arena, int32_t rows, RangeOf range_of) {
    ranges_ = arena.take<RowRange>(kRows);
    const int32_t row = threadIdx.x;
    if (row < kRows) ranges_[row] = range_of(min(row, rows - 1));
    __syncthreads();
    const RowRange first = ranges_[0];
    const RowRange last = ranges_[kRows - 1];
    const Extent extent = kAscending ? Extent{{first.begin, last.end}, {last.begin, first.end}}
                                     : Extent::of(ranges_, kRows);
    begin_ = extent.some.begin;
    count_ = extent.some.end - begin_;
    set_open(extent.all);
  }
  // Every row sees these columns, which do not start before begin().
  __device__ __forceinline__ void set_open(RowRange columns) {
    first_open_tile_ = ceil_div(columns.begin - begin_, kColumns);
    end_open_tile_ = (columns.end - begin_) / kColumns;
  }
  __device__ __forceinline__ bool is_open(int32_t tile) const {
    return tile >= first_open_tile_ && tile < end_open_tile_;
  }

  // The columns that any row sees.
  __device__ __forceinline__ int32_t begin() const { return begin_; }
  __device__ __forceinline__ int32_t count() const { return count_; }
  __device__ __forceinline__ int32_t tiles() const { return ceil_div(count_, kColumns); }

  template <int kM, int kN>
  __device__ __forceinline__ void hide(Accumulator (&scores)[kM][kN], int32_t tile, int first_row,
                                       float value) const {
    if (is_open(tile)) return;
    const int32_t lane_column = begin_ + tile * kColumns + Accumulator::column(0);
    for_each_element(scores, [&](int m, int n, int i) {
      const RowRange seen = ranges_[first_row + m * 16 + Accumulator::row(i)];
      const int column = n * 16 + i / 4 * 8 + i % 2;
      const bool hidden = (column < seen.begin - lane_column) | (column >= seen.end - lane_column);
      scores[m][n][i] = hidden ? value : scores[m][n][i];
    });
  }

 private:
  RowRange* ranges_ = nullptr;
  int32_t begin_ = 0;
  int32_t count_ = 0;
  int32_t first_open_tile_ = 0;  // Every row sees all of the open tiles.
  int32_t end_open_tile_ = 0;
};

// A block owns neighbouring queries of one head. Late queries see most, so they start first.
template <int kTileQueries, int kTileKeys, bool kRanges>
class DenseKeyIterator {
 public:
  using Plan = DensePlan;
  static constexpr int kQueries = kTileQueries;
  static constexpr int kKeys = kTileKeys;
  static constexpr int kSharedBytes = Band<kQueries, kKeys>::kSharedBytes;

  static int64_t blocks(const Plan& plan) {
    return int64_t{tile_count(plan.queries, kQueries)} * plan.query_heads;
  }

  __device__ __forceinline__ DenseKeyIterator(const Plan& plan, SharedArena& arena) : plan_(plan) {
    place_ = find_tile(plan.queries, kQueries, (gridDim.x - 1 - blockIdx.x) / plan.query_heads);
    if (idle()) return;
    const Piece own = queries();
    const Piece keys = plan.keys.device[place_.entry];
    band_.template measure<!kRanges>(arena, own.rows - place_.row, [&](int32_t row) {
      return keys_seen(plan.mask, kRanges ? plan.key_range : View{}, own, place_.row + row, keys);
    });
    keys_ = {keys.batch, keys.first_row + band_.begin(), band_.count(), head() / plan.group_size};
  }

  __device__ __forceinline__ const Piece& queries() const {
    return plan_.queries.device[place_.entry];
  }
  __device__ __forceinline__ bool idle() const { return place_.row >= queries().rows; }
  __device__ __forceinline__ int32_t steps() const { return band_.tiles(); }
  __device__ __forceinline__ QueryRow query(int row) const {
    return {place_.row + row < queries().rows ? place_.row + row : -1, head()};
  }
  __device__ __forceinline__ void prepare(int32_t) {}

  template <class T, int kDim>
  __device__ __forceinline__ auto loader(const View& view) const {
    return TileLoader<T, kKeys, kDim, kQueryThreads>(keys_.rows<T>(view));
  }
  template <class Scores>
  __device__ __forceinline__ void hide(Scores& scores, int32_t step, int first_row,
                                       float value) const {
    band_.hide(scores, step, first_row, value);
  }

 private:
  __device__ __forceinline__ int32_t head() const { return blockIdx.x % plan_.query_heads; }

  const Plan& plan_;
  TablePlace place_;
  Band<kQueries, kKeys> band_;
  TokenSpan keys_;
};

// The tiles are the largest whose sums fit in registers.
struct DenseKeyIterators {
  template <int kDim, bool kRanges>
  using Forward = DenseKeyIterator<kDim == 256 ? 64 : 128, 64, kRanges>;
  template <int kDim, bool kRanges>
  using Backward = DenseKeyIterator<kDim == 256 ? 64 : 128, kDim == 64 ? 64 : 32, kRanges>;
};

// A block owns neighbouring keys of one head, and takes each head of the group in turn.
template <int kDim, bool kRanges>
class DenseQueryIterator {
 public:
  using Plan = DensePlan;
  static constexpr int kQueries = KeyShape<kDim>::kQueries;
  static constexpr int kSharedBytes = Band<kOwnKeys, kQueries>::kSharedBytes;

  static int64_t blocks(const Plan& plan) {
    return int64_t{tile_count(plan.keys, kOwnKeys)} * plan.key_heads;
  }

  __device__ __forceinline__ DenseQueryIterator(const Plan& plan, SharedArena& arena)
      : plan_(plan) {
    place_ = find_tile(plan.keys, kOwnKeys, blockIdx.x / plan.key_heads);
    if (idle()) return;
    const Piece own = plan.keys.device[place_.entry];
    const Piece queries = plan.queries.device[place_.entry];
    const bool ranged = kRanges && plan.key_range.present();
    const Watchers* watchers = plan.inverse.watchers + own.offset + place_.row;
    band_.template measure<true>(arena, own.rows - place_.row, [&](int32_t row) {
      return ranged ? watchers[row].possible : plan.mask.queries_of(own, place_.row + row, queries);
    });
    if (ranged) {
      const int32_t rows = min(own.rows - place_.row, kOwnKeys);
      band_.set_open({watchers[rows - 1].certain.begin, watchers[0].certain.end});
      has_gaps_ = Watchers::any_inexact(watchers, rows);
    }
    queries_ = {queries.batch, queries.first_row + band_.begin(), band_.count(),
                keys().head * plan.group_size};
    query_offset_ = queries.offset + band_.begin();
    tile_ = band_.tiles();
    steps_ = tile_ * plan.group_size;
  }

  __device__ __forceinline__ TokenSpan keys() const {
    const Piece& own = plan_.keys.device[place_.entry];
    return {own.batch, own.first_row + place_.row, own.rows - place_.row,
            static_cast<int32_t>(blockIdx.x % plan_.key_heads)};
  }
  __device__ __forceinline__ bool idle() const { return keys().count <= 0; }
  __device__ __forceinline__ int32_t steps() const { return steps_; }
  __device__ __forceinline__ int32_t query_offset() const { return query_offset_; }

  // Tiles descend: under a causal mask all blocks then start on the same queries, and share them
  // in the cache.
  __device__ __forceinline__ void prepare(int32_t) {
    earlier_tile_ = tile_;
    if (--heads_left_ >= 0) return;
    heads_left_ = plan_.group_size - 1;
    --tile_;
  }

  __device__ __forceinline__ QueryRow query(int32_t, int row) const {
    const int32_t seen = tile_ * kQueries + row;
    return {seen < queries_.count ? seen : -1, queries_.head + heads_left_};
  }
  template <class T>
  __device__ __forceinline__ void load_async(Tile<T, kDim> to, const View& view, int32_t) const {
    TokenSpan span = queries_;
    span.head += heads_left_;
    load_tile_async<kQueries, KeyShape<kDim>::kLoaders>(to, span.rows<T>(view, tile_ * kQueries));
  }
  template <class Scores>
  __device__ __forceinline__ void hide(Scores& scores, int32_t, int first_row, float value) const {
    band_.hide(scores, earlier_tile_, first_row, value);
    if (!has_gaps_ || band_.is_open(earlier_tile_)) return;
    for_each_element(scores, [&](int m, int n, int i) {
      const int32_t column = earlier_tile_ * kQueries + n * 16 + Accumulator::column(i);
      const RowRange seen = plan_.inverse.seen[query_offset_ + min(column, queries_.count - 1)];
      const int32_t key = place_.row + first_row + m * 16 + Accumulator::row(i);
      scores[m][n][i] = (key < seen.begin) | (key >= seen.end) ? value : scores[m][n][i];
    });
  }

 private:
  const Plan& plan_;
  TablePlace place_;
  Band<kOwnKeys, kQueries> band_;
  TokenSpan queries_;
  int32_t query_offset_ = 0;
  int32_t steps_ = 0;
  int32_t tile_ = 0;  // Of the step that was prepared last, as is the next.
  int32_t heads_left_ = 0;
  int32_t earlier_tile_ = 0;
  bool has_gaps_ = false;  // Whether the band holds queries that do not see its keys.
};

}  // namespace seamcheck::optimized::cuda
