// The chunked gated delta rule's gradients, in the notation of gdn_chunk.hpp. A first sweep keeps
// the state that enters each chunk. The second goes back with G, the gradient of the state that
// leaves the chunk, and dO already times `scale`:
//
//   W = B^T dO + e K G - A^T dV, where dV = beta W          dbeta = W . R
//   dB = D * dO U^T        dQ = a dO S^T + dB K
//   dA = -D * dV U^T       dK = -a dV S^T + e U G^T + dB^T Q + (dA + dA^T) K
//                          G <- a[last] G + Q^T (a dO) - K^T (a dV)
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/gdn_chunk.hpp"
#include "optimized/cpu/kda.hpp"

namespace seamcheck::optimized::cpu {
namespace {

// Each value head's share of dq or dk, before the sum over its group.
struct Shares {
  Matrix of(const Piece& piece, int64_t head) const {
    return {data + (head * rows + piece.offset) * whole_lanes(dim), piece.rows, dim,
            whole_lanes(dim)};
  }

  float* data = nullptr;
  int64_t rows = 0;
  int64_t dim = 0;
};

class BackwardScan {
 public:
  BackwardScan(const GdnBackward& args, const GdnHead& source)
      : args_(args),
        source_(source),
        chunk_(source, scratch_),
        d_state_(scratch_.matrix(args.k.dim, source.value_dim)),
        d_o_(scratch_.matrix(kTile, source.value_dim)),
        w_(scratch_.matrix(kTile, source.value_dim)),
        dv_(scratch_.matrix(kTile, source.value_dim)) {}

  void run(const Matrix& dq, const Matrix& dk) {
    const int64_t chunks = divide_up(source_.piece.rows, kTile);
    const bool only_state = !args_.dq.present();
    if (!only_state && chunks > 0) keep_states(chunks);
    source_.load_state(d_state_, args_.dht);
    for (int64_t index = chunks - 1; index >= 0; --index) {
      const int64_t first = index * kTile;
      chunk_.load_keys(first);
      chunk_.load_queries();
      solve_backward();
      if (!only_state) {
        chunk_.solve(state_before(index));
        store_token_gradients(state_before(index), dq.slice(first, chunk_.rows),
                              dk.slice(first, chunk_.rows));
      }
      if (index > 0 || args_.dh0.present()) retreat();
    }
    source_.store_state(args_.dh0, d_state_);
  }

 private:
  Matrix state_before(int64_t chunk) const {
    return states_.slice(chunk * args_.k.dim, args_.k.dim);
  }

  void keep_states(int64_t chunks) {
    states_ = scratch_.matrix(chunks * args_.k.dim, source_.value_dim);
    source_.load_state(state_before(0), args_.h0);
    for (int64_t index = 1; index < chunks; ++index) {
      const Matrix state = state_before(index);
      set_scaled(state, 1, state_before(index - 1));
      chunk_.load_keys((index - 1) * kTile);
      chunk_.solve(state);
      chunk_.advance(state);
    }
  }

  // dO, W and dV.
  void solve_backward() {
    const int64_t rows = chunk_.rows;
    const Matrix& overlap = chunk_.key_overlap;
    d_o_.rows = w_.rows = dv_.rows = rows;
    load_rows(d_o_, args_.d_o, source_.piece, chunk_.first_row, source_.head);
    set_scaled(d_o_, args_.scale, d_o_);
    multiply(w_, chunk_.k, d_state_);
    scale_rows(w_, chunk_.to_end, w_);
    multiply_add(w_, transposed(chunk_.query_overlap), d_o_);
    for (int64_t end = rows; end > 0; end -= kSolveRows) {
      const int64_t first = std::max<int64_t>(0, end - kSolveRows);
      if (end < rows) {
        multiply_add(w_.slice(first, end - first), {overlap[end] + first, 1, overlap.stride},
                     dv_.slice(end, rows - end), -1);
      }
      for (int64_t i = end - 1; i >= first; --i) {
        for (int64_t j = i + 1; j < end; ++j) add_scaled(w_[i], -overlap[j][i], dv_[j], w_.columns);
        set_scaled(dv_[i], chunk_.beta[i], w_[i], w_.columns);
      }
    }
  }

  void store_token_gradients(const Matrix& state, const Matrix& dq, const Matrix& dk) const {
    const int64_t rows = chunk_.rows;
    const int64_t key_dim = state.rows;
    const int64_t value_dim = state.columns;
    Scratch scratch;

    // The paths through the two states.
    const Matrix flipped = scratch.matrix(value_dim, key_dim);
    const Matrix dk_by_end = scratch.matrix(rows, key_dim);
    transpose(flipped, state);
    multiply(dq, d_o_, flipped);
    multiply(dk, dv_, flipped, -1);
    scale_rows(dq, chunk_.from_start.data(), dq);
    scale_rows(dk, chunk_.from_start.data(), dk);
    multiply(dk_by_end, chunk_.u, transpose(flipped, d_state_));
    scale_rows(dk_by_end, chunk_.to_end, dk_by_end);
    GatePaths paths{};
    for (int64_t i = 0; i < key_dim; ++i) paths.through += dot(state[i], d_state_[i], value_dim);
    paths.through *= chunk_.whole_decay();
    for (int64_t i = 0; i < rows; ++i) {
      paths.from_start[i] = dot(chunk_.q[i], dq[i], key_dim) + dot(chunk_.k[i], dk[i], key_dim);
      paths.to_end[i] = dot(chunk_.k[i], dk_by_end[i], key_dim);
      add_scaled(dk[i], 1, dk_by_end[i], key_dim);
    }

    // The paths from token to token.
    const Matrix u_transposed = transpose(scratch.matrix(value_dim, rows), chunk_.u);
    const Matrix d_query_overlap = scratch.matrix(rows, rows);
    const Matrix d_key_overlap = scratch.matrix(rows, rows);
    multiply(d_query_overlap, d_o_, u_transposed);
    multiply(d_key_overlap, dv_, u_transposed, -1);
    store_gate_gradients(paths, d_query_overlap, d_key_overlap);
    multiply_elements(d_query_overlap, chunk_.decay);
    multiply_elements(d_key_overlap, chunk_.decay);
    for (int64_t i = 0; i < rows; ++i) {
      d_key_overlap[i][i] = 0;
      for (int64_t j = 0; j < i; ++j) d_key_overlap[j][i] = d_key_overlap[i][j];
    }
    multiply_add(dq, d_query_overlap, chunk_.k);
    multiply_add(dk, transposed(d_query_overlap), chunk_.q);
    multiply_add(dk, d_key_overlap, chunk_.k);

    store_rows(args_.dv, source_.piece, chunk_.first_row, source_.head, dv_);
    for (int64_t i = 0; i < rows; ++i) scalar(args_.dbeta, i) = dot(w_[i], chunk_.r[i], value_dim);
  }

