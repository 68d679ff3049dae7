// Rows that carry their global positions. Local kernels know no format, partition or rank: every
// sharding gives a rank one piece of each sequence, and the positions in a piece ascend.
#pragma once

#include <cstdint>

#include "optimized/view.hpp"

namespace seamcheck::optimized {

// The real tokens of one sequence that a view holds, in neighbouring rows. It may be empty.
struct Piece {
  int32_t batch = 0;
  int32_t first_row = 0;  // On the view's token axis.
  int32_t rows = 0;
  int32_t offset = 0;  // The sum of `rows` over the table's earlier pieces.
  int32_t length = 0;  // Real tokens in the whole sequence.

  // Row i has position first_position + i * step, plus `jump` from row `split` on. Striping gives a
  // step; a zigzag gives a jump.
  int32_t first_position = 0;
  int32_t step = 1;
  int32_t split = 0;
  int32_t jump = 0;

  SEAMCHECK_HOST_DEVICE int32_t position(int32_t row) const {
    return first_position + row * step + (row >= split ? jump : 0);
  }

  // How many of the rows lie before position `limit`.
  SEAMCHECK_HOST_DEVICE int32_t rows_before(int64_t limit) const {
    const int64_t reach = limit - first_position;
    if (reach <= 0 || rows == 0) return 0;
    if (limit > position(rows - 1)) return rows;
    const int32_t early = (static_cast<int32_t>(reach) + step - 1) / step;
    if (early <= split) return early;
    const int32_t late = (static_cast<int32_t>(reach) - jump + step - 1) / step;
    return late > split ? late : split;
  }
};

// Entries that have `rows` and `offset`, in the kernels' memory. A table of pieces may be written
// there too, and the host then knows only bounds: entries may be empty, and hold fewer than `rows`.
template <class Entry>
struct Table {
  const Entry* host = nullptr;  // The same entries. Null if the host cannot read them.
  const Entry* device = nullptr;
  int32_t count = 0;
  int32_t rows = 0;  // Of all entries.
  int32_t longest = INT32_MAX;

  // No entry has more rows.
  int32_t most_rows() const { return longest < rows ? longest : rows; }
};

struct RowRange {
  int32_t begin = 0;
  int32_t end = 0;  // Never below `begin`.
};

// Those of `seen` whose positions are lo <= j < hi.
SEAMCHECK_HOST_DEVICE inline RowRange keys_within(RowRange seen, const Piece& keys, int32_t lo,
                                                  int32_t hi) {
  const int32_t first = keys.rows_before(lo);
  const int32_t last = keys.rows_before(hi);
  const int32_t begin = first > seen.begin ? first : seen.begin;
  const int32_t end = last < seen.end ? last : seen.end;
  return {begin, end > begin ? end : begin};
}

// The query at position i sees the keys at i + d - left .. i + d + right, where d is the keys'
// length less the queries' under `bottom_right`, and otherwise 0.
struct Mask {
  static constexpr int64_t kUnbounded = int64_t{1} << 40;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
  bool bottom_right = true;

  // Both ends of these ranges ascend with `row`, so a tile's first and last rows bound it.
  SEAMCHECK_HOST_DEVICE RowRange keys_of(const Piece& queries, int32_t row,
                                         const Piece& keys) const {
    const int64_t centre = queries.position(row) + diagonal(queries, keys);
    return {keys.rows_before(centre - left), keys.rows_before(centre + right + 1)};
  }
  SEAMCHECK_HOST_DEVICE RowRange queries_of(const Piece& keys, int32_t row,
                                            const Piece& queries) const {
    const int64_t centre = keys.position(row) - diagonal(queries, keys);
    return {queries.rows_before(centre - right), queries.rows_before(centre + left + 1)};
  }

  SEAMCHECK_HOST_DEVICE int64_t diagonal(const Piece& queries, const Piece& keys) const {
    return bottom_right ? keys.length - queries.length : 0;
  }
};

}  // namespace seamcheck::optimized
