// A block's share of sparse attention. It keeps 128 rows, which are neighbouring queries with the
// heads of one key head, and streams past them the union of their selections, 16 blocks of keys at
// a step. Where selections are thick that union is the whole prefix, and the steps are masked dense
// tiles.
//
// Of each 16 keys in a step, block b takes the places 2b, 2b + 1, 2b + 8 and 2b + 9. In the layout
// of tiles.cuh, a thread's columns of those 16, or its two rows, then lie in one block.
#pragma once

#include "optimized/cuda/attention/hopper/scores.cuh"
#include "optimized/cuda/qsa/hopper/sparse.hpp"
#include "optimized/cuda/qsa/links.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {

constexpr int kStepKeys = 64;
constexpr int kStepLinks = kStepKeys / kSparseBlockKeys;
constexpr int kWarpRows = 16;
constexpr int kWarpLinks = kWarpRows / kSparseBlockKeys;
constexpr int kGroups = kSparseTileRows / kGroupRows;
constexpr int kComputeThreads = kGroups * kGroupThreads;
constexpr int kThreads = kComputeThreads + kGroupThreads;

using QueryPanels = Panels<kSparseTileRows, kSparseDim>;
using KeyPanels = Panels<kStepKeys, kSparseDim>;
using Scores = float[kStepKeys / 2];
using Fragments = uint32_t[kStepKeys / 16][4];
using RowSums = float[kSparseDim / 2];

__device__ __forceinline__ int warp_in_group() { return group_thread() / kWarpSize; }

// A tile's place in the order in which blocks take them. Key heads go `together` at a time, and the
// fewer, the more of their keys stay in L2. Late queries see most, and come first.
struct Turn {
  int32_t key_head;
  int32_t number;

  __device__ __forceinline__ Turn(uint32_t index, uint32_t tiles, uint32_t together = 1)
      : key_head(index / together / tiles * together + index % together),
        number(tiles - 1 - index / together % tiles) {}
};

struct Tile {
  TileQueries queries;
  int32_t key_head;
  int32_t group_size;
  int32_t rows;  // Where they are too few to fill it, each warpgroup has half.

  __device__ __forceinline__ Tile(const Tiling& tiling, int32_t entry, int32_t number, int32_t head)
      : queries(tiling.find(entry, number)),
        key_head(head),
        group_size(tiling.query_rows),
        rows(tiling.tile_rows) {}

  __device__ __forceinline__ bool idle() const { return queries.count <= 0; }

  __device__ __forceinline__ QueryRow query(int row) const {
    const uint32_t place = row - (kSparseTileRows - rows) / 2;
    const uint32_t member = (place + queries.rows_before) / group_size;
    const int32_t head = (place + queries.rows_before) % group_size;
    const bool present = place < rows && member < queries.count;
    return {present ? queries.first + static_cast<int32_t>(member) : -1,
            key_head * group_size + head};
  }
  // One of the two rows of a thread in computing warpgroup `group`.
  __device__ __forceinline__ QueryRow own_query(int group, int slot) const {
    return query(group * kGroupRows + row_in_group(slot));
  }
};

}  // namespace seamcheck::optimized::cuda::hopper::sparse
