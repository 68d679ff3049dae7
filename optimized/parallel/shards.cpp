#include "optimized/parallel/shards.hpp"

#include <algorithm>

namespace seamcheck::optimized::parallel {
namespace {

// Keeps the rows [begin, end) of a piece.
void trim(Piece& piece, int32_t begin, int32_t end) {
  piece.first_position = begin < end ? piece.position(begin) : 0;
  piece.first_row += begin;
  piece.rows = end - begin;
  piece.split -= begin;
  if (piece.split <= 0 || piece.split >= piece.rows || piece.jump == 0) {
    piece.split = piece.jump = 0;
  }
}

// Keeps what lies in `size` rows from `origin`, and counts rows from there.
void cut_slice(Piece& piece, int32_t origin, int32_t size) {
  trim(piece, std::clamp(origin - piece.first_row, 0, piece.rows),
       std::clamp(origin + size - piece.first_row, 0, piece.rows));
  piece.first_row = std::clamp(piece.first_row - origin, 0, size);
}

}  // namespace

Shards Shards::packed(int ranks) const {
  const int64_t tail = (ranks - layout_.tokens() % ranks) % ranks;
  return {{.lengths = layout_.lengths, .padded = layout_.lengths, .tail = tail},
          {.cp = ranks, .partition = Partition::contiguous}};
}

// What a cp rank holds of the sequence at row `start`. Its token axis has `slice` rows.
Piece Shards::cp_piece(int cp_rank, int32_t start, int32_t padded_length, int32_t slice) const {
  const int cp = sharding_.cp;
  if (is_contiguous()) {
    Piece piece{.first_row = start, .rows = padded_length};
    cut_slice(piece, cp_rank * slice, slice);
    return piece;
  }
  Piece piece{.first_row = start / cp, .rows = padded_length / cp};
  if (sharding_.partition == Partition::striped) {
    piece.first_position = cp_rank;
    piece.step = cp;
  } else {
    const int32_t chunk = piece.rows / 2;
    piece.first_position = cp_rank * chunk;
    piece.split = chunk;
    piece.jump = 2 * (cp - 1 - cp_rank) * chunk;
  }
  return piece;
}

Pieces Shards::pieces(int rank, Extent extent) const {
  rank %= sharding_.ranks();
  const bool is_thd = layout_.format == Format::thd;
  const bool has_tail = extent == Extent::padded && layout_.tail > 0;
  const int32_t shard_tokens = tokens();
  Pieces pieces(layout_.sequences() + (has_tail ? 1 : 0));
  int32_t start = 0;
  int32_t offset = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const auto padded_length =
        static_cast<int32_t>(i < layout_.padded.size() ? layout_.padded[i] : layout_.tail);
    Piece piece = cp_piece(rank / sharding_.sp, start, padded_length, shard_tokens * sharding_.sp);
    cut_slice(piece, rank % sharding_.sp * shard_tokens, shard_tokens);
    piece.length =
        extent == Extent::real ? static_cast<int32_t>(layout_.lengths[i]) : padded_length;
    trim(piece, 0, piece.rows_before(piece.length));
    piece.batch = is_thd ? 0 : static_cast<int32_t>(i);
    piece.offset = offset;
    offset += piece.rows;
    if (is_thd) start += padded_length;
    pieces[i] = piece;
  }
  return pieces;
}

Pieces Shards::blocks(int32_t block_size) const {
  Pieces pieces;
  for (const int64_t length : layout_.lengths) {
    const auto count = static_cast<int32_t>(length / block_size);
    append(pieces, {.first_row = rows_of(pieces), .rows = count, .length = count});
  }
  return pieces;
}

RowRuns Shards::fills(int rank, Extent extent, int64_t shift) const {
  RowRuns runs;
  int64_t sequence = 0;
  for (const Piece& piece : pieces(rank, Extent::padded)) {
    const int64_t real_length = sequence < layout_.sequences() ? layout_.lengths[sequence] : 0;
    const int64_t length = extent == Extent::real ? real_length : piece.length;
    const int32_t begin = piece.rows_before(shift);
    const int32_t end = std::max(begin, piece.rows_before(std::min(length, length + shift)));
    runs.add_fill(piece.batch, piece.first_row, begin);
    runs.add_fill(piece.batch, piece.first_row + end, piece.rows - end);
    ++sequence;
  }
  return runs;
}

}  // namespace seamcheck::optimized::parallel
