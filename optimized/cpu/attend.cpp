// Scores are held transposed, a row for each key and a column for each query. The softmax then runs
// down the columns in whole lanes, and keys need no transposing. The query heads that share a key
// head lie side by side in one tile, so each key is converted once for all of them.
#include "optimized/cpu/attend.hpp"

#include <cmath>

#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/softmax.hpp"

namespace seamcheck::optimized::cpu {
namespace {

// The columns of a tile of scores: some query rows times some heads of one group.
struct Columns {
  RowTile tile;
  int32_t key_head = 0;
  int32_t first_head = 0;
  int32_t heads = 0;

  int32_t count() const { return tile.rows * heads; }

  // Calls visit(column, row of the piece, head).
  template <class Visit>
  void for_each(const Visit& visit) const {
    int32_t column = 0;
    for (int32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      for (int32_t head = first_head; head < first_head + heads; ++head) visit(column++, row, head);
    }
  }
};

// What the two directions share: cutting the queries into tiles, and a tile's masked scores.
class Scores {
 public:
  template <class Arguments>
  Scores(const Arguments& args, const Columns& columns, Scratch& scratch)
      : k_view_(args.k),
        v_view_(args.v),
        keys_(args.keys.host[columns.tile.entry]),
        columns_(columns),
        scale_(args.scale),
        softcap_(args.softcap),
        q_(scratch.matrix(columns.count(), args.q.dim)),
        k_(scratch.matrix(kTile, args.k.dim)),
        v_(scratch.matrix(kTile, args.v.dim)),
        scores_(scratch.matrix(kTile, columns.count())),
        slopes_(scratch.matrix(softcap_ != 0 ? kTile : 0, columns.count())) {
    const Piece& queries = args.queries.host[columns.tile.entry];
    columns.for_each([&](int32_t column, int32_t row, int32_t head) {
      load_row(q_[column], row_at(args.q, queries, row, head));
    });
    q_transposed_ = transpose(scratch.matrix(q_.columns, q_.rows), q_);
  }

  // Loads the tile's keys and values, and scores them. False if no query sees any of them.
  bool compute(const KeyTile& tile) {
    uint64_t by_any = 0;
    uint64_t by_all = low_bits(tile.count);
    for (int32_t row = 0; row < columns_.tile.rows; ++row) {
      by_any |= tile.visible[row];
      by_all &= tile.visible[row];
    }
    if (by_any == 0) return false;
    k_.rows = v_.rows = scores_.rows = tile.count;
    for (int32_t j = 0; j < tile.count; ++j) {
      load_row(k_[j], row_at(k_view_, keys_, tile.rows[j], columns_.key_head));
      load_row(v_[j], row_at(v_view_, keys_, tile.rows[j], columns_.key_head));
    }
    multiply(scores_, k_, q_transposed_, scale_);
    if (softcap_ != 0) cap_scores(scores_, softcap_, slopes_);
    if (by_all != low_bits(tile.count)) hide(tile);
    return true;
  }

  const Matrix& q() const { return q_; }
  const Matrix& k() const { return k_; }
  const Matrix& v() const { return v_; }
  const Matrix& scores() const { return scores_; }
  const Matrix& slopes() const { return slopes_; }  // Of the softcap, if there is one.

 private:
  void hide(const KeyTile& tile) const {
    const Matrix scores = scores_;
    for (int32_t first_key = 0; first_key < tile.count; first_key += 32) {
      std::array<uint32_t, kTile> words{};
      columns_.for_each([&](int32_t column, int32_t row, int32_t /*head*/) {
        words[column] = tile.visible[row - columns_.tile.first_row] >> first_key;
      });
      const int32_t end_key = std::min(first_key + 32, tile.count);
      for (int64_t column = 0; column < scores.columns; column += kLanes) {
        auto bits = lanes_at<LaneBits>(&words[column]);
        for (int32_t j = first_key; j < end_key; ++j, bits >>= 1U) {
          float* at = scores[j] + column;
          put(at, (bits & 1U) != 0 ? lanes_at(at) : splat(kMinusInfinity));
        }
      }
    }
  }

