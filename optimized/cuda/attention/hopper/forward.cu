// The forward pass. Each computing warpgroup has 64 of a job's queries. It starts one step's scores
// together with the last step's weighted sum, and the warpgroups take turns at that, so the tensor
// cores work for one while the others take exponentials.
#include "optimized/cuda/attention/hopper/hopper.hpp"
#include "optimized/cuda/attention/hopper/lazy_softmax.cuh"
#include "optimized/cuda/attention/hopper/schedule.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

template <int kDim>
struct ForwardMemory {
  static constexpr int kGroups = kDim == 64 ? 3 : 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kKeys = kDim == 256 ? 80 : 128;
  static constexpr int kStages = kDim == 64 ? 4 : 2;

  Panels<kQueries, kDim> q;
  Panels<kKeys, kDim> k[kStages], v[kStages];
  WorkTileQueue queue;
  Pipeline<kStages> k_pipeline, v_pipeline;
};

struct ForwardWork {
  CUtensorMap q, k, v;
  Schedule schedule;
  View o, lse;
  float scale_log2;
  bool merge;
};

template <int kDim>
__device__ __forceinline__ void load_jobs(const ForwardWork& work, ForwardMemory<kDim>& memory) {
  using Memory = ForwardMemory<kDim>;
  PipelineState<Memory::kStages> k_pipe_state, v_pipe_state;
  const auto load_next = [](auto& tiles, auto& pipeline, auto& pipe_state, const CUtensorMap& map,
                            Corner corner) {
    tiles[pipe_state.stage].load(map, corner, pipeline.fill(pipe_state, sizeof tiles[0]));
    pipe_state.advance();
  };
  for (PipelineState<1> job_pipe_state;; job_pipe_state.advance()) {
    const Job job = work.schedule.take();
    Barrier& posted = memory.queue.post(job_pipe_state, job, sizeof memory.q);
    if (job.steps == Job::kNone) return;
    if (job.steps == 0) continue;
    memory.q.load(work.q, job.own, posted);
    Corner values = job.other;
    load_next(memory.k, memory.k_pipeline, k_pipe_state, work.k, values);
#pragma unroll 1
    for (int32_t left = job.steps; left > 0; --left) {
      Corner keys = values;
      keys.row -= Memory::kKeys;
      if (left > 1) load_next(memory.k, memory.k_pipeline, k_pipe_state, work.k, keys);
      load_next(memory.v, memory.v_pipeline, v_pipe_state, work.v, values);
      values = keys;
    }
  }
}

// The lse of the earlier result for one of the thread's rows, or -inf. The row itself is asked into
// L2, where the merge will find it.
template <int kDim>
__device__ __forceinline__ float earlier_lse(const ForwardWork& work, Corner corner, int slot) {
  constexpr int kLineFloats = kLineBytes / sizeof(float);
  const int32_t row = corner.row + row_in_group(slot);
  if (!work.merge || row < 0) return -kInfinity;
  const int32_t token = corner.first_token + row;
  for (int column = lane_index() % 4 * kLineFloats; column < kDim; column += 4 * kLineFloats) {
    prefetch_line(work.o.at<float>(corner.batch, token, corner.head) + column);
  }
  return *work.lse.at<float>(corner.batch, token, corner.head);
}

// Normalises one of the thread's rows, and joins it to the earlier result if there is one.
template <class T, int kCount>
__device__ __forceinline__ void store_result(const ForwardWork& work, Corner corner, int slot,
                                             float earlier, const LazySoftmax& softmax,
                                             const float (&sums)[kCount]) {
  const int32_t row = corner.row + row_in_group(slot);
  const int32_t token = corner.first_token + row;
  const float own_total = softmax.total(slot);
  const bool blind = own_total == 0;
  const bool wanted = row >= 0 && !(work.merge && blind);

  const float earlier_log2 = earlier * kLog2E;
  const float top = fmaxf(softmax.base(slot), earlier_log2);
  const Blend weights{fast_exp2(softmax.base(slot) - top), fast_exp2(earlier_log2 - top)};
  const float total = own_total * weights.fresh + weights.old;
  const float inverse = fast_reciprocal(total);
  store_sums<T>(work.o, work.o.offset(corner.batch, token, corner.head), wanted, sums, slot,
                blind ? Blend{0, 0} : Blend{weights.fresh * inverse, weights.old * inverse});
  __syncwarp();  // All four lanes of the row have read `lse`.
  if (wanted && lane_index() % 4 == 0) {
    *work.lse.at<float>(corner.batch, token, corner.head) =
        blind ? -kInfinity : (top + log2f(total)) * kLn2;
  }
}

