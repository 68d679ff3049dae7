// dq = scale * dS K, with dS = P * (do V^T - delta). A block keeps a tile of queries and walks the
// keys as the forward pass does, so no two blocks add to one row and the result repeats.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/attention/softcap.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {

template <class T, int kDim, bool kOptions, class Iterator>
__global__ void __launch_bounds__(kQueryThreads, 2)
    query_gradient(const __grid_constant__ AttentionBackward arguments,
                   const __grid_constant__ typename Iterator::Plan plan,
                   const Statistics* statistics) {
  constexpr int kM = Iterator::kQueries / kQueryWarps / 16;
  SharedArena arena;
  const auto q = arena.tile<T, kDim>(Iterator::kQueries);
  const auto d_o = arena.tile<T, kDim>(Iterator::kQueries);
  const auto k = arena.tile<T, kDim>(Iterator::kKeys);
  const auto v = arena.tile<T, kDim>(Iterator::kKeys);
  Iterator iterator(plan, arena);
  if (iterator.idle() || (arguments.add && iterator.steps() == 0)) return;

  auto k_loader = iterator.template loader<T, kDim>(arguments.k);
  auto v_loader = iterator.template loader<T, kDim>(arguments.v);
  if (iterator.steps() > 0) {
    load_queries_async(q, arguments.q, iterator);
    load_queries_async(d_o, arguments.d_o, iterator);
    iterator.prepare(0);
    __syncthreads();
    v_loader.load_next_async(v);
    commit_copies();
  }
  const int warp_row = warp_index() * kM * 16;
  const float scale_log2 = arguments.scale * kLog2E;
  const Softcap softcap = Softcap::of(arguments.scale, kOptions ? arguments.softcap : 0);
  Statistics own[kM][2];
  for_each_row<kM>(warp_row, [&](int m, int slot, int row) {
    const QueryRow query = iterator.query(row);
    const int64_t index = statistics_index(iterator.queries().offset, query, arguments.q.heads);
    own[m][slot] = query.present() ? statistics[index] : Statistics{0, 0};
  });

  Accumulator sums[kM][kDim / 16];
#pragma unroll 1
  for (int step = 0; step < iterator.steps(); ++step) {
    wait_copies<0>();
    __syncthreads();
    k_loader.load_next_async(k);
    commit_copies();
    iterator.prepare(step + 1);
    Accumulator d_weights[kM][Iterator::kKeys / 16];
    multiply_transposed(d_weights, d_o.from_row(warp_row), v);

    wait_copies<0>();
    __syncthreads();
    if (step + 1 < iterator.steps()) v_loader.load_next_async(v);
    commit_copies();
    Accumulator scores[kM][Iterator::kKeys / 16];
    multiply_transposed(scores, q.from_row(warp_row), k);
    const auto d_score = [&](int m, int n, int i, float score, float to_log2) {
      const Statistics row = own[m][Accumulator::row_slot(i)];
      return fast_exp2(score * to_log2 - row.lse_log2) * (d_weights[m][n][i] - row.delta);
    };
    if (softcap.present()) {
      for_each_element(scores, [&](int m, int n, int i) {
        const float squashed = softcap.squash(scores[m][n][i]);
        scores[m][n][i] = d_score(m, n, i, squashed, softcap.cap_log2) * Softcap::slope(squashed);
      });
    } else {
      for_each_element(scores, [&](int m, int n, int i) {
        scores[m][n][i] = d_score(m, n, i, scores[m][n][i], scale_log2);
      });
    }
    iterator.hide(scores, step, warp_row, 0);
    multiply_result(sums, scores, k);
  }

  const Piece piece = iterator.queries();
  const Blend blend{arguments.scale, arguments.add ? 1.0F : 0.0F};
  for_each_row<kM>(warp_row, [&](int m, int slot, int row) {
    const QueryRow query = iterator.query(row);
    if (!query.present()) return;
    store_row<T>(arguments.dq, query.offset(arguments.dq, piece), sums[m], slot, blend);
  });
}

// Iterators::Backward<kDim, kOptions> is the iterator.
template <class Iterators, class Plan>
void launch_query_gradient(const AttentionBackward& arguments, const Plan& plan,
                           const Statistics* statistics, Context& context) {
  dispatch_options(arguments, false, [&](auto zero, auto size, auto options) {
    using T = decltype(zero);
    constexpr int kDim = decltype(size)::value;
    constexpr bool kOptions = decltype(options)::value;
    using Iterator = typename Iterators::template Backward<kDim, kOptions>;
    constexpr std::size_t kBytes =
        Tile<T, kDim>::bytes(2 * Iterator::kQueries + 2 * Iterator::kKeys) + Iterator::kSharedBytes;
    static_assert(kBytes <= kMaxSharedBytes);
    launch(query_gradient<T, kDim, kOptions, Iterator>,
           {Iterator::blocks(plan), kQueryThreads, kBytes}, context, arguments, plan, statistics);
  });
}

}  // namespace seamcheck::optimized::cuda
