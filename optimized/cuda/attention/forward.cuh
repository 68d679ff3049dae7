// Attention's forward pass: a block keeps a tile of queries, and streams keys and values past it
// with an online softmax. Dense and sparse attention differ only in their iterator, which says
// which queries a block owns, which keys each step brings, and which of the pairs are hidden:
//
//   Plan, blocks(plan)        what the host hands over, and the size of the grid
//   idle(), steps()           whether the block has queries, and how many tiles of keys they see
//   queries(), query(row)     the piece, and what each row of the tile holds
//   prepare(step)             called once the step before last is over; a barrier follows
//   loader(view)              whose load_next_async(tile) starts to copy the next step's rows
//   hide(scores, step, first_row, value)
//
// Keys and values have one buffer each: each is loaded while the other is multiplied.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/attention/softcap.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {

// The running maximum and sum of each of a lane's rows. Scores are in base 2.
template <int kM>
struct OnlineSoftmax {
  float top[kM][2];
  float total[kM][2] = {};  // Of this lane's columns alone.

  __device__ __forceinline__ OnlineSoftmax() {
    for_each_row<kM>(0, [&](int m, int slot, int) { top[m][slot] = -kInfinity; });
  }

  // Turns scores into weights, and brings the earlier sums to the same maximum.
  template <int kN, int kV>
  __device__ __forceinline__ void absorb(Accumulator (&scores)[kM][kN],
                                         Accumulator (&sums)[kM][kV]) {
    float base[kM][2];
    float shrink[kM][2];
    for_each_row<kM>(0, [&](int m, int slot, int) { base[m][slot] = top[m][slot]; });
    for_each_element(scores, [&](int m, int n, int i) {
      float& highest = base[m][Accumulator::row_slot(i)];
      highest = fmaxf(highest, scores[m][n][i]);
    });
    for_each_row<kM>(0, [&](int m, int slot, int) {
      const float highest = max_over_lanes<4>(base[m][slot]);
      base[m][slot] = highest == -kInfinity ? 0 : highest;
      shrink[m][slot] = fast_exp2(top[m][slot] - base[m][slot]);
      top[m][slot] = highest;
      total[m][slot] *= shrink[m][slot];
    });
    for_each_element(
        sums, [&](int m, int n, int i) { sums[m][n][i] *= shrink[m][Accumulator::row_slot(i)]; });
    for_each_element(scores, [&](int m, int n, int i) {
      const int slot = Accumulator::row_slot(i);
      scores[m][n][i] = fast_exp2(scores[m][n][i] - base[m][slot]);
      total[m][slot] += scores[m][n][i];
    });
  }
};

// Normalises the warp's rows, and joins them to the earlier result if there is one. A sink is an
// earlier result whose values are 0.
template <class T, bool kOptions, int kM, int kV, class Iterator>
__device__ __forceinline__ void finish_rows(const AttentionForward& arguments,
                                            const Iterator& iterator,
                                            const OnlineSoftmax<kM>& softmax,
                                            const Accumulator (&sums)[kM][kV]) {
  const Piece piece = iterator.queries();
  for_each_row<kM>(warp_index() * kM * 16, [&](int m, int slot, int row) {
    const QueryRow query = iterator.query(row);
    float* lse = row_of<float>(arguments.lse, piece, query.row, query.head);
    float earlier = arguments.merge && query.present() ? *lse * kLog2E : -kInfinity;
    const bool has_sink = kOptions && arguments.sinks != nullptr && query.present();
    if (has_sink) earlier = arguments.sinks[query.head] * kLog2E;
    const float own_total = sum_over_lanes<4>(softmax.total[m][slot]);
    __syncwarp();  // All four lanes of the row have read `lse`.
    if (!query.present() || (arguments.merge && own_total == 0)) return;

    Blend blend{0, 0};
    float lse_log2 = has_sink ? earlier : -kInfinity;
    if (own_total != 0) {
      const float top = fmaxf(softmax.top[m][slot], earlier);
      const float own_weight = fast_exp2(softmax.top[m][slot] - top);
      const float earlier_weight = fast_exp2(earlier - top);
      const float total = own_total * own_weight + earlier_weight;
      const float inverse = __fdividef(1, total);
      blend = {own_weight * inverse, has_sink ? 0 : earlier_weight * inverse};
      lse_log2 = top + log2f(total);
    }
    store_row<T>(arguments.o, query.offset(arguments.o, piece), sums[m], slot, blend);
    if (lane_index() % 4 == 0) *lse = lse_log2 * kLn2;
  });
}

