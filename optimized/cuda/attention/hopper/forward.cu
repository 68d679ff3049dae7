// The forward pass. Each computing warpgroup has 64 of a job's queries. It starts one step's scores
// together with the last step's weighted sum, and the warpgroups take turns at that, so the tensor
// cores work for one while the others take exponentials.
//
// A job packs several heads of a group into its tile, with fewer tokens.
#include "optimized/cuda/attention/hopper/head_sizes.cuh"
#include "optimized/cuda/attention/hopper/hopper.hpp"
#include "optimized/cuda/attention/hopper/lazy_softmax.cuh"
#include "optimized/cuda/attention/hopper/schedule.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

template <int kDim, int kDimV>
struct ForwardMemory {
  static constexpr int kGroups = kDim == 64 ? 3 : 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kKeys = kDim == 256 ? 80 : 128;
  static constexpr int kStages = kDim == 64 ? 4 : 2;
  static constexpr int kJobStages = kDim <= 128 ? 2 : 1;
  static constexpr int kSums = kDimV / 2;  // Of each thread.

  Panels<kQueries, kDim> q[kJobStages];
  Panels<kKeys, kDim> k[kStages];
  Panels<kKeys, kDimV> v[kStages];
  WorkTileQueue<kJobStages> queue;
  Pipeline<kStages> k_pipeline, v_pipeline;
};

struct ForwardWork {
  CUtensorMap q, k, v;
  Schedule schedule;
  View o, lse;
  int32_t tile_tokens;  // A tile has this many rows of each of its heads.
  Scoring scoring;
  bool merge;
  const float* sinks;
};

