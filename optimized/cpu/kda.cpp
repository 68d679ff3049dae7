// A decay for each channel does not factor out of a chunk's products, so this runs token by token.
// Each column s of the state is a recurrence of its own, and is held as a row of whole lanes:
//
//   p = exp(g) * s        r = v - k . p        s <- p + beta r k        o = scale q . s
//
// Going back with G, the gradient of s, and do already times `scale`:
//
//   G <- G + do q         w = k . G            dv = beta w              dbeta += w r
//   dq += do s            dk += beta r G - dv p
//   G <- G - dv k         dg += G * p          G <- exp(g) * G
#include "optimized/cpu/kda.hpp"

namespace seamcheck::optimized::cpu {
namespace {

// So many columns go through a chunk together, which keeps their history in the cache.
constexpr int64_t kColumns = 8;

// Up to kTile tokens. Rows are 0 past their last channel, and so are those of the states.
struct Chunk {
  Chunk(const GdnHead& of, Scratch& scratch)
      : source(of),
        q(scratch.matrix(kTile, of.k.dim)),
        k(scratch.matrix(kTile, of.k.dim)),
        decay(scratch.matrix(kTile, of.k.dim)),
        r(scratch.matrix(kTile, of.value_dim)) {}

  void load(int64_t first, bool with_queries) {
    rows = q.rows = k.rows = decay.rows = r.rows =
        std::min<int64_t>(kTile, source.piece.rows - first);
    if (with_queries) source.load_key_rows(q, source.q, first);
    source.load_key_rows(k, source.k, first);
    source.load_values(r, first);
    load_rows(decay, source.g, source.piece, first, source.head);
    for (int64_t t = 0; t < rows; ++t) {
      beta[t] = scalar_at(source.beta, source.piece, first + t, source.head);
      for (int64_t i = 0; i < decay.columns; i += kLanes)
        put(decay[t] + i, exponential(lanes_at(decay[t] + i)));
    }
  }

  // Takes a column past token t, and turns its v into r. `p` may be `s`.
  void step(int64_t t, int64_t column, float* s, float* p) const {
    const int64_t size = whole_lanes(k.columns);
    for (int64_t i = 0; i < size; i += kLanes) put(p + i, lanes_at(decay[t] + i) * lanes_at(s + i));
    r[t][column] -= dot(k[t], p, size);
    const float u = beta[t] * r[t][column];
    for (int64_t i = 0; i < size; i += kLanes) put(s + i, lanes_at(p + i) + u * lanes_at(k[t] + i));
  }

  // Calls after(t, column) once the column has passed token t.
  template <class After>
  void advance(const Matrix& state, const After& after) const {
    for (int64_t first = 0; first < state.rows; first += kColumns) {
      for (int64_t t = 0; t < rows; ++t) {
        for (int64_t j = first; j < std::min(first + kColumns, state.rows); ++j) {
          step(t, j, state[j], state[j]);
          after(t, j);
        }
      }
    }
  }