template <class T, int kDim>
__device__ __forceinline__ void compute_jobs(const ForwardWork& work, ForwardMemory<kDim>& memory,
                                             int group) {
  using Memory = ForwardMemory<kDim>;
  constexpr int kKeys = Memory::kKeys;
  const int group_row = group * kGroupRows;
  const auto warp_scheduler_sync = [&] { named_barrier_sync(1 + group, 2 * kGroupThreads); };
  const auto warp_scheduler_arrive = [&] {
    named_barrier_arrive(1 + (group + 1) % Memory::kGroups, 2 * kGroupThreads);
  };
  if (group == Memory::kGroups - 1) warp_scheduler_arrive();

  PipelineState<Memory::kStages> k_pipe_state, v_pipe_state;
  for (PipelineState<1> job_pipe_state;; job_pipe_state.advance()) {
    const Job& job = memory.queue.wait(job_pipe_state);
    const int32_t steps = __shfl_sync(kAllLanes, job.steps, 0);
    if (steps == Job::kNone) break;
    const auto corner = [&] {
      return Corner{job.own.row + group_row, job.own.first_token, job.own.head, job.own.batch};
    };
    LazySoftmax softmax;
    float sums[kDim / 2] = {};
    float earlier[2] = {-kInfinity, -kInfinity};
    if (steps > 0) {
      const RowRange* ranges =
          work.schedule.ranges + int64_t{job.tile} * Memory::kQueries + group_row;
      const RowRange seen[2] = {ranges[row_in_group(0)], ranges[row_in_group(1)]};
      const RowRange open = job.open;
      int32_t first_key = job.other.row;
      float scores[kKeys / 2];
      uint32_t weights[kKeys / 16][4];
      const auto start_scores = [&] {
        start_row_products<T>(scores, memory.q, group_row, memory.k[k_pipe_state.stage]);
      };
      const auto finish_scores = [&](bool last) {
        memory.k_pipeline.release(k_pipe_state);
        k_pipe_state.advance();
        if (last) memory.queue.pipeline.release(job_pipe_state);
        if (needs_mask(open, first_key, kKeys)) hide(scores, seen, first_key);
        first_key -= kKeys;
      };
      const auto start_sum = [&] {
        memory.v_pipeline.wait(v_pipe_state);
        start_weighted_sum<T>(sums, weights, memory.v[v_pipe_state.stage]);
      };
      const auto finish_sum = [&] {
        wait_for_products<0>(sums);
        memory.v_pipeline.release(v_pipe_state);
        v_pipe_state.advance();
      };

      memory.k_pipeline.wait(k_pipe_state);
      start_scores();
      for (int slot = 0; slot < 2; ++slot) earlier[slot] = earlier_lse<kDim>(work, corner(), slot);
      wait_for_products<0>(scores);
      finish_scores(steps == 1);
      softmax.weigh<T>(weights, scores, work.scale_log2, sums);
      if (steps > 1) memory.k_pipeline.wait(k_pipe_state);
#pragma unroll 1
      for (int32_t left = steps - 1; left > 0; --left) {
        warp_scheduler_sync();
        start_scores();
        start_sum();
        warp_scheduler_arrive();
        wait_for_products<1>(scores);
        finish_scores(left == 1);
        if (left > 1) memory.k_pipeline.wait(k_pipe_state);
        finish_sum();
        softmax.weigh<T>(weights, scores, work.scale_log2, sums);
      }
      start_sum();
      finish_sum();
    } else {
      memory.queue.pipeline.release(job_pipe_state);
    }
    if (steps == 0 && work.merge) continue;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      store_result<T>(work, corner(), slot, earlier[slot], softmax, sums);
    }
  }
  if (group == 0) warp_scheduler_sync();  // Leaves no barrier half full.
}

template <class T, int kDim>
__global__ void __launch_bounds__(ForwardMemory<kDim>::kThreads, 1)
    attend(const __grid_constant__ ForwardWork work) {
  using Memory = ForwardMemory<kDim>;
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.queue.pipeline.initialize(Memory::kGroups);
    memory.k_pipeline.initialize(Memory::kGroups);
    memory.v_pipeline.initialize(Memory::kGroups);
  }
  split_roles<Memory::kGroups>([&] { load_jobs(work, memory); },
                               [&](int group) { compute_jobs<T>(work, memory, group); });
}

}  // namespace

void attention(const AttentionForward& arguments, Context& context) {
  dispatch_attention(arguments, [&](auto zero, auto size) {
    constexpr int kDim = decltype(size)::value;
    using Memory = ForwardMemory<kDim>;
    static_assert(sizeof(Memory) <= kSharedBytes);
    const Context::Scope scope(context);
    const Schedule schedule =
        make_schedule(Tiling::of(arguments, Memory::kQueries, Memory::kKeys), context);
    if (context.sizing()) return;
    const ForwardWork work{map_panels(arguments.q, Memory::kQueries),
                           map_panels(arguments.k, Memory::kKeys),
                           map_panels(arguments.v, Memory::kKeys),
                           schedule,
                           arguments.o,
                           arguments.lse,
                           arguments.scale * kLog2E,
                           arguments.merge};
    launch(attend<decltype(zero), kDim>, {schedule.blocks(), Memory::kThreads, sizeof(Memory)},
           context, work);
  });
}

}  // namespace seamcheck::optimized::cuda::hopper
