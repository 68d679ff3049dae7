// Cuts the rows of each piece's queries into tiles. A query may have several rows, and span two
// tiles. The tiles are numbered as in tables.cuh.
#pragma once

#include <cstdint>

#include "optimized/cuda/common/tables.cuh"

namespace seamcheck::optimized::cuda {

// The queries that have rows in a tile.
struct TileQueries {
  int32_t entry;
  Piece piece;
  int32_t first;
  int32_t count;        // Not positive in an idle tile.
  int32_t rows_before;  // Of the first query, which lie in earlier tiles.
};

struct Tiling {
  Table<Piece> queries;
  int32_t query_rows = 1;
  int32_t tile_rows = 0;

  SEAMCHECK_HOST_DEVICE int32_t first_tile(int32_t offset, int32_t entry) const {
    return static_cast<int32_t>(int64_t{offset} * query_rows / tile_rows) + entry;
  }
  // Idle tiles included.
  SEAMCHECK_HOST_DEVICE int32_t count() const {
    return queries.rows == 0 ? 0 : first_tile(queries.rows, queries.count);
  }
  __device__ __forceinline__ int32_t start(int32_t entry) const {
    return first_tile(queries.device[entry].offset, entry);
  }
  __device__ __forceinline__ int32_t busy_tiles(int32_t entry) const {
    return static_cast<int32_t>(
        ceil_div(int64_t{queries.device[entry].rows} * query_rows, tile_rows));
  }
  __device__ __forceinline__ int32_t entry_of(int32_t tile) const {
    // This is start(entry) <= tile, without the division.
    return last_index_where(queries.count, [&](int32_t entry) {
      return int64_t{queries.device[entry].offset} * query_rows <
             int64_t{tile - entry + 1} * tile_rows;
    });
  }
  __device__ __forceinline__ TileQueries find(int32_t entry, int32_t tile) const {
    const Piece piece = queries.device[entry];
    const int64_t row = int64_t{tile - start(entry)} * tile_rows;
    const auto first = static_cast<int32_t>(row / query_rows);
    const auto before = static_cast<int32_t>(row - int64_t{first} * query_rows);
    return {entry, piece, first, min(ceil_div(before + tile_rows, query_rows), piece.rows - first),
            before};
  }
};

}  // namespace seamcheck::optimized::cuda
