// QSA's indexer: pooled, normed and rotated rows, and each query's best blocks.
#include <bit>
#include <cmath>
#include <numeric>

#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {
namespace {

void norm_rotate_tile(const NormRotate& args, const std::vector<double>& frequencies,
                      const RowTile& tile) {
  const Piece& from = args.x_pieces.host[tile.entry];
  const int64_t dim = args.x.dim;
  const int64_t pairs = args.rope_dim / 2;
  Scratch scratch;
  auto* mean = scratch.array<float>(dim);
  auto* term = scratch.array<float>(dim);
  auto* cosines = scratch.array<float>(pairs);
  auto* sines = scratch.array<float>(pairs);
  for (int32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
    const int32_t first = row * args.pool;
    for (int64_t i = 0; i < pairs; ++i) {
      // An fp32 angle would be off by 0.004 at position 100,000.
      const double angle = from.position(first) * frequencies[i];
      cosines[i] = static_cast<float>(std::cos(angle));
      sines[i] = static_cast<float>(std::sin(angle));
    }
    for (int64_t head = 0; head < args.x.heads; ++head) {
      load_row(mean, row_at(args.x, from, first, head));
      for (int32_t i = 1; i < args.pool; ++i) {
        load_row(term, row_at(args.x, from, first + i, head));
        add_scaled(mean, 1, term, dim);
      }
      set_scaled(mean, 1.0F / args.pool, mean, dim);
      const float inverse_rms = 1 / std::sqrt(dot(mean, mean, dim) / dim + args.eps);
      for (int64_t i = 0; i < dim; ++i) mean[i] *= inverse_rms * (1 + args.weight[i]);
      for (int64_t i = 0; i < pairs; ++i) {
        const float a = mean[i];
        const float b = mean[i + pairs];
        mean[i] = a * cosines[i] - b * sines[i];
        mean[i + pairs] = b * cosines[i] + a * sines[i];
      }
      store_row(row_at(args.y, args.y_pieces.host[tile.entry], row, head), mean);
    }
  }
}

// A row for each block and a column for each query. The common scale cannot change the order.
void score_blocks(const SelectBlocks& args, const RowTile& tile, const Matrix& scores) {
  const int64_t dim = args.q.dim;
  Scratch scratch;
  const Matrix q = scratch.matrix(tile.rows, dim);
  const Matrix q_transposed = scratch.matrix(args.q.heads * dim, tile.rows);
  const Matrix weights = scratch.matrix(args.q.heads, tile.rows);
  const Piece& queries = args.queries.host[tile.entry];
  for (int64_t head = 0; head < args.q.heads; ++head) {
    std::fill_n(weights[head], whole_lanes(tile.rows), 1.0F);
    for (int32_t i = 0; args.weights.present() && i < tile.rows; ++i)
      weights[head][i] = scalar_at(args.weights, queries, tile.first_row + i, head);
    load_rows(q, args.q, queries, tile.first_row, head);
    transpose(q_transposed.slice(head * dim, dim), q);
  }
  const Matrix key_room = scratch.matrix(kTile, dim);
  const Matrix product_room = scratch.matrix(kTile, tile.rows);
  clear(scores);
  for (int64_t first = 0; first < scores.rows; first += kTile) {
    const Matrix keys = key_room.top(std::min<int64_t>(kTile, scores.rows - first));
    const Matrix products = product_room.top(keys.rows);
    load_rows(keys, args.k_blocks, args.candidates.host[tile.entry], first, 0);
    for (int64_t head = 0; head < args.q.heads; ++head) {
      multiply(products, keys, q_transposed.slice(head * dim, dim));
      for (int64_t j = 0; j < keys.rows; ++j) {
        for (int64_t column = 0; column < tile.rows; column += kLanes) {
          float* at = scores[first + j] + column;
          const Lanes score = larger(lanes_at(products[j] + column), Lanes{});
          put(at, lanes_at(at) + lanes_at(weights[head] + column) * score);
        }
      }
    }
  }
}

// An integer that orders as the score does, and is the same for both zeros.
int32_t ordinal(float score) {
  const auto size = std::bit_cast<int32_t>(std::fabs(score));
  return score < 0 ? -size : size;
}

// The cut-off, the `wanted`-th largest score, is found a bit at a time by counting, which is exact
// however the scores cluster.
void keep_best(const int32_t* scores, int32_t count, int32_t wanted, int32_t* ids) {
  const auto count_above = [&](int32_t level) {
    int32_t above = 0;
    for (int32_t id = 0; id < count; ++id) above += scores[id] > level ? 1 : 0;
    return above;
  };
  int32_t cutoff = count_above(-1) >= wanted ? 0 : INT32_MIN;
  for (int32_t bit = 1 << 30; bit > 0; bit >>= 1) {
    if (count_above((cutoff | bit) - 1) >= wanted) cutoff |= bit;
  }
  int32_t ties = wanted - count_above(cutoff);
  for (int32_t id = 0; id < count; ++id) {
    if (scores[id] > cutoff || (scores[id] == cutoff && ties-- > 0)) *ids++ = id;
  }
}

void select_tile(const SelectBlocks& args, const RowTile& tile) {
  const Piece& queries = args.queries.host[tile.entry];
  const int32_t slots = args.blocks.dim;
  const auto candidates_of = [&](int32_t i) {
    return std::min((queries.position(tile.first_row + i) + 1) / args.block_size,
                    args.candidates.host[tile.entry].rows);
  };
  const int32_t most = candidates_of(tile.rows - 1);
  Scratch scratch;
  const Matrix scores = scratch.matrix(most > slots ? most : 0, tile.rows);
  if (most > slots) score_blocks(args, tile, scores);
  auto* column = scratch.array<int32_t>(scores.rows);
  for (int32_t i = 0; i < tile.rows; ++i) {
    auto* ids = args.blocks.at<int32_t>(queries.batch, queries.first_row + tile.first_row + i, 0);
    const int32_t count = candidates_of(i);
    if (count <= slots) {
      std::iota(ids, ids + count, 0);
      std::fill(ids + count, ids + slots, -1);
      continue;
    }
    for (int32_t id = 0; id < count; ++id) column[id] = ordinal(scores[id][i]);
    keep_best(column, count, slots, ids);
  }
}

}  // namespace

void norm_rotate(const NormRotate& args) {
  std::vector<double> frequencies(args.rope_dim / 2);
  for (int32_t i = 0; i < args.rope_dim / 2; ++i) {
    frequencies[i] = std::pow(args.rope_theta, -2.0 * i / args.rope_dim);
  }
  const double work = 4 * kElementWork * args.x_pieces.rows * args.x.heads * args.x.dim;
  run_tiles(tiles_of(args.y_pieces), 1, work, [&](const RowTile& tile, int64_t /*part*/) {
    norm_rotate_tile(args, frequencies, tile);
  });
}

void select_blocks(const SelectBlocks& args) {
  double pairs = 0;
  for (int32_t i = 0; i < args.queries.count; ++i) {
    pairs += 0.5 * args.queries.host[i].rows * args.candidates.host[i].rows;
  }
  run_tiles(tiles_of(args.queries), 1, pairs * args.q.heads * args.q.dim,
            [&](const RowTile& tile, int64_t /*part*/) { select_tile(args, tile); });
}

}  // namespace seamcheck::optimized::cpu
