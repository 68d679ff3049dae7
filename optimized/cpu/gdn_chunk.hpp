// The gated delta rule on a chunk of up to 64 tokens, as matrix products. From the state S that
// enters the chunk, with D[i][j] the decay from token j to token i, `a` the decay from the chunk's
// start and `e` the decay to its end:
//
//   A = D * K K^T, below the diagonal        R = V - a K S - A U, where U = beta R
//   B = D * Q K^T, up to the diagonal        O = scale (a Q S + B U)
//                                            S <- a[last] S + K^T (e U)
//
// Each decay is the exponential of the sum of just its own gates, so none can overflow, and a hard
// reset costs the others no precision.
#pragma once

#include <array>
#include <cstdint>

#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {

// What one value head of one piece reads.
struct GdnHead {
  template <class Arguments>
  GdnHead(const Arguments& args, int64_t task, int64_t value_size)
      : q(args.q),
        k(args.k),
        v(args.v),
        g(args.g),
        beta(args.beta),
        entry(task / args.g.heads),
        piece(args.pieces.host[entry]),
        head(task % args.g.heads),
        key_head(head / (args.g.heads / args.k.heads)),
        value_dim(value_size),
        l2norm(args.l2norm) {}

  // Of `q` or `k`, normed if they are to be.
  void load_key_rows(const Matrix& to, const View& from, int64_t first_row) const;
  void load_values(const Matrix& to, int64_t first_row) const;
  // An absent state is 0, and is not stored.
  void load_state(const Matrix& to, const View& from) const;
  void store_state(const View& to, const Matrix& from) const;

  View q, k, v, g, beta;
  int64_t entry;
  Piece piece;
  int64_t head;
  int64_t key_head;
  int64_t value_dim;
  bool l2norm;
};

// What `l2norm` multiplies a row by.
float inverse_length(const float* row, int64_t size);

// The steps are called in this order, and those that are not needed are left out.
struct GdnChunk {
  GdnChunk(const GdnHead& of, Scratch& scratch);

  void load_keys(int64_t first);    // k, beta, the decays and A.
  void load_queries();              // q and B.
  void solve(const Matrix& state);  // r and u.
  void advance(const Matrix& state) const;

  float whole_decay() const { return from_start[rows - 1]; }

  const GdnHead& source;
  int64_t first_row = 0;
  int64_t rows = 0;
  std::array<float, kTile> beta{}, from_start{};
  const float* to_end = nullptr;
  Matrix q, k, k_transposed;
  Matrix decay, key_overlap, query_overlap;  // D, A and B, with zeros outside their triangles.
  Matrix r, u;
};

// Rows that a triangular solve finishes one by one, between its matrix products.
inline constexpr int64_t kSolveRows = 6;

template <class Arguments>
double gdn_work(const Arguments& args, int64_t value_dim) {
  return 3.0 * args.pieces.rows * args.g.heads * (args.k.dim + kTile) * value_dim;
}

}  // namespace seamcheck::optimized::cpu
