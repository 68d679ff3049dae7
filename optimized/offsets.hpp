// The kernel that starts every pass on one rank. It turns the caller's offsets into tables without
// the host reading them, so a captured graph serves any pack that fits the tensors.
#pragma once

#include <cstdint>

#include "optimized/arguments.hpp"

namespace seamcheck::optimized {

// Where the sequences lie, in the kernels' memory.
struct Offsets {
  // Under thd, running sums from 0 with one entry more than there are sequences. The second counts
  // padding too, and is null if there is none between sequences.
  const int32_t* cu_seqlens = nullptr;
  const int32_t* cu_seqlens_padded = nullptr;
  // Under bshd and sbhd, the real tokens of each batch row, or null if all are real.
  const int32_t* seqlens = nullptr;
};

// Offsets that break a rule throw InvalidInput on the CPU, and fail a device-side assertion on
// CUDA.
struct ReadOffsets {
  static constexpr int kRunsPerSequence = 3;
  static constexpr int kMostPadded = 5;

  Offsets offsets;
  bool batched = false;
  int32_t sequences = 0;
  int32_t tokens = 0;  // T or S.
  int32_t longest = 0;

  // Optional: a piece for each sequence, of its tokens or, with a `block_size`, of its blocks.
  Piece* pieces = nullptr;
  int32_t block_size = 0;
  int32_t most_rows = 0;  // Of all pieces.

  // Optional: the runs of a roll, for each sequence and for the tail. They cover every row.
  RowRun* runs = nullptr;
  int32_t shift = 0;
  bool shift_padding = false;

  // The padding rows of these views, whose elements have 2 or 4 bytes, get their fill.
  struct Padded {
    View view;
    uint64_t fill_bits = 0;
  };
  Padded padded[kMostPadded];  // NOLINT(modernize-avoid-c-arrays): device code reads it.
  int32_t padded_count = 0;

  struct Sequence {
    int32_t batch = 0;
    int32_t first_row = 0;
    int64_t length = 0;
    int64_t rows = 0;  // Padding included.
  };

  SEAMCHECK_HOST_DEVICE const int32_t* starts() const {
    return offsets.cu_seqlens_padded != nullptr ? offsets.cu_seqlens_padded : offsets.cu_seqlens;
  }

  // Number `sequences` is the tail: the rows after the last sequence, of which none is real.
  SEAMCHECK_HOST_DEVICE Sequence sequence(int32_t i) const {
    if (batched && i == sequences) return {i};
    if (batched) return {i, 0, offsets.seqlens != nullptr ? offsets.seqlens[i] : tokens, tokens};
    const int32_t start = starts()[i];
    if (i == sequences) return {0, start, 0, int64_t{tokens} - start};
    return {0, start, int64_t{offsets.cu_seqlens[i + 1]} - offsets.cu_seqlens[i],
            int64_t{starts()[i + 1]} - start};
  }

  SEAMCHECK_HOST_DEVICE bool starts_at_zero() const {
    return batched || (offsets.cu_seqlens[0] == 0 && starts()[0] == 0);
  }

  SEAMCHECK_HOST_DEVICE int32_t piece_rows(const Sequence& own) const {
    return static_cast<int32_t>(own.length) / (block_size > 0 ? block_size : 1);
  }

  // `offset` is the sum of piece_rows() over the earlier sequences.
  SEAMCHECK_HOST_DEVICE void write_entries(int32_t i, const Sequence& own, int32_t offset) const {
    if (pieces != nullptr && i < sequences) {
      const int32_t rows = piece_rows(own);
      pieces[i] = block_size > 0 ? Piece{0, offset, rows, offset, rows}
                                 : Piece{own.batch, own.first_row, rows, offset, rows};
    }
    if (runs == nullptr) return;
    const auto clamp = [](int64_t value, int64_t low, int64_t high) {
      return static_cast<int32_t>(value < low ? low : (value > high ? high : value));
    };
    const int64_t length = shift_padding ? own.rows : own.length;
    const int32_t begin = clamp(shift, 0, own.rows);
    const int32_t end = clamp(shift < 0 ? length + shift : length, begin, own.rows);
    const auto run = [&](int32_t from_row, int32_t first, int64_t last) {
      const int32_t row = own.first_row + first;
      const auto rows = static_cast<int32_t>(last - first);
      return RowRun{own.batch, from_row, 1, own.batch, row, 1, rows, own.batch * tokens + row};
    };
    RowRun* to = runs + int64_t{i} * kRunsPerSequence;
    to[0] = run(RowRun::kFill, 0, begin);
    to[1] = run(begin < end ? own.first_row + begin - shift : 0, begin, end);
    to[2] = run(RowRun::kFill, end, own.rows);
  }
};

}  // namespace seamcheck::optimized
