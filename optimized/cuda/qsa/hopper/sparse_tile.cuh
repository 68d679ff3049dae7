// A block's share of sparse attention. It keeps neighbouring queries with all the heads of one key
// head, and streams past them the union of their selections, 16 blocks of keys at a step. Where
// selections are thick that union is the whole prefix, and the steps are masked dense tiles.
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

// One place of each step in a tile's list of blocks.
class LinkStream {
 public:
  __device__ __forceinline__ LinkStream(const Link* links, int32_t count)
      : next_(links), left_(count) {}

  // Past the end, it links nothing to block 0.
  __device__ __forceinline__ Link take() {
    const Link link = left_ > 0 ? *next_ : Link{0, 0};
    next_ += kStepLinks;
    left_ -= kStepLinks;
    return link;
  }

 private:
  const Link* next_;
  int32_t left_;
};

struct Tile {
  Piece queries;
  int32_t entry;
  int32_t number;  // Among the tiles of a key head.
  int32_t key_head;
  int32_t first_query;
  int32_t members;  // Not positive in an idle tile.
  int32_t group_size;

  static int64_t count(const Links& links) {
    return int64_t{tile_count(links.queries, links.members)} * links.key_heads;
  }

  // Key heads go `together` at a time, and the fewer, the more of their keys stay in L2. Late
  // queries see most, and come first.
  __device__ __forceinline__ Tile(const Links& links, uint32_t index, uint32_t together = 1)
      : group_size(links.group_size) {
    const int32_t tiles = tile_count(links.queries, links.members);
    key_head = index / together / tiles * together + index % together;
    number = tiles - 1 - index / together % tiles;
    const TablePlace place = find_tile(links.queries, links.members, number);
    entry = place.entry;
    queries = links.queries.device[entry];
    first_query = place.row;
    members = min(links.members, queries.rows - first_query);
  }

  __device__ __forceinline__ QueryRow query(int row) const {
    const int32_t member = row / group_size;
    return {member < members ? first_query + member : -1, key_head * group_size + row % group_size};
  }
  // One of the two rows of a thread in computing warpgroup `group`.
  __device__ __forceinline__ QueryRow own_query(int group, int slot) const {
    return query(group * kGroupRows + row_in_group(slot));
  }

  __device__ __forceinline__ int32_t steps(const Links& links) const {
    return __shfl_sync(kAllLanes, ceil_div(links.lists[number].count, kStepLinks), 0);
  }
  __device__ __forceinline__ LinkStream stream(const Links& links, int place) const {
    const LinkList list = links.lists[number];
    return {links.links + list.first + place, list.count - place};
  }
};

}  // namespace seamcheck::optimized::cuda::hopper::sparse
