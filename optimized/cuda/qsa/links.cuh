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

// Both take their result from the context.
Links link_queries_to_blocks(const SparseAttentionForward& arguments, int tile_rows,
                             Context& context);
Links link_blocks_to_queries(const SparseAttentionForward& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
