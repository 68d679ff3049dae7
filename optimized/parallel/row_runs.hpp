// Plans for moving rows. Both ends of a move say which positions of which sequences they hold, as
// arithmetic progressions; the rows to move are their intersections. No step visits single rows.
#pragma once

#include <cstdint>
#include <vector>

#include "optimized/arguments.hpp"

namespace seamcheck::optimized::parallel {

using Pieces = std::vector<Piece>;

inline int32_t rows_of(const Pieces& pieces) {
  return pieces.empty() ? 0 : pieces.back().offset + pieces.back().rows;
}
// Sets the piece's offset.
inline void append(Pieces& pieces, Piece piece) {
  piece.offset = rows_of(pieces);
  pieces.push_back(piece);
}

// Neighbouring rows of a view that hold evenly spaced positions of one sequence.
struct Span {
  int32_t sequence = 0;
  int32_t batch = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
  int64_t first_position = 0;
  int32_t step = 1;

  int64_t last_position() const { return first_position + int64_t{rows - 1} * step; }
};

// In the order of their sequences. None is empty.
using Spans = std::vector<Span>;

// Piece i is of sequence i. One with a jump gives two spans.
Spans spans_of(const Pieces& pieces);

// The runs of one MoveRows. A run that continues the last one joins it.
class RowRuns {
 public:
  void add(RowRun run);
  void add_fill(int32_t batch, int32_t first_row, int32_t rows);

  const std::vector<RowRun>& runs() const { return runs_; }
  int32_t rows() const { return runs_.empty() ? 0 : runs_.back().offset + runs_.back().rows; }

  // The two halves of the move, when its rows travel in a dense message.
  RowRuns into_message() const;
  RowRuns out_of_message() const;

  bool operator==(const RowRuns& other) const;

 private:
  std::vector<RowRun> runs_;
};

// Takes each position in `from` to wherever `to` holds it. Of any two steps, one divides the other.
RowRuns match(const Spans& from, const Spans& to);

}  // namespace seamcheck::optimized::parallel
