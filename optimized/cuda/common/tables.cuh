// How a block finds its work in a table of pieces or runs, without a list from the host.
//
// Entry e starts at tile offset / tile_rows + e. That leaves each entry room for its tiles, at the
// price of at most one idle tile an entry, and it ascends, so a binary search inverts it.
#pragma once

#include <cstdint>

#include "optimized/cuda/common/numbers.cuh"
#include "optimized/piece.hpp"

namespace seamcheck::optimized::cuda {

struct TablePlace {
  int32_t entry = 0;
  int32_t row = 0;  // Within the entry. For an idle tile it is not below the entry's `rows`.
};

// What `table.rows` is a bound on.
template <class Entry>
__device__ __forceinline__ int32_t held_rows(const Table<Entry>& table) {
  const Entry& last = table.device[table.count - 1];
  return last.offset + last.rows;
}

// Idle tiles included.
template <class Entry>
SEAMCHECK_HOST_DEVICE int32_t tile_count(const Table<Entry>& table, int32_t tile_rows) {
  return table.rows == 0 ? 0 : table.rows / tile_rows + table.count;
}

template <class Entry>
SEAMCHECK_HOST_DEVICE int32_t first_tile(const Entry& entry, int32_t index, int32_t tile_rows) {
  return entry.offset / tile_rows + index;
}

// The last index below `count` for which `reached` holds. It must hold for 0.
template <class Predicate>
__device__ __forceinline__ int32_t last_index_where(int32_t count, Predicate reached) {
  int32_t low = 0;
  while (count > 1) {
    const int32_t half = count / 2;
    if (reached(low + half)) low += half;
    count -= half;
  }
  return low;
}

// The first row of a tile below tile_count().
template <class Entry>
__device__ __forceinline__ TablePlace find_tile(const Table<Entry>& table, int32_t tile_rows,
                                                int32_t tile) {
  const auto start = [&](int32_t e) { return first_tile(table.device[e], e, tile_rows); };
  const int32_t entry = last_index_where(table.count, [&](int32_t e) { return start(e) <= tile; });
  return {entry, (tile - start(entry)) * tile_rows};
}

// A row below held_rows(), counted over all entries.
template <class Entry>
__device__ __forceinline__ TablePlace find_row(const Table<Entry>& table, int32_t row) {
  const int32_t entry =
      last_index_where(table.count, [&](int32_t e) { return table.device[e].offset <= row; });
  return {entry, row - table.device[entry].offset};
}

// One head of a piece's row.
template <class T>
__device__ __forceinline__ T* row_of(const View& view, const Piece& piece, int32_t row,
                                     int32_t head) {
  return view.at<T>(piece.batch, piece.first_row + row, head);
}

}  // namespace seamcheck::optimized::cuda
