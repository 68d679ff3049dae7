// dv = P^T do and dk = scale * dS^T Q. A block keeps 64 keys, and streams past them the queries of
// all heads of the group, so no two blocks add to one row and the result repeats.
//
// One warp has no room for both gradients, so warps work in pairs on the same keys:
//
//   value warp:  S^T  = K Q^T    ->  P^T, which it hands over     ->  dv += P^T do
//   key warp:    dP^T = V do^T   ->  dS^T = P^T * (dP^T - delta)  ->  dk += dS^T Q
//
// Under a softcap, what is handed over includes the cap's slope.
//
// Each keeps its left operand, K or V, in registers. The key warps start the loads, which makes up
// for the value warps' exponentials. The iterator over queries has:
//
//   Plan, blocks(plan), idle(), steps(), prepare(step), hide(...)    as in forward.cuh
//   keys()                         the block's keys
//   query_offset(), query(step, row)    the piece's offset, and what each row of a step holds
//   load_async(tile, view, step)
//
// The last two concern the step that was prepared last, and hide() the one before it.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/attention/backward.cuh"
#include "optimized/cuda/attention/rows.cuh"
#include "optimized/cuda/attention/softcap.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda {

template <class T, int kDim, bool kOptions, class Iterator>
__global__ void __launch_bounds__(KeyShape<kDim>::kThreads, kDim == 256 ? 1 : 2)
    key_gradients(const __grid_constant__ AttentionBackward arguments,
                  const __grid_constant__ typename Iterator::Plan plan,
                  const Statistics* statistics) {
  using Shape = KeyShape<kDim>;
  constexpr int kM = Shape::kFragments;
  constexpr int kQueries = Shape::kQueries;
  constexpr int kN = kQueries / 16;
  SharedArena arena;
  // Two stages of q and do. At first they hold the keys and values, on their way to registers.
  const auto stages = arena.tile<T, kDim>(4 * kQueries);
  static_assert(4 * kQueries >= 2 * kOwnKeys);
  float4* handed_over = arena.take<float4>(kOwnKeys * kQueries / 4);
  float* staged_statistics = arena.take<float>(4 * kQueries);
  Iterator iterator(plan, arena);
  if (iterator.idle() || (arguments.add && iterator.steps() == 0)) return;

  const bool key_warp = warp_index() < Shape::kPairs;
  const int pair = warp_index() % Shape::kPairs;
  const int warp_row = pair * kM * 16;
  float4* own_weights = handed_over + pair * kM * kN * 2 * kWarpSize + lane_index();

  TokenSpan source = iterator.keys();
  source.head /= plan.key_heads / arguments.k.heads;  // The parts of a group share their keys.
  load_tile_async<kOwnKeys, Shape::kThreads>(stages, source.rows<T>(arguments.k));
  load_tile_async<kOwnKeys, Shape::kThreads>(stages.from_row(kOwnKeys),
                                             source.rows<T>(arguments.v));
  commit_copies();
  iterator.prepare(0);
  wait_copies<0>();
  __syncthreads();
  FragmentA left[kM][kDim / 16];
#pragma unroll
  for (int i = 0; i < kM * kDim / 16; ++i) {
    const auto own = stages.from_row((key_warp ? kOwnKeys : 0) + warp_row);
    left[i % kM][i / kM] = load_a_mk(own, i % kM * 16, i / kM * 16);
  }
  __syncthreads();

  const auto load_step_async = [&](int step) {
    const int stage_row = step % 2 * 2 * kQueries;
    iterator.load_async(stages.from_row(stage_row), arguments.q, step);
    iterator.load_async(stages.from_row(stage_row + kQueries), arguments.d_o, step);
    if (threadIdx.x < kQueries) {
      const QueryRow query = iterator.query(step, threadIdx.x);
      const Statistics* from =
          statistics + statistics_index(iterator.query_offset(), query, arguments.q.heads);
      float* to = staged_statistics + stage_row + threadIdx.x;
      copy_async_4(to, &from->lse_log2, query.present());
      copy_async_4(to + kQueries, &from->delta, query.present());
    }
    commit_copies();
  };
  if (key_warp && iterator.steps() > 0) load_step_async(0);
  iterator.prepare(1);

  const float scale_log2 = arguments.scale * kLog2E;
  const Softcap softcap = Softcap::of(arguments.scale, kOptions ? arguments.softcap : 0);
  Accumulator sums[kM][kDim / 16];
#pragma unroll 1
  for (int step = 0; step < iterator.steps(); ++step) {
    wait_copies<0>();
    __syncthreads();
    if (key_warp && step + 1 < iterator.steps()) load_step_async(step + 1);
    // The value warp starts with q and lse, and ends with do. The key warp does the opposite.
    const int first_row = (step % 2 * 2 + key_warp) * kQueries;
    const float* column_values = staged_statistics + first_row;

    Accumulator scores[kM][kN];
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
#pragma unroll
      for (int n = 0; n < kN; ++n) {
        const FragmentB right = load_b_nk(stages.from_row(first_row), n * 16, k * 16);
#pragma unroll
        for (int m = 0; m < kM; ++m) multiply_add<T>(scores[m][n], left[m][k], right);
      }
    }

    if (!key_warp && softcap.present()) {
      for_each_element(
          scores, [&](int m, int n, int i) { scores[m][n][i] = softcap.squash(scores[m][n][i]); });
      iterator.hide(scores, step, warp_row, -kInfinity);
      for_each_half(scores, [&](int index, int column, float(&half)[4]) {
        float sloped[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float weight =
              fast_exp2(half[i] * softcap.cap_log2 - column_values[column + i % 2]);
          const bool hidden = half[i] == -kInfinity;
          sloped[i] = hidden ? 0 : weight * Softcap::slope(half[i]);
          half[i] = hidden ? 0 : weight;
        }
        own_weights[index * kWarpSize] = float4{sloped[0], sloped[1], sloped[2], sloped[3]};
      });
    } else if (!key_warp) {
      for_each_element(scores, [&](int m, int n, int i) {
        const float lse_log2 = column_values[n * 16 + Accumulator::column(i)];
        scores[m][n][i] = fast_exp2(scores[m][n][i] * scale_log2 - lse_log2);
      });
      iterator.hide(scores, step, warp_row, 0);
      for_each_half(scores, [&](int index, int, float(&half)[4]) {
        own_weights[index * kWarpSize] = float4{half[0], half[1], half[2], half[3]};
      });
    }
    __syncthreads();
    if (key_warp) {
      for_each_half(scores, [&](int index, int column, float(&half)[4]) {
        const float4 weights = own_weights[index * kWarpSize];
        const auto delta = *reinterpret_cast<const float2*>(column_values + column);
        half[0] = weights.x * (half[0] - delta.x);
        half[1] = weights.y * (half[1] - delta.y);
        half[2] = weights.z * (half[2] - delta.x);
        half[3] = weights.w * (half[3] - delta.y);
      });
    }
    multiply_result(sums, scores, stages.from_row(first_row ^ kQueries));
    iterator.prepare(step + 2);
  }

  const TokenSpan keys = iterator.keys();
  const View& gradient = key_warp ? arguments.dk : arguments.dv;
  const Blend blend{key_warp ? arguments.scale : 1.0F, arguments.add ? 1.0F : 0.0F};
  for_each_row<kM>(warp_row, [&](int m, int slot, int row) {
    if (row >= keys.count) return;
    store_row<T>(gradient, gradient.offset(keys.batch, keys.first_token + row, keys.head), sums[m],
                 slot, blend);
  });
}

