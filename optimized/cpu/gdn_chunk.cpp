#include "optimized/cpu/gdn_chunk.hpp"

#include <cmath>
#include <limits>

namespace seamcheck::optimized::cpu {

void GdnHead::load_key_rows(const Matrix& to, const View& from, int64_t first_row) const {
  load_rows(to, from, piece, first_row, key_head);
  for (int64_t i = 0; l2norm && i < to.rows; ++i) {
    set_scaled(to[i], inverse_length(to[i], to.columns), to[i], to.columns);
  }
}

void GdnHead::load_values(const Matrix& to, int64_t first_row) const {
  if (!v.present()) return clear(to);
  load_rows(to, v, piece, first_row, head);
}

void GdnHead::load_state(const Matrix& to, const View& from) const {
  if (!from.present()) return clear(to);
  const Row state = row_at(from, 0, entry, head);
  for (int64_t i = 0; i < to.rows; ++i) load_row(to[i], state.part(i * to.columns, to.columns));
}

void GdnHead::store_state(const View& to, const Matrix& from) const {
  if (!to.present()) return;
  const Row state = row_at(to, 0, entry, head);
  for (int64_t i = 0; i < from.rows; ++i) {
    store_row(state.part(i * from.columns, from.columns), from[i]);
  }
}

float inverse_length(const float* row, int64_t size) {
  return 1 / std::sqrt(dot(row, row, size) + 1e-6F);
}

GdnChunk::GdnChunk(const GdnHead& of, Scratch& scratch)
    : source(of),
      q(scratch.matrix(kTile, of.k.dim)),
      k(scratch.matrix(kTile, of.k.dim)),
      k_transposed(scratch.matrix(of.k.dim, kTile)),
      decay(scratch.matrix(kTile, kTile)),
      key_overlap(scratch.matrix(kTile, kTile)),
      query_overlap(scratch.matrix(kTile, kTile)),
      r(scratch.matrix(kTile, of.value_dim)),
      u(scratch.matrix(kTile, of.value_dim)) {}

void GdnChunk::load_keys(int64_t first) {
  first_row = first;
  rows = std::min<int64_t>(kTile, source.piece.rows - first);
  q.rows = k.rows = r.rows = u.rows = rows;
  for (Matrix* square : {&decay, &key_overlap, &query_overlap})
    *square = square->corner(rows, rows);

  std::array<float, kTile> log_decay;  // To the current token, from each.
  log_decay.fill(-std::numeric_limits<float>::infinity());
  float log_from_start = 0;
  for (int64_t i = 0; i < rows; ++i) {
    const float gate = scalar_at(source.g, source.piece, first + i, source.head);
    beta[i] = scalar_at(source.beta, source.piece, first + i, source.head);
    log_from_start += gate;
    from_start[i] = log_from_start;
    for (int64_t j = 0; j < rows; j += kLanes) {
      const Lanes logs = lanes_at(&log_decay[j]) + gate;
      put(&log_decay[j], logs);
      put(decay[i] + j, j < i ? exponential(logs) : Lanes{});
    }
    log_decay[i] = 0;
    decay[i][i] = 1;
  }
  for (int64_t i = 0; i < rows; i += kLanes)
    put(&from_start[i], exponential(lanes_at(&from_start[i])));
  to_end = decay[rows - 1];

  source.load_key_rows(k, source.k, first);
  k_transposed = transpose(k_transposed, k);
  multiply(key_overlap, k, k_transposed);
  multiply_elements(key_overlap, decay);
  for (int64_t i = 0; i < rows; ++i) key_overlap[i][i] = 0;
}

void GdnChunk::load_queries() {
  source.load_key_rows(q, source.q, first_row);
  multiply(query_overlap, q, k_transposed);
  multiply_elements(query_overlap, decay);
}

void GdnChunk::solve(const Matrix& state) {
  source.load_values(r, first_row);
  multiply(u, k, state);
  for (int64_t i = 0; i < rows; ++i) add_scaled(r[i], -from_start[i], u[i], r.columns);
  // Forward substitution stays accurate for repeated keys, where a series for the inverse does not.
  for (int64_t first = 0; first < rows; first += kSolveRows) {
    const int64_t count = std::min(kSolveRows, rows - first);
    if (first > 0)
      multiply_add(r.slice(first, count), key_overlap.slice(first, count), u.top(first), -1);
    for (int64_t i = first; i < first + count; ++i) {
      for (int64_t j = first; j < i; ++j) add_scaled(r[i], -key_overlap[i][j], u[j], r.columns);
      set_scaled(u[i], beta[i], r[i], r.columns);
    }
  }
}

void GdnChunk::advance(const Matrix& state) const {
  Scratch scratch;
  const Matrix surviving = scratch.matrix(rows, u.columns);
  scale_rows(surviving, to_end, u);
  set_scaled(state, whole_decay(), state);
  multiply_add(state, k_transposed, surviving);
}

}  // namespace seamcheck::optimized::cpu