template <class Memory>
__device__ __forceinline__ void load_jobs(const ForwardWork& work, Memory& memory) {
  PipelineState<Memory::kStages> k_pipe_state, v_pipe_state;
  const auto load_next = [](auto& tiles, auto& pipeline, auto& pipe_state, const CUtensorMap& map,
                            Corner corner) {
    tiles[pipe_state.stage].load(map, corner, pipeline.fill(pipe_state, sizeof tiles[0]));
    pipe_state.advance();
  };
  for (PipelineState<Memory::kJobStages> job_pipe_state;; job_pipe_state.advance()) {
    Barrier& posted = memory.queue.post(job_pipe_state, work.schedule.take(), sizeof memory.q[0]);
    const Job& job = memory.queue.at(job_pipe_state);
    if (job.steps == Job::kNone) return;
    if (job.steps == 0) continue;
    memory.q[job_pipe_state.stage].load(work.q, job.own, posted);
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

// The lse of the earlier result for one of the thread's rows, or its sink, or -inf. An earlier row
// is asked into L2, where the merge will find it.
__device__ __forceinline__ float earlier_lse(const ForwardWork& work, Corner corner) {
  constexpr int kLineFloats = kLineBytes / sizeof(float);
  if (work.sinks != nullptr) return work.sinks[corner.head];
  if (!work.merge || corner.row < 0) return -kInfinity;
  const int32_t token = corner.first_token + corner.row;
#pragma unroll
  for (int first = 0; first < kLargestDim; first += 4 * kLineFloats) {
    const int column = first + lane_index() % 4 * kLineFloats;
    if (column < work.o.dim)
      prefetch_line(work.o.at<float>(corner.batch, token, corner.head) + column);
  }
  return *work.lse.at<float>(corner.batch, token, corner.head);
}

// Normalises one of the thread's rows, and joins it to the earlier result if there is one.
template <class T, int kCount>
__device__ __forceinline__ void store_result(const ForwardWork& work, Corner corner, int slot,
                                             float earlier, const LazySoftmax& softmax,
                                             const float (&sums)[kCount]) {
  const int32_t token = corner.first_token + corner.row;
  const float own_total = softmax.total(slot);
  const bool wanted = corner.row >= 0 && !(work.merge && own_total == 0);
  const JoinedRow row(softmax.base(slot), own_total, earlier);
  store_sums<T>(work.o, work.o.offset(corner.batch, token, corner.head), wanted ? work.o.dim : 0,
                sums, slot, {row.blend.fresh, work.merge ? row.blend.old : 0});
  __syncwarp();  // All four lanes of the row have read `lse`.
  if (wanted && lane_index() % 4 == 0) {
    *work.lse.at<float>(corner.batch, token, corner.head) = row.lse;
  }
}

template <class T, bool kCapped, class Memory>
__device__ __forceinline__ void compute_jobs(const ForwardWork& work, Memory& memory, int group) {
  constexpr int kKeys = Memory::kKeys;
  const int group_row = group * kGroupRows;
  const auto warp_scheduler_sync = [&] { named_barrier_sync(1 + group, 2 * kGroupThreads); };
  const auto warp_scheduler_arrive = [&] {
    named_barrier_arrive(1 + (group + 1) % Memory::kGroups, 2 * kGroupThreads);
  };
  if (group == Memory::kGroups - 1) warp_scheduler_arrive();

  PipelineState<Memory::kStages> k_pipe_state, v_pipe_state;
  for (PipelineState<Memory::kJobStages> job_pipe_state;; job_pipe_state.advance()) {
    const Job& job = memory.queue.wait(job_pipe_state);
    const int32_t steps = __shfl_sync(kAllLanes, job.steps, 0);
    if (steps == Job::kNone) break;
    const auto corner = [&](int slot) {  // Of one of the thread's rows.
      const uint32_t row = group_row + row_in_group(slot);
      const int32_t head = row * job.heads / Memory::kQueries;
      const int32_t token = row - head * work.tile_tokens;
      return Corner{job.own.row + token, job.own.first_token, job.own.head + head, job.own.batch};
    };
    LazySoftmax softmax;
    float sums[Memory::kSums] = {};
    float earlier[2] = {-kInfinity, -kInfinity};
    if (steps > 0) {
      const RowRange* ranges =
          work.schedule.ranges + int64_t{job.tile} * work.tile_tokens - job.own.row;
      const RowRange seen[2] = {ranges[corner(0).row], ranges[corner(1).row]};
      const RowRange open = job.open;
      int32_t first_key = job.other.row;
      float scores[kKeys / 2];
      uint32_t weights[kKeys / 16][4];
      const auto start_scores = [&] {
        start_row_products<T>(scores, memory.q[job_pipe_state.stage], group_row,
                              memory.k[k_pipe_state.stage]);
      };
      const auto finish_scores = [&](bool last) {
        memory.k_pipeline.release(k_pipe_state);
        k_pipe_state.advance();
        if (last) memory.queue.pipeline.release(job_pipe_state);
        if constexpr (kCapped) work.scoring.softcap.squash_all(scores);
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
      for (int slot = 0; slot < 2; ++slot) earlier[slot] = earlier_lse(work, corner(slot));
      wait_for_products<0>(scores);
      finish_scores(steps == 1);
      softmax.weigh<T>(weights, scores, work.scoring.scale_log2, sums);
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
        softmax.weigh<T>(weights, scores, work.scoring.scale_log2, sums);
      }
      start_sum();
      finish_sum();
    } else {
      memory.queue.pipeline.release(job_pipe_state);
      if (work.merge) continue;
      for (int slot = 0; slot < 2; ++slot) earlier[slot] = earlier_lse(work, corner(slot));
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      store_result<T>(work, corner(slot), slot, earlier[slot], softmax, sums);
    }
  }
  if (group == 0) warp_scheduler_sync();  // Leaves no barrier half full.
}

template <class T, bool kCapped, class Memory>
__global__ void __launch_bounds__(Memory::kThreads, 1)
    attend(const __grid_constant__ ForwardWork work) {
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.queue.pipeline.initialize(Memory::kGroups);
    memory.k_pipeline.initialize(Memory::kGroups);
    memory.v_pipeline.initialize(Memory::kGroups);
  }
  split_roles<Memory::kGroups>(
      [&](int warp) {
        if (warp == 0) load_jobs(work, memory);
      },
      [&](int group) { compute_jobs<T, kCapped>(work, memory, group); });
}

// Fewer tokens in a tile waste less at the ends of short sequences and of narrow windows, and cost
// long ones nothing.
int32_t count_packed_heads(const AttentionForward& arguments) {
  constexpr int32_t kMostHeads = 8;
  return std::gcd(arguments.q.heads / arguments.k.heads, kMostHeads);
}

template <bool kCapped>
void run(const AttentionForward& arguments, Context& context) {
  dispatch_head_sizes<ForwardMemory, kCapped>(arguments, [&](auto zero, auto* layout) {
    using Memory = std::remove_pointer_t<decltype(layout)>;
    static_assert(sizeof(Memory) <= kSharedBytes);
    const Context::Scope scope(context);
    const int32_t heads = count_packed_heads(arguments);
    const int32_t tokens = Memory::kQueries / heads;
    const Schedule schedule =
        make_schedule(Tiling::of(arguments, tokens, Memory::kKeys, heads), context);
    if (context.sizing()) return;
    const ForwardWork work{map_panels(arguments.q, tokens, heads),
                           map_panels(arguments.k, Memory::kKeys),
                           map_panels(arguments.v, Memory::kKeys),
                           schedule,
                           arguments.o,
                           arguments.lse,
                           tokens,
                           Scoring::of(arguments.scale, arguments.softcap),
                           arguments.merge,
                           arguments.sinks};
    launch(attend<decltype(zero), kCapped, Memory>,
           {schedule.blocks(), Memory::kThreads, sizeof(Memory)}, context, work);
  });
}

}  // namespace

void attention(const AttentionForward& arguments, Context& context) {
  arguments.softcap != 0 ? run<true>(arguments, context) : run<false>(arguments, context);
}

}  // namespace seamcheck::optimized::cuda::hopper
