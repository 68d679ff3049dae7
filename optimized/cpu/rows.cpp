// Moving and summing rows of any element type.
#include <fmt/core.h>

#include <cstring>
#include <span>
#include <utility>

#include "core/error.hpp"
#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/streaming.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {
namespace {

template <class Word>
void fill_with(const Row& row, uint64_t bits) {
  std::fill_n(reinterpret_cast<Word*>(row.data), row.size, static_cast<Word>(bits));
}

void fill_row(const Row& row, uint64_t bits) {
  switch (size_of(row.dtype)) {
    case 1:
      return fill_with<uint8_t>(row, bits);
    case 2:
      return fill_with<uint16_t>(row, bits);
    case 4:
      return fill_with<uint32_t>(row, bits);
    default:
      return fill_with<uint64_t>(row, bits);
  }
}

// If so, a token moves as one long head.
bool has_dense_heads(const View& view) { return !view.present() || view.head_stride == view.dim; }

void move_tile(const MoveRows& args, const RowTile& tile, bool is_large) {
  const RowRun& run = args.runs.host[tile.entry];
  const bool fills = run.from_row == RowRun::kFill;
  const bool copies = !args.add && args.from.dtype == args.to.dtype;
  const bool joined = has_dense_heads(args.from) && has_dense_heads(args.to);
  const int64_t heads = joined ? 1 : args.to.heads;
  int64_t size = joined ? int64_t{args.to.heads} * args.to.dim : args.to.dim;
  int64_t rows = tile.rows;
  const auto is_dense = [&](const View& view, int64_t step) {
    return step * view.token_stride == size;
  };
  // Rows without gaps move as one, which is quicker, above all if they are short.
  if (joined && is_dense(args.to, run.to_step) &&
      (fills || (copies && is_dense(args.from, run.from_step)))) {
    size *= std::exchange(rows, 1);
  }
  const bool streams = copies && is_large && size * size_of(args.to.dtype) >= 1024;
  Scratch scratch;
  float* values = fills || copies ? nullptr : scratch.array<float>(size);
  for (int64_t i = tile.first_row; i < tile.first_row + rows; ++i) {
    for (int64_t head = 0; head < heads; ++head) {
      const Row to =
          row_at(args.to, run.to_batch, run.to_row + i * run.to_step, head).part(0, size);
      if (fills) {
        fill_row(to, args.fill_bits);
        continue;
      }
      const Row from = row_at(args.from, run.from_batch, run.from_row + i * run.from_step, head);
      if (streams) {
        copy_streaming(to.data, from.data, size * size_of(to.dtype));
      } else if (copies) {
        std::memmove(to.data, from.data, size * size_of(to.dtype));
      } else {
        load_row(values, from.part(0, size));
        store_row(to, values, args.add);
      }
    }
  }
  if (streams) finish_streaming();
}

template <class Visit>
void for_each_row(const View& x, const Visit& visit) {
  for (int64_t batch = 0; batch < x.batch; ++batch) {
    for (int64_t token = 0; token < x.tokens; ++token) {
      for (int64_t head = 0; head < x.heads; ++head) visit(row_at(x, batch, token, head));
    }
  }
}

template <class Element, class Total>
void sum_as(const SumRows& args) {
  Total total = 0;
  for_each_row(args.x, [&](const Row& row) {
    const auto* elements = reinterpret_cast<const Element*>(row.data);
    for (int64_t i = 0; i < row.size; ++i) total += static_cast<Total>(elements[i]);
  });
  *static_cast<Total*>(args.total) = total;
}

// One running fp32 sum would lose a count of more than 2^24 tokens.
void sum_narrow_floats(const SumRows& args) {
  Scratch scratch;
  auto* values = scratch.array<float>(args.x.dim);
  double total = 0;
  for_each_row(args.x, [&](const Row& row) {
    load_row(values, row);
    for (int64_t i = 0; i < row.size; ++i) total += values[i];
  });
  *static_cast<float*>(args.total) = static_cast<float>(total);
}

void check_sequence(const ReadOffsets& args, int32_t i, const ReadOffsets::Sequence& own) {
  if (i == args.sequences && own.rows < 0) {
    throw InvalidInput(fmt::format("the offsets end at {}, but the tensors have {} rows",
                                   own.first_row, args.tokens));
  }
  if (own.length < 0 || own.length > own.rows) {
    throw InvalidInput(fmt::format("the offsets give sequence {} a length of {} in {} rows", i,
                                   own.length, own.rows));
  }
  if (own.length > args.longest) {
    throw InvalidInput(
        fmt::format("the offsets give sequence {} a length of {}, but max_seqlen allows 0 to {}", i,
                    own.length, args.longest));
  }
}

}  // namespace

void read_offsets(const ReadOffsets& args) {
  if (!args.starts_at_zero()) throw InvalidInput("the offsets must start at 0");
  for (int32_t i = 0; i <= args.sequences; ++i) check_sequence(args, i, args.sequence(i));
  int32_t offset = 0;
  for (int32_t i = 0; i <= args.sequences; ++i) {
    const ReadOffsets::Sequence own = args.sequence(i);
    args.write_entries(i, own, offset);
    offset += args.piece_rows(own);
    for (const auto& [view, fill_bits] : std::span(args.padded, args.padded_count)) {
      for (int64_t row = own.first_row + own.length; row < own.first_row + own.rows; ++row) {
        for (int32_t head = 0; head < view.heads; ++head)
          fill_row(row_at(view, own.batch, row, head), fill_bits);
      }
    }
  }
  if (offset > args.most_rows) {
    throw InvalidInput(
        fmt::format("k_blocks has {} rows, but the pack has {} blocks", args.most_rows, offset));
  }
}

void move_rows(const MoveRows& args) {
  constexpr int64_t kTileBytes = 256 << 10;
  const int64_t size = int64_t{args.to.heads} * args.to.dim;
  const int64_t row_bytes = std::max<int64_t>(1, size * size_of(args.to.dtype));
  const bool is_large = args.runs.rows * row_bytes >= least_streamed_bytes();
  run_tiles(tiles_of(args.runs, divide_up(kTileBytes, row_bytes)), 1,
            kElementWork * args.runs.rows * size,
            [&](const RowTile& tile, int64_t /*part*/) { move_tile(args, tile, is_large); });
}

void sum_rows(const SumRows& args) {
  // Integer totals are unsigned, so that overflow wraps.
  switch (args.x.dtype) {
    case DType::uint8:
      return sum_as<uint8_t, uint64_t>(args);
    case DType::int32:
      return sum_as<int32_t, uint64_t>(args);
    case DType::int64:
      return sum_as<int64_t, uint64_t>(args);
    case DType::fp64:
      return sum_as<double, double>(args);
    default:
      return sum_narrow_floats(args);
  }
}

}  // namespace seamcheck::optimized::cpu
