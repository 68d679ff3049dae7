// Rotary position embeddings. A token's angles are worked out once, for all its heads.
#include <fmt/core.h>

#include <cmath>

#include "core/error.hpp"
#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {
namespace {

int32_t position_of(const Rope& args, const Piece& piece, int32_t row, int64_t pair) {
  if (!args.positions.present()) return piece.position(row);
  const auto* columns = args.positions.at<const int32_t>(piece.batch, piece.first_row + row, 0);
  return columns[args.axis != nullptr ? args.axis[pair] : 0];
}

// Pair i is first[i * Step] and second[i * Step].
template <int Step>
void turn(float* first, float* second, const float* cosines, const float* sines, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float a = first[i * Step];
    const float b = second[i * Step];
    first[i * Step] = a * cosines[i] - b * sines[i];
    second[i * Step] = b * cosines[i] + a * sines[i];
  }
}

void rope_tile(const Rope& args, const RowTile& tile) {
  const Piece& piece = args.pieces.host[tile.entry];
  const int64_t pairs = args.pairs;
  Scratch scratch;
  auto* values = scratch.array<float>(args.x.dim);
  auto* cosines = scratch.array<float>(pairs);
  auto* sines = scratch.array<float>(pairs);
  float* turned = values + args.first_channel;
  for (int32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    for (int64_t i = 0; i < pairs; ++i) {
      const double angle = position_of(args, piece, row, i) * double{args.inv_freq[i]};
      cosines[i] = static_cast<float>(args.factor * std::cos(angle));
      sines[i] = static_cast<float>((args.inverse ? -args.factor : args.factor) * std::sin(angle));
    }
    for (int64_t head = 0; head < args.x.heads; ++head) {
      load_row(values, row_at(args.x, piece, row, head));
      if (args.adjacent) {
        turn<2>(turned, turned + 1, cosines, sines, pairs);
      } else {
        turn<1>(turned, turned + pairs, cosines, sines, pairs);
      }
      store_row(row_at(args.y, piece, row, head), values);
    }
  }
}

}  // namespace

void rope(const Rope& args) {
  for (int32_t i = 0; args.axis != nullptr && i < args.pairs; ++i) {
    if (args.axis[i] >= 0 && args.axis[i] < args.positions.dim) continue;
    throw InvalidInput(fmt::format("axis[{}] is {}, but positions has {} columns", i, args.axis[i],
                                   args.positions.dim));
  }
  constexpr double kAngleWork = 1000;
  const double work = (kElementWork * args.x.heads * args.x.dim + kAngleWork * args.pairs);
  run_tiles(tiles_of(args.pieces), 1, work * args.pieces.rows,
            [&](const RowTile& tile, int64_t /*part*/) { rope_tile(args, tile); });
}

}  // namespace seamcheck::optimized::cpu