  View k_view_, v_view_;
  Piece keys_;
  Columns columns_;
  float scale_, softcap_;
  Matrix q_, q_transposed_, k_, v_, scores_, slopes_;
};

int32_t rows_per_tile(const KeyPattern& pattern, int32_t piece, int32_t group) {
  return pattern.shares_keys(piece) ? std::max(1, kTile / group) : 1;
}

template <class Visit>
void for_each_part_of_group(const RowTile& tile, int32_t key_head, int32_t group,
                            const Visit& visit) {
  for (int32_t head = 0; head < group; head += kTile) {
    visit(Columns{tile, key_head, key_head * group + head, std::min(kTile, group - head)});
  }
}

template <class Arguments>
double work_of(const Arguments& args) {
  double pairs = 0;
  for (int32_t i = 0; i < args.queries.count; ++i) {
    pairs += static_cast<double>(args.queries.host[i].rows) * args.keys.host[i].rows;
  }
  return pairs * args.q.heads * (args.q.dim + args.v.dim);
}

void forward_tile(const AttentionForward& args, const KeyPattern& pattern, const Columns& columns) {
  const Piece& queries = args.queries.host[columns.tile.entry];
  Scratch scratch;
  Scores tile(args, columns, scratch);
  const Matrix o = scratch.matrix(columns.count(), args.v.dim);
  clear(o);
  RunningSoftmax softmax{};
  softmax.maximum.fill(kMinusInfinity);
  if (args.merge) {
    // An earlier result acts as one key whose score is its lse and whose value is its o.
    columns.for_each([&](int32_t column, int32_t row, int32_t head) {
      const float lse = scalar_at(args.lse, queries, row, head);
      if (lse == kMinusInfinity) return;
      softmax.maximum[column] = lse;
      softmax.sum[column] = 1;
      load_row(o[column], row_at(args.o, queries, row, head));
    });
  } else if (args.sinks != nullptr) {
    // So does a sink, with the value 0.
    columns.for_each([&](int32_t column, int32_t /*row*/, int32_t head) {
      softmax.maximum[column] = args.sinks[head];
      softmax.sum[column] = args.sinks[head] == kMinusInfinity ? 0 : 1;
    });
  }
  pattern.for_each_tile(columns.tile, [&](const KeyTile& keys) {
    if (!tile.compute(keys)) return;
    softmax.extend(tile.scores());
    scale_rows(o, softmax.shrink.data(), o);
    multiply_add(o, transposed(tile.scores()), tile.v());
  });
  columns.for_each([&](int32_t column, int32_t row, int32_t head) {
    const float sum = softmax.sum[column];
    if (sum != 0) set_scaled(o[column], 1 / sum, o[column], o.columns);
    store_row(row_at(args.o, queries, row, head), o[column]);
    scalar_at(args.lse, queries, row, head) =
        sum == 0 ? kMinusInfinity : softmax.maximum[column] + std::log(sum);
  });
}

// The fp32 sums of dk and dv, side by side in a row for each key. Query tiles are dealt to a few
// copies, so that one long sequence keeps several threads busy without atomic additions.
class KeyGradients {
 public:
  KeyGradients(const AttentionBackward& args, Context& context)
      : keys_(args.keys),
        heads_(args.k.heads),
        dv_column_(whole_lanes(args.k.dim)),
        width_(dv_column_ + whole_lanes(args.v.dim)) {
    constexpr int64_t kWantedTasks = 16;
    constexpr int64_t kLeastRowsPerCopy = 512;
    constexpr int64_t kMostFloats = int64_t{1} << 27;
    const int64_t longest = std::max(1, args.queries.most_rows());
    const int64_t long_tasks = std::max<int64_t>(1, args.queries.rows / longest * heads_);
    const int64_t floats = heads_ * keys_.rows * width_;
    copies_ = std::max<int64_t>(1, std::min({kWantedTasks / long_tasks, longest / kLeastRowsPerCopy,
                                             kMostFloats / (floats + 1)}));
    sums_ = context.take<float>(copies_ * floats);
  }

  int64_t copies() const { return copies_; }
  int64_t dv_column() const { return dv_column_; }
  Matrix of(int32_t piece, int64_t head, int64_t copy) const {
    const Piece& keys = keys_.host[piece];
    return {sums_ + ((copy * heads_ + head) * keys_.rows + keys.offset) * width_, keys.rows, width_,
            width_};
  }

