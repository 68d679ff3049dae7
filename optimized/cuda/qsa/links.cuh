// A selection, rearranged so that sparse attention can work in tiles.
//
// Neighbouring queries form a group, and so do neighbouring blocks. For each group of queries, one
// list holds the blocks that any of them sees; for each group of blocks, another holds the queries
// that see any of them. A query's incomplete block counts as selected, and its position hides the
// rest. The lists ascend, so that sums over them repeat, and take memory linear in the selection.
#pragma once

#include <cstdint>

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cuda/qsa/tiling.cuh"

namespace seamcheck::optimized::cuda {

struct alignas(8) Link {
  static constexpr int kMaxMembers = 32;

  int32_t item;      // A block's id, or a query's row in its piece.
  uint32_t members;  // A bit for each member of the group that is linked to it.
};

struct LinkList {
  int64_t first;
  int32_t count;
};

// A list for each half of a tile's rows. Both start with the links that they have in common, and go
// on with their own. Those of the second half follow `middle`, and those of the first lie before
// it, backwards.
struct SplitList {
  const Link* links;
  int32_t middle;
  int32_t common;
  int32_t counts[2];

  // Past the end, it links nothing to block 0.
  __device__ __forceinline__ Link at(int half, int32_t index) const {
    if (index >= (half == 0 ? counts[0] : counts[1])) return {0, 0};
    const int32_t own = index - common;
    const Link* link = links + (own < 0 ? index : middle + (half == 0 ? ~own : own));
    __builtin_assume(__isGlobal(link));
    return *link;
  }
};

// For tiles whose rows are the heads of neighbouring queries.
template <class List>
struct TileLists {
  Tiling tiling;
  Table<Piece> keys;
  int32_t key_heads = 0;
  List* lists = nullptr;
  Link* links = nullptr;
};

struct Links {
  Table<Piece> queries, keys;
  int32_t key_heads = 0;
  int32_t group_size = 0;  // Query heads for each key head.
  int32_t block_size = 0;
  int32_t members = 0;          // Queries or blocks in each group.
  int32_t tiles_per_group = 0;  // Above 1 where one member's heads or keys overflow a tile.
  LinkList* lists = nullptr;    // For each group, numbered as in tables.cuh.
  Link* links = nullptr;
};

// The (query, head) rows of a portable tile of queries.
constexpr int kSparseQueryRows = 64;

// These take their result from the context.
Links link_queries_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                             Context& context);
Links link_blocks_to_queries(const SparseAttentionForward& arguments, Context& context);
// These fill their tiles to the last row, unless that would take too many members. The second
// splits each list between the halves of its tile.
TileLists<LinkList> link_tiles_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                                         Context& context);
TileLists<SplitList> link_halves_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                                           Context& context);

}  // namespace seamcheck::optimized::cuda
