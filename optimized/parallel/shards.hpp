// Which positions each rank holds, and in which of its rows, worked out a sequence at a time.
#pragma once

#include <cstdint>
#include <utility>

#include "core/layout.hpp"
#include "optimized/parallel/row_runs.hpp"

namespace seamcheck::optimized::parallel {

// Which rows count as a sequence's own. With `padded`, the tail is one more sequence.
enum class Extent { real, padded };

// A valid layout, cut by a sharding. Under a sharding of one rank, every rank holds the whole.
class Shards {
 public:
  Shards(Layout layout, Sharding sharding) : layout_(std::move(layout)), sharding_(sharding) {}

  // The same real tokens with no padding between them, in `ranks` consecutive slices.
  Shards packed(int ranks) const;

  Shards whole() const { return {layout_, {}}; }

  // The leading axes of a shard's view.
  int32_t batch() const { return static_cast<int32_t>(layout_.batch()); }
  int32_t tokens() const { return static_cast<int32_t>(layout_.axis_length() / sharding_.ranks()); }

  // Whether each rank's positions are consecutive, and follow those of the rank before.
  bool is_contiguous() const {
    return sharding_.cp == 1 || sharding_.partition == Partition::contiguous;
  }

  // One for each sequence.
  Pieces pieces(int rank, Extent extent = Extent::real) const;
  Spans spans(int rank, Extent extent = Extent::real) const {
    return spans_of(pieces(rank, extent));
  }

  // Each sequence's rows in a block tensor.
  Pieces blocks(int32_t block_size) const;

  // Fills each row of the shard, except where its position p and p - shift both lie in the extent.
  RowRuns fills(int rank, Extent extent = Extent::real, int64_t shift = 0) const;

 private:
  Piece cp_piece(int cp_rank, int32_t start, int32_t padded_length, int32_t slice) const;

  Layout layout_;
  Sharding sharding_;
};

}  // namespace seamcheck::optimized::parallel