  // The loss's terms that pass through a state: from S to G, from S to a token, from a token to G.
  struct GatePaths {
    float through;
    std::array<float, kTile> from_start, to_end;
  };

  // A gate's gradient is the sum of the terms whose decay it is part of. Adding just those avoids
  // the usual difference of running sums, which cancels under fast decay.
  void store_gate_gradients(const GatePaths& paths, const Matrix& d_query_overlap,
                            const Matrix& d_key_overlap) const {
    std::array<float, kTile> ones;
    ones.fill(1);
    float entering = paths.through;                   // From S, to token i or later.
    std::array<float, kTile> leaving = paths.to_end;  // From each token, to token i or later.
    for (int64_t i = chunk_.rows - 1; i >= 0; --i) {
      entering += paths.from_start[i];
      for (int64_t j = 0; j < i; j += kLanes) {
        put(&leaving[j],
            lanes_at(&leaving[j]) +
                lanes_at(d_query_overlap[i] + j) * lanes_at(chunk_.query_overlap[i] + j) +
                lanes_at(d_key_overlap[i] + j) * lanes_at(chunk_.key_overlap[i] + j));
      }
      scalar(args_.dg, i) = entering + dot(leaving.data(), ones.data(), i);
    }
  }

  // Uses up dO and dV.
  void retreat() const {
    scale_rows(d_o_, chunk_.from_start.data(), d_o_);
    scale_rows(dv_, chunk_.from_start.data(), dv_);
    set_scaled(d_state_, chunk_.whole_decay(), d_state_);
    multiply_add(d_state_, transposed(chunk_.q), d_o_);
    multiply_add(d_state_, chunk_.k_transposed, dv_, -1);
  }

  float& scalar(const View& view, int64_t i) const {
    return scalar_at(view, source_.piece, chunk_.first_row + i, source_.head);
  }

  const GdnBackward& args_;
  const GdnHead& source_;
  Scratch scratch_;
  GdnChunk chunk_;
  Matrix d_state_, d_o_, w_, dv_;
  Matrix states_;
};

// Sums the shares of each group of value heads, and takes the sum back through `l2norm`.
void store_key_gradient(const GdnBackward& args, const Shares& shares, const View& input,
                        const View& gradient) {
  const int64_t group = args.g.heads / input.heads;
  const int64_t dim = input.dim;
  const double work = kElementWork * args.pieces.rows * args.g.heads * dim;
  run_tiles(tiles_of(args.pieces), input.heads, work, [&](const RowTile& tile, int64_t head) {
    const Piece& piece = args.pieces.host[tile.entry];
    Scratch scratch;
    auto* unit = scratch.array<float>(dim);
    for (int32_t row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
      float* sum = shares.of(piece, head * group)[row];
      for (int64_t i = 1; i < group; ++i)
        add_scaled(sum, 1, shares.of(piece, head * group + i)[row], dim);
      if (args.l2norm) {
        load_row(unit, row_at(input, piece, row, head));
        const float factor = inverse_length(unit, dim);
        set_scaled(unit, factor, unit, dim);
        add_scaled(sum, -dot(sum, unit, dim), unit, dim);
        set_scaled(sum, factor, sum, dim);
      }
      store_row(row_at(gradient, piece, row, head), sum);
    }
  });
}

}  // namespace

void gdn_backward(const GdnBackward& args, Context& context) {
  const Context::Scope scope(context);
  const int64_t rows = args.dq.present() ? args.pieces.rows : 0;
  const int64_t floats = rows * args.g.heads * whole_lanes(args.k.dim);
  const Shares dq{context.take<float>(floats), rows, args.k.dim};
  const Shares dk{context.take<float>(floats), rows, args.k.dim};
  if (context.sizing()) return;
  run_tasks(int64_t{args.pieces.count} * args.g.heads, 3 * gdn_work(args, args.d_o.dim),
            [&](int64_t task) {
              const GdnHead source(args, task, args.d_o.dim);
              const Matrix own_dq = dq.of(source.piece, source.head);
              const Matrix own_dk = dk.of(source.piece, source.head);
              if (args.g.dim > 1) return kda_backward(args, source, own_dq, own_dk);
              BackwardScan(args, source).run(own_dq, own_dk);
            });
  if (floats == 0) return;
  store_key_gradient(args, dq, args.q, args.dq);
  store_key_gradient(args, dk, args.k, args.dk);
}

}  // namespace seamcheck::optimized::cpu