  const GdnHead& source;
  int64_t rows = 0;
  Matrix q, k, decay, r;
  std::array<float, kTile> beta{};
};

void load_columns(const Matrix& to, const GdnHead& source, const View& from) {
  clear(to);
  if (!from.present()) return;
  const auto* state = from.at<const float>(0, source.entry, source.head);
  for (int64_t j = 0; j < to.rows; ++j) {
    for (int64_t i = 0; i < to.columns; ++i) to[j][i] = state[i * to.rows + j];
  }
}

void store_columns(const View& to, const GdnHead& source, const Matrix& from) {
  Scratch scratch;
  source.store_state(to, transpose(scratch.matrix(from.columns, from.rows), from));
}

// What a chunk's columns add up to, with a row for each token.
struct Gradients {
  Matrix d_o, dq, dk, dg, dv;
  std::array<float, kTile> dbeta{};
};

// Takes a column's G back past token t. Without `p`, it does nothing else.
void step_back(const Chunk& chunk, int64_t t, int64_t column, const float* p, float* d_state,
               Gradients& out) {
  const int64_t size = whole_lanes(chunk.k.columns);
  const float d_o = out.d_o[t][column];
  add_scaled(d_state, d_o, chunk.q[t], size);
  const float w = dot(chunk.k[t], d_state, size);
  const float dv = out.dv[t][column] = chunk.beta[t] * w;
  const float u = chunk.beta[t] * chunk.r[t][column];
  out.dbeta[t] += w * chunk.r[t][column];
  const auto add = [](float* to, Lanes term) { put(to, lanes_at(to) + term); };
  for (int64_t i = 0; i < size; i += kLanes) {
    const Lanes k = lanes_at(chunk.k[t] + i);
    const Lanes after = lanes_at(d_state + i);
    const Lanes before = after - dv * k;
    put(d_state + i, lanes_at(chunk.decay[t] + i) * before);
    if (p == nullptr) continue;
    const Lanes decayed = lanes_at(p + i);
    add(out.dq[t] + i, d_o * (decayed + u * k));
    add(out.dk[t] + i, u * after - dv * decayed);
    add(out.dg[t] + i, before * decayed);
  }
}

// Uses up `state`, which is the one that enters the chunk. If it has no rows, only G is worked out.
void retreat(const Chunk& chunk, const Matrix& state, const Matrix& d_state, Gradients& out) {
  Scratch scratch;
  const Matrix history = scratch.matrix(kTile * kColumns, state.columns);
  for (int64_t first = 0; first < d_state.rows; first += kColumns) {
    const int64_t end = std::min(first + kColumns, d_state.rows);
    const auto p = [&](int64_t t, int64_t j) { return history[t * kColumns + j - first]; };
    for (int64_t t = 0; state.rows > 0 && t < chunk.rows; ++t) {
      for (int64_t j = first; j < end; ++j) chunk.step(t, j, state[j], p(t, j));
    }
    for (int64_t t = chunk.rows - 1; t >= 0; --t) {
      for (int64_t j = first; j < end; ++j)
        step_back(chunk, t, j, state.rows > 0 ? p(t, j) : nullptr, d_state[j], out);
    }
  }
}

}  // namespace

void kda_forward(const GdnForward& args, const GdnHead& source) {
  Scratch scratch;
  Chunk chunk(source, scratch);
  const Matrix state = scratch.matrix(source.value_dim, args.k.dim);
  const Matrix o = scratch.matrix(kTile, source.value_dim);
  const bool has_output = args.o.present();
  load_columns(state, source, args.h0);
  for (int64_t first = 0; first < source.piece.rows; first += kTile) {
    chunk.load(first, has_output);
    chunk.advance(state, [&](int64_t t, int64_t j) {
      if (has_output) o[t][j] = args.scale * dot(chunk.q[t], state[j], whole_lanes(args.k.dim));
    });
    if (has_output) store_rows(args.o, source.piece, first, source.head, o.top(chunk.rows));
  }
  store_columns(args.ht, source, state);
}

void kda_backward(const GdnBackward& args, const GdnHead& source, const Matrix& dq,
                  const Matrix& dk) {
  const int64_t chunks = divide_up(source.piece.rows, kTile);
  const int64_t columns = args.dq.present() ? source.value_dim : 0;
  Scratch scratch;
  Chunk chunk(source, scratch);
  const Matrix states = scratch.matrix(chunks * columns, args.k.dim);
  const auto state_before = [&](int64_t index) { return states.slice(index * columns, columns); };
  if (states.rows > 0) load_columns(state_before(0), source, args.h0);
  for (int64_t index = 1; columns > 0 && index < chunks; ++index) {
    set_scaled(state_before(index), 1, state_before(index - 1));
    chunk.load((index - 1) * kTile, false);
    chunk.advance(state_before(index), [](int64_t /*t*/, int64_t /*column*/) {});
  }

  const Matrix d_state = scratch.matrix(source.value_dim, args.k.dim);
  load_columns(d_state, source, args.dht);
  for (int64_t index = chunks - 1; index >= 0; --index) {
    const int64_t first = index * kTile;
    chunk.load(first, true);
    Scratch inner;
    Gradients out{.d_o = inner.matrix(chunk.rows, source.value_dim),
                  .dg = inner.matrix(chunk.rows, args.k.dim),
                  .dv = inner.matrix(chunk.rows, source.value_dim)};
    if (columns > 0) {
      out.dq = dq.slice(first, chunk.rows);
      out.dk = dk.slice(first, chunk.rows);
      for (const Matrix& sums : {out.dq, out.dk, out.dg}) clear(sums);
    }
    load_rows(out.d_o, args.d_o, source.piece, first, source.head);
    set_scaled(out.d_o, args.scale, out.d_o);
    retreat(chunk, state_before(index), d_state, out);
    if (columns == 0) continue;
    store_rows(args.dv, source.piece, first, source.head, out.dv);
    store_rows(args.dg, source.piece, first, source.head, out.dg);
    for (int64_t t = 0; t < chunk.rows; ++t)
      scalar_at(args.dbeta, source.piece, first + t, source.head) = out.dbeta[t];
  }
  store_columns(args.dh0, source, d_state);
}

}  // namespace seamcheck::optimized::cpu