template <class T, int kDim, bool kOptions, class Iterator>
__global__ void __launch_bounds__(kQueryThreads, 2)
    attend(const __grid_constant__ AttentionForward arguments,
           const __grid_constant__ typename Iterator::Plan plan) {
  constexpr int kM = Iterator::kQueries / kQueryWarps / 16;
  SharedArena arena;
  const auto q = arena.tile<T, kDim>(Iterator::kQueries);
  const auto k = arena.tile<T, kDim>(Iterator::kKeys);
  const auto v = arena.tile<T, kDim>(Iterator::kKeys);
  Iterator iterator(plan, arena);
  if (iterator.idle() || (arguments.merge && iterator.steps() == 0)) return;

  const int warp_row = warp_index() * kM * 16;
  const float scale_log2 = arguments.scale * kLog2E;
  const Softcap softcap = Softcap::of(arguments.scale, kOptions ? arguments.softcap : 0);
  OnlineSoftmax<kM> softmax;
  Accumulator sums[kM][kDim / 16];
  auto k_loader = iterator.template loader<T, kDim>(arguments.k);
  auto v_loader = iterator.template loader<T, kDim>(arguments.v);
  if (iterator.steps() > 0) {
    load_queries_async(q, arguments.q, iterator);
    iterator.prepare(0);
    __syncthreads();
    k_loader.load_next_async(k);
    commit_copies();
  }
#pragma unroll 1
  for (int step = 0; step < iterator.steps(); ++step) {
    wait_copies<0>();
    __syncthreads();
    v_loader.load_next_async(v);
    commit_copies();
    iterator.prepare(step + 1);
    Accumulator scores[kM][Iterator::kKeys / 16];
    multiply_transposed(scores, q.from_row(warp_row), k);

    wait_copies<0>();
    __syncthreads();
    if (step + 1 < iterator.steps()) k_loader.load_next_async(k);
    commit_copies();
    if (softcap.present()) {
      for_each_element(
          scores, [&](int m, int n, int i) { scores[m][n][i] = softcap.squash(scores[m][n][i]); });
    }
    const float to_log2 = softcap.present() ? softcap.cap_log2 : scale_log2;
    for_each_element(scores, [&](int m, int n, int i) { scores[m][n][i] *= to_log2; });
    iterator.hide(scores, step, warp_row, -kInfinity);
    softmax.absorb(scores, sums);
    multiply_result(sums, scores, v);
  }
  finish_rows<T, kOptions>(arguments, iterator, softmax, sums);
}

// Iterators::Forward<kDim, kOptions> is the iterator. The kernel reads neither the tables nor the
// masks of `arguments`.
template <class Iterators, class Plan>
void launch_forward(const AttentionForward& arguments, const Plan& plan, Context& context) {
  dispatch_options(arguments, arguments.sinks != nullptr, [&](auto zero, auto size, auto options) {
    using T = decltype(zero);
    constexpr int kDim = decltype(size)::value;
    constexpr bool kOptions = decltype(options)::value;
    using Iterator = typename Iterators::template Forward<kDim, kOptions>;
    constexpr std::size_t kBytes =
        Tile<T, kDim>::bytes(Iterator::kQueries + 2 * Iterator::kKeys) + Iterator::kSharedBytes;
    static_assert(kBytes <= kMaxSharedBytes);
    launch(attend<T, kDim, kOptions, Iterator>, {Iterator::blocks(plan), kQueryThreads, kBytes},
           context, arguments, plan);
  });
}

}  // namespace seamcheck::optimized::cuda
