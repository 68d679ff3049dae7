// Sparse attention: each query gathers the tokens of its blocks and its tail into key tiles, at a
// cost that does not grow with the sequence. While a selection still covers much of the sequence,
// it is cheaper for neighbouring queries to share tiles, and each to mask what it did not select.
#include "optimized/cpu/attend.hpp"
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/matrix.hpp"

namespace seamcheck::optimized::cpu {
namespace {

class Selection final : public KeyPattern {
 public:
  explicit Selection(const SparseAttentionForward& args) : args_(args) {}

  bool shares_keys(int32_t piece) const override {
    const int64_t group = args_.q.heads / args_.k.heads;
    const int64_t budget = (args_.blocks.dim + int64_t{1}) * args_.block_size;
    // A lone query fills whole lanes with its heads, and pays as much again for the gathering.
    return args_.keys.host[piece].rows / 2 * group <= budget * 2 * whole_lanes(group);
  }

  void for_each_tile(const RowTile& queries, const Visit& visit) const override {
    if (shares_keys(queries.entry)) return share(queries, visit);
    gather(queries, visit);
  }

 private:
  // Calls visit(begin, end) for each run of keys that a query sees.
  template <class VisitRun>
  void for_each_run(int32_t piece, int32_t row, const VisitRun& visit) const {
    const Piece& queries = args_.queries.host[piece];
    const int32_t size = args_.block_size;
    const int32_t end = reach(piece, row);
    const int32_t candidates = end / size;
    const auto* ids = args_.blocks.at<const int32_t>(queries.batch, queries.first_row + row, 0);
    for (int32_t slot = 0; slot < args_.blocks.dim; ++slot) {
      const int32_t id = ids[slot];
      if (id >= 0 && id < candidates) visit(id * size, (id + 1) * size);
    }
    visit(candidates * size, end);
  }

  int32_t reach(int32_t piece, int32_t row) const {
    return std::min(args_.queries.host[piece].position(row) + 1, args_.keys.host[piece].rows);
  }

  void gather(const RowTile& query, const Visit& visit) const {
    KeyTile tile;
    const auto flush = [&] {
      tile.visible[0] = low_bits(tile.count);
      visit(tile);
      tile.count = 0;
    };
    for_each_run(query.entry, query.first_row, [&](int32_t begin, int32_t end) {
      for (int32_t key = begin; key < end; ++key) {
        tile.rows[tile.count++] = key;
        if (tile.count == kTile) flush();
      }
    });
    if (tile.count > 0) flush();
  }

  // Tiles lie on a fixed grid, so a query's rounding does not depend on its neighbours' choices.
  void share(const RowTile& queries, const Visit& visit) const {
    const int32_t keys = reach(queries.entry, queries.first_row + queries.rows - 1);
    const int64_t tiles = divide_up(keys, kTile);
    Scratch scratch;
    auto* seen = scratch.array<uint64_t>(tiles * queries.rows);
    std::fill_n(seen, tiles * queries.rows, 0);
    for (int32_t i = 0; i < queries.rows; ++i) {
      for_each_run(queries.entry, queries.first_row + i, [&](uint32_t begin, uint32_t end) {
        for (; begin < end; begin += kTile - begin % kTile) {
          seen[i * tiles + begin / kTile] |= low_bits(end - begin) << begin % kTile;
        }
      });
    }
    KeyTile tile;
    for (int32_t index = 0; index < tiles; ++index) {
      tile.take_neighbours(index * kTile, keys);
      for (int32_t i = 0; i < queries.rows; ++i) tile.visible[i] = seen[i * tiles + index];
      visit(tile);
    }
  }

  const SparseAttentionForward& args_;
};

template <class Dense>
Dense as_dense(const SparseAttentionForward& args) {
  return {.q = args.q,
          .k = args.k,
          .v = args.v,
          .o = args.o,
          .lse = args.lse,
          .queries = args.queries,
          .keys = args.keys,
          .scale = args.scale,
          .softcap = args.softcap};
}

}  // namespace

void sparse_attention_forward(const SparseAttentionForward& args) {
  auto dense = as_dense<AttentionForward>(args);
  dense.sinks = args.sinks;
  attend(dense, Selection(args));
}

void sparse_attention_backward(const SparseAttentionBackward& args, Context& context) {
  auto dense = as_dense<AttentionBackward>(args.forward);
  dense.d_o = args.d_o;
  dense.dq = args.dq;
  dense.dk = args.dk;
  dense.dv = args.dv;
  attend_backward(dense, Selection(args.forward), context);
}

}  // namespace seamcheck::optimized::cpu