template <template <int, bool> class Iterators, class Plan>
void launch_key_gradients(const AttentionBackward& arguments, Plan plan,
                          const Statistics* statistics, Context& context) {
  dispatch_options(arguments, false, [&](auto zero, auto size, auto options) {
    using T = decltype(zero);
    constexpr int kDim = decltype(size)::value;
    constexpr bool kOptions = decltype(options)::value;
    using Iterator = Iterators<kDim, kOptions>;
    constexpr int kQueries = KeyShape<kDim>::kQueries;
    constexpr std::size_t kBytes = Tile<T, kDim>::bytes(4 * kQueries) +
                                   (kOwnKeys + 4) * kQueries * sizeof(float) +
                                   Iterator::kSharedBytes;
    static_assert(kBytes <= kMaxSharedBytes);
    const int32_t parts = count_group_parts(arguments, Iterator::blocks(plan));
    plan.key_heads *= parts;
    plan.group_size /= parts;
    const Context::Scope scope(context);
    const AttentionBackward partial =
        parts > 1 ? with_partial_gradients(arguments, parts, context) : arguments;
    launch(key_gradients<T, kDim, kOptions, Iterator>,
           {Iterator::blocks(plan), KeyShape<kDim>::kThreads, kBytes}, context, partial, plan,
           statistics);
    if (parts > 1) sum_partial_gradients(partial, arguments, context);
  });
}

}  // namespace seamcheck::optimized::cuda
