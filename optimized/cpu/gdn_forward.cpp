// The chunked gated delta rule, a task for each piece and value head; gdn_chunk.hpp has the
// formulas. Also the step that carries a state across a rank.
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/gdn_chunk.hpp"
#include "optimized/cpu/kda.hpp"

namespace seamcheck::optimized::cpu {
namespace {

void scan(const GdnForward& args, const GdnHead& source) {
  Scratch scratch;
  GdnChunk chunk(source, scratch);
  const Matrix state = scratch.matrix(args.k.dim, source.value_dim);
  const Matrix o_room = scratch.matrix(kTile, source.value_dim);
  source.load_state(state, args.h0);
  for (int64_t first = 0; first < source.piece.rows; first += kTile) {
    chunk.load_keys(first);
    chunk.solve(state);
    if (args.o.present()) {
      const Matrix o = o_room.top(chunk.rows);
      chunk.load_queries();
      multiply(o, chunk.q, state, args.scale);
      scale_rows(o, chunk.from_start.data(), o);
      multiply_add(o, chunk.query_overlap, chunk.u, args.scale);
      store_rows(args.o, source.piece, first, source.head, o);
    }
    chunk.advance(state);
  }
  source.store_state(args.ht, state);
}

}  // namespace

void gdn_forward(const GdnForward& args) {
  if (!args.o.present() && !args.ht.present()) return;
  const int64_t value_dim = args.o.present() ? args.o.dim : args.ht.dim / args.k.dim;
  const auto run = args.g.dim > 1 ? kda_forward : scan;
  run_tasks(int64_t{args.pieces.count} * args.g.heads, gdn_work(args, value_dim),
            [&](int64_t task) { run(args, GdnHead(args, task, value_dim)); });
}

void apply_transition(const ApplyTransition& args) {
  const int64_t key_dim = args.key_dim;
  const int64_t value_dim = args.out.dim / key_dim;
  const int64_t count = int64_t{args.out.tokens} * args.out.heads;
  run_tasks(count, static_cast<double>(count) * key_dim * args.out.dim, [&](int64_t task) {
    const auto row_of = [&](const View& view, int64_t i) {
      return row_at(view, 0, task / args.out.heads, task % args.out.heads)
          .part(i * value_dim, value_dim);
    };
    Scratch scratch;
    const Matrix s = scratch.matrix(key_dim, value_dim);
    const Matrix out = scratch.matrix(key_dim, value_dim);
    for (int64_t i = 0; i < key_dim; ++i) {
      load_row(s[i], row_of(args.s, i));
      load_row(out[i], row_of(args.b, i));
    }
    const auto* m = reinterpret_cast<const float*>(row_of(args.m, 0).data);
    multiply_add(out, args.transpose ? LeftFactor(m, 1, key_dim) : LeftFactor(m, key_dim, 1), s);
    for (int64_t i = 0; i < key_dim; ++i) store_row(row_of(args.out, i), out[i]);
  });
}

}  // namespace seamcheck::optimized::cpu