 private:
  Table<Piece> keys_;
  int64_t heads_;
  int64_t dv_column_;
  int64_t width_;
  int64_t copies_ = 1;
  float* sums_ = nullptr;
};

void backward_tile(const AttentionBackward& args, const KeyPattern& pattern, const Columns& columns,
                   const Matrix& key_sums, int64_t dv_column) {
  const Piece& queries = args.queries.host[columns.tile.entry];
  Scratch scratch;
  Scores tile(args, columns, scratch);
  const Matrix d_o = scratch.matrix(columns.count(), args.v.dim);
  auto* o = scratch.array<float>(args.v.dim);
  std::array<float, kTile> lse{};
  std::array<float, kTile> delta{};
  columns.for_each([&](int32_t column, int32_t row, int32_t head) {
    load_row(d_o[column], row_at(args.d_o, queries, row, head));
    load_row(o, row_at(args.o, queries, row, head));
    delta[column] = dot(d_o[column], o, d_o.columns);
    lse[column] = scalar_at(args.lse, queries, row, head);
  });
  const Matrix d_o_transposed = transpose(scratch.matrix(d_o.columns, d_o.rows), d_o);
  const Matrix d_score_room = scratch.matrix(kTile, columns.count());
  const Matrix key_room = scratch.matrix(kTile, key_sums.columns);
  const Matrix dq = scratch.matrix(columns.count(), args.q.dim);
  clear(dq);

  pattern.for_each_tile(columns.tile, [&](const KeyTile& keys) {
    if (!tile.compute(keys)) return;
    const Matrix d_scores = d_score_room.top(keys.count);
    multiply(d_scores, tile.v(), d_o_transposed);
    differentiate_softmax(tile.scores(), d_scores, lse.data(), delta.data());
    if (args.softcap != 0) multiply_elements(d_scores, tile.slopes());
    multiply_add(dq, transposed(d_scores), tile.k(), args.scale);
    multiply(key_room.corner(keys.count, args.k.dim), d_scores, tile.q(), args.scale);
    multiply({key_room.data + dv_column, keys.count, args.v.dim, key_room.stride}, tile.scores(),
             d_o);
    for (int32_t j = 0; j < keys.count; ++j) {
      add_scaled(key_sums[keys.rows[j]], 1, key_room[j], key_sums.columns);
    }
  });
  columns.for_each([&](int32_t column, int32_t row, int32_t head) {
    store_row(row_at(args.dq, queries, row, head), dq[column], args.add);
  });
}

void store_key_gradients(const AttentionBackward& args, const KeyGradients& gradients) {
  const double work = kElementWork * args.keys.rows * args.k.heads * (args.k.dim + args.v.dim);
  run_tiles(tiles_of(args.keys), args.k.heads, work, [&](const RowTile& tile, int64_t head) {
    const Piece& keys = args.keys.host[tile.entry];
    const Matrix sums = gradients.of(tile.entry, head, 0);
    for (int32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      for (int64_t copy = 1; copy < gradients.copies(); ++copy) {
        add_scaled(sums[row], 1, gradients.of(tile.entry, head, copy)[row], sums.columns);
      }
      store_row(row_at(args.dk, keys, row, head), sums[row], args.add);
      store_row(row_at(args.dv, keys, row, head), sums[row] + gradients.dv_column(), args.add);
    }
  });
}

}  // namespace

void attend(const AttentionForward& args, const KeyPattern& pattern) {
  if (args.queries.rows == 0 || args.k.heads == 0) return;
  const int32_t group = args.q.heads / args.k.heads;
  std::vector<RowTile> tiles;
  for (int32_t piece = 0; piece < args.queries.count; ++piece) {
    if (args.merge && args.keys.host[piece].rows == 0) continue;
    append_tiles(tiles, piece, args.queries.host[piece].rows, rows_per_tile(pattern, piece, group));
  }
  run_tiles(tiles, args.k.heads, work_of(args), [&](const RowTile& tile, int64_t key_head) {
    for_each_part_of_group(tile, key_head, group,
                           [&](const Columns& columns) { forward_tile(args, pattern, columns); });
  });
}

void attend_backward(const AttentionBackward& args, const KeyPattern& pattern, Context& context) {
  const Context::Scope scope(context);
  const KeyGradients gradients(args, context);
  if (context.sizing() || args.k.heads == 0) return;
  const int32_t group = args.q.heads / args.k.heads;
  const int64_t copies = gradients.copies();
  run_tasks(copies * args.k.heads * args.queries.count, 2.5 * work_of(args), [&](int64_t task) {
    const int64_t copy = task % copies;
    const auto key_head = static_cast<int32_t>(task / copies % args.k.heads);
    const auto piece = static_cast<int32_t>(task / copies / args.k.heads);
    const Matrix sums = gradients.of(piece, key_head, copy);
    clear(sums);
    const int32_t rows = args.queries.host[piece].rows;
    const int32_t size = rows_per_tile(pattern, piece, group);
    for (int32_t row = copy * size; row < rows; row += copies * size) {
      const RowTile tile{piece, row, std::min(size, rows - row)};
      for_each_part_of_group(tile, key_head, group, [&](const Columns& columns) {
        backward_tile(args, pattern, columns, sums, gradients.dv_column());
      });
    }
  });
  store_key_gradients(args, gradients);
}

}  // namespace seamcheck::optimized::cpu
