// The scores of a slab of queries in global memory, as integers that have their order. Their scale
// changes no choice, and is left out.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cuda/common/tables.cuh"

namespace seamcheck::optimized::cuda {

// Rows are counted over the whole table of queries.
struct Slab {
  int32_t first_row = 0;
  int32_t rows = 0;
  int64_t stride = 0;
  uint32_t* scores = nullptr;
};

__device__ __forceinline__ int32_t candidates_of(const Piece& queries, int32_t row,
                                                 int32_t block_size) {
  return (queries.position(row) + 1) / block_size;
}

// No score is -0, since sums start from +0.
__device__ __forceinline__ uint32_t ordered_bits(float score) {
  const auto bits = bits_as<int32_t>(score);
  return bits ^ (bits >> 31 | INT32_MIN);
}

// Neighbouring queries of one piece.
struct SlabRows {
  TablePlace place;
  int32_t count;
  uint32_t* scores;  // Of the first.
};

// A tile of the slab's rows may cross from one piece to the next. Calls body(SlabRows) for each of
// its parts that has a choice to make, and has candidates from `first_candidate` on.
template <class Body>
__device__ __forceinline__ void for_each_part(const SelectBlocks& arguments, const Slab& slab,
                                              int32_t tile, int32_t tile_rows,
                                              int32_t first_candidate, Body body) {
  int32_t row = slab.first_row + tile * tile_rows;
  const int32_t end =
      min(min(row + tile_rows, slab.first_row + slab.rows), held_rows(arguments.queries));
#pragma unroll 1
  for (TablePlace place = find_row(arguments.queries, row); row < end;
       place = {place.entry + 1, 0}) {
    const Piece& queries = arguments.queries.device[place.entry];
    const int32_t count = min(end - row, queries.rows - place.row);
    if (count == 0) continue;
    const int32_t candidates = candidates_of(queries, place.row + count - 1, arguments.block_size);
    if (candidates > max(arguments.blocks.dim, first_candidate)) {
      body(SlabRows{place, count, slab.scores + (row - slab.first_row) * slab.stride});
    }
    row += count;
  }
}

using ScoreSlab = void(const SelectBlocks&, const Slab&, Context&);
void select_by_slabs(const SelectBlocks& arguments, ScoreSlab* score_slab, Context& context);

}  // namespace seamcheck::optimized::cuda
