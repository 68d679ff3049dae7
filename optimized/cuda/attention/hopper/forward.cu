// The forward pass. Each computing warpgroup has 64 of a job's queries. It starts one step's scores
// together with the last step's weighted sum, and the warpgroups take turns at that, so the tensor
// cores work for one while the others take exponentials.
//
// A job packs several heads of a group into its tile, with fewer tokens. Short jobs are bound by
// what lies between them, so one thread takes jobs ahead, and the stores run beside the next job's
// scores.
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
  alignas(16) RowRange ranges[2][kJobStages][kQueries];  // They last as long as their jobs.
  WorkTileQueue<kJobStages> queue;
  Pipeline<kStages> k_pipeline, v_pipeline;
  // Between the thread that takes jobs and the one that loads keys.
  Barrier job_posted, job_wanted;

  __device__ __forceinline__ RowRange* ranges_of(PipelineState<kJobStages> job_pipe_state) {
    return ranges[job_pipe_state.parity][job_pipe_state.stage];
  }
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

// Takes each job shortly before it is needed, and loads its queries.
template <class Memory>
__device__ __forceinline__ void take_jobs(const ForwardWork& work, Memory& memory) {
  uint32_t parity = 0;
  for (PipelineState<Memory::kJobStages> job_pipe_state;; job_pipe_state.advance()) {
    const TakenJob taken = work.schedule.take();
    // The last job still needs the only buffer. With two, asking early slows short jobs.
    if (Memory::kJobStages == 1 && taken.steps > 0) memory.q[0].prefetch(work.q, taken.own());
    const uint32_t range_bytes = work.tile_tokens * sizeof(RowRange);
    Barrier& posted = memory.queue.post(job_pipe_state, taken, sizeof memory.q[0] + range_bytes);
    const Job& job = memory.queue.at(job_pipe_state);
    if (job.steps != Job::kNone) {
      memory.q[job_pipe_state.stage].load(work.q, job.own, posted);
      copy_bytes(memory.ranges_of(job_pipe_state),
                 work.schedule.ranges + int64_t{job.tile} * work.tile_tokens, range_bytes, posted);
    }
    memory.job_posted.arrive();
    if (job.steps == Job::kNone) return;
    memory.job_wanted.wait(parity);
    parity ^= 1;
  }
}

template <class Memory>
__device__ __forceinline__ void load_keys(const ForwardWork& work, Memory& memory) {
  // Taking a job much earlier would leave the blocks with uneven work at the end.
  constexpr int32_t kStepsAhead = 3;
  PipelineState<Memory::kStages> k_pipe_state, v_pipe_state;
  const auto load_next = [](auto& tiles, auto& pipeline, auto& pipe_state, const CUtensorMap& map,
                            Corner corner) {
    tiles[pipe_state.stage].load(map, corner, pipeline.fill(pipe_state, sizeof tiles[0]));
    pipe_state.advance();
  };
  uint32_t parity = 0;
  for (PipelineState<Memory::kJobStages> job_pipe_state;; job_pipe_state.advance()) {
    memory.job_posted.wait(parity);
    parity ^= 1;
    const Job& job = memory.queue.at(job_pipe_state);
    const int32_t steps = job.steps;
    Corner values = job.other;
    if (steps == Job::kNone) return;
    if (steps <= kStepsAhead) memory.job_wanted.arrive();
    load_next(memory.k, memory.k_pipeline, k_pipe_state, work.k, values);
#pragma unroll 1
    for (int32_t left = steps; left > 0; --left) {
      if (left == kStepsAhead + 1) memory.job_wanted.arrive();
      Corner keys = values;
      keys.row -= Memory::kKeys;
      if (left > 1) load_next(memory.k, memory.k_pipeline, k_pipe_state, work.k, keys);
      load_next(memory.v, memory.v_pipeline, v_pipe_state, work.v, values);
      values = keys;
    }
  }
}

// Four lanes share two rows. What is needed once for each row is found by two lanes for the first,
// and by the other two for the second.
__device__ __forceinline__ int lane_slot() { return lane_index() / 2 % 2; }

// The lse of the earlier result for a row, or its sink, or -inf. An earlier row is asked into L2,
// where the merge will find it.
__device__ __forceinline__ float earlier_lse(const ForwardWork& work, Corner corner) {
  constexpr int kLineFloats = kLineBytes / sizeof(float);
  if (work.sinks != nullptr) return work.sinks[corner.head];
  if (corner.row < 0) return -kInfinity;
  const int32_t token = corner.first_token + corner.row;
#pragma unroll
  for (int first = 0; first < kLargestDim; first += 2 * kLineFloats) {
    const int column = first + lane_index() % 2 * kLineFloats;
    if (column < work.o.dim)
      prefetch_line(work.o.at<float>(corner.batch, token, corner.head) + column);
  }
  return *work.lse.at<float>(corner.batch, token, corner.head);
}

// Where a row goes, and how it is normalised and joined to an earlier result.
struct RowResult {
  int64_t offset;
  int32_t columns;
  Blend blend;

  // From the lanes that found it. The whole warp calls.
  __device__ __forceinline__ RowResult of_slot(int slot) const {
    const auto fetch = [&](auto value) { return __shfl_sync(kAllLanes, value, slot * 2, 4); };
    return {fetch(offset), fetch(columns), {fetch(blend.fresh), fetch(blend.old)}};
  }
};

// It also stores the row's lse. None of this needs the sums, so it runs beside the last product.
__device__ __forceinline__ RowResult finish_row(const ForwardWork& work, Corner corner,
                                                float earlier, const LazySoftmax& softmax) {
  const auto own = [](float first, float second) { return lane_slot() == 0 ? first : second; };
  const int32_t token = corner.first_token + corner.row;
  const float own_total = own(softmax.total(0), softmax.total(1));
  const bool wanted = corner.row >= 0 && !(work.merge && own_total == 0);
  const JoinedRow row(own(softmax.base(0), softmax.base(1)), own_total, earlier);
  __syncwarp();  // Both lanes have read `lse`.
  if (wanted && lane_index() % 2 == 0) {
    *work.lse.at<float>(corner.batch, token, corner.head) = row.lse;
  }
  return {work.o.offset(corner.batch, token, corner.head),
          wanted ? work.o.dim : 0,
          {row.blend.fresh, work.merge ? row.blend.old : 0}};
}

// A computing warpgroup.
template <class T, bool kCapped, class Memory>
class ForwardMainloop {
 public:
  __device__ __forceinline__ ForwardMainloop(const ForwardWork& work, Memory& memory, int group)
      : work_(work), memory_(memory), group_(group) {}

  __device__ __forceinline__ void run() {
    if (group_ == Memory::kGroups - 1) warp_scheduler_arrive();
    wait_for_job();
    if (steps_ != Job::kNone) {
      start_scores();
      wait_for_products<0>(scores_);
    }
    while (steps_ != Job::kNone) run_job();
    if (group_ == 0) warp_scheduler_sync();  // Leaves no barrier half full.
  }

 private:
  static constexpr int kKeys = Memory::kKeys;
  using Sums = float[Memory::kSums];
  using Weights = uint32_t[kKeys / 16][4];

  // It comes with the job's first scores, and leaves with those of the next job.
  __device__ __forceinline__ void run_job() {
    release_keys(steps_ == 1);
    const bool joins = work_.merge || work_.sinks != nullptr;
    const float earlier = joins ? earlier_lse(work_, corner(lane_slot())) : -kInfinity;
    LazySoftmax softmax;
    Sums sums = {};
    Weights weights;
    run_steps(softmax, sums, weights);

    start_sum(sums, weights);
    const RowResult found = finish_row(work_, corner(lane_slot()), earlier, softmax);
    const RowResult rows[2] = {found.of_slot(0), found.of_slot(1)};
    job_pipe_state_.advance();
    // With one buffer, the next queries have only just been asked for.
    constexpr bool kScoresFirst = Memory::kJobStages > 1;
    if constexpr (kScoresFirst) wait_for_job();
    finish_sum(sums);
    // After the last job these scores are of stale buffers, and are not used. A branch around them
    // would make the assembler wait for each product.
    if constexpr (kScoresFirst) start_scores();
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      store_sums<T, 4>(work_.o, rows[slot].offset, rows[slot].columns, sums, slot,
                       rows[slot].blend);
    }
    if constexpr (!kScoresFirst) {
      wait_for_job();
      start_scores();
    }
    wait_for_products<0>(scores_);
  }

  // All but the last weighted sum, whose `weights` it leaves.
  __device__ __forceinline__ void run_steps(LazySoftmax& softmax, Sums& sums, Weights& weights) {
    const RowRange* ranges = memory_.ranges_of(job_pipe_state_);
    const RowRange seen[2] = {ranges[token_in_tile(0)], ranges[token_in_tile(1)]};
    const RowRange open = job().open;
    int32_t first_key = job().other.row;
    const auto mask = [&] {
      if constexpr (kCapped) work_.scoring.softcap.squash_all(scores_);
      if (needs_mask(open, first_key, kKeys)) hide(scores_, seen, first_key);
      first_key -= kKeys;
    };
    mask();
    softmax.weigh_first<T>(weights, scores_, work_.scoring.scale_log2);
    if (steps_ > 1) memory_.k_pipeline.wait(k_pipe_state_);
#pragma unroll 1
    for (int32_t left = steps_ - 1; left > 0; --left) {
      warp_scheduler_sync();
      start_scores();
      start_sum(sums, weights);
      warp_scheduler_arrive();
      wait_for_products<1>(scores_);
      release_keys(left == 1);
      mask();
      if (left > 1) memory_.k_pipeline.wait(k_pipe_state_);
      finish_sum(sums);
      softmax.weigh<T>(weights, scores_, work_.scoring.scale_log2, sums);
    }
  }

  __device__ __forceinline__ const Job& job() const { return memory_.queue.at(job_pipe_state_); }
  // And for its first keys.
  __device__ __forceinline__ void wait_for_job() {
    steps_ = __shfl_sync(kAllLanes, memory_.queue.wait(job_pipe_state_).steps, 0);
    if (steps_ != Job::kNone) memory_.k_pipeline.wait(k_pipe_state_);
  }

  // These three are of one of the thread's rows.
  __device__ __forceinline__ int32_t head_in_tile(int slot) const {
    const uint32_t row = group_ * kGroupRows + row_in_group(slot);
    return row * job().heads / Memory::kQueries;
  }
  __device__ __forceinline__ int32_t token_in_tile(int slot) const {
    return group_ * kGroupRows + row_in_group(slot) - head_in_tile(slot) * work_.tile_tokens;
  }
  __device__ __forceinline__ Corner corner(int slot) const {
    const Corner own = job().own;
    return {own.row + token_in_tile(slot), own.first_token, own.head + head_in_tile(slot),
            own.batch};
  }

  __device__ __forceinline__ void start_scores() {
    start_row_products<T>(scores_, memory_.q[job_pipe_state_.stage], group_ * kGroupRows,
                          memory_.k[k_pipe_state_.stage]);
  }
  __device__ __forceinline__ void release_keys(bool and_queries) {
    memory_.k_pipeline.release(k_pipe_state_);
    k_pipe_state_.advance();
    if (and_queries) memory_.queue.pipeline.release(job_pipe_state_);
  }
  __device__ __forceinline__ void start_sum(Sums& sums, Weights& weights) {
    memory_.v_pipeline.wait(v_pipe_state_);
    start_weighted_sum<T>(sums, weights, memory_.v[v_pipe_state_.stage]);
  }
  __device__ __forceinline__ void finish_sum(Sums& sums) {
    wait_for_products<0>(sums);
    memory_.v_pipeline.release(v_pipe_state_);
    v_pipe_state_.advance();
  }

  __device__ __forceinline__ void warp_scheduler_sync() const {
    named_barrier_sync(1 + group_, 2 * kGroupThreads);
  }
  __device__ __forceinline__ void warp_scheduler_arrive() const {
    named_barrier_arrive(1 + (group_ + 1) % Memory::kGroups, 2 * kGroupThreads);
  }

  const ForwardWork& work_;
  Memory& memory_;
  const int group_;
  PipelineState<Memory::kJobStages> job_pipe_state_;
  PipelineState<Memory::kStages> k_pipe_state_, v_pipe_state_;
  int32_t steps_ = 0;
  float scores_[kKeys / 2];
};

template <class T, bool kCapped, class Memory>
__global__ void __launch_bounds__(Memory::kThreads, 1)
    attend(const __grid_constant__ ForwardWork work) {
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.queue.pipeline.initialize(Memory::kGroups);
    memory.k_pipeline.initialize(Memory::kGroups);
    memory.v_pipeline.initialize(Memory::kGroups);
    memory.job_posted.initialize(1);
    memory.job_wanted.initialize(1);
  }
  split_roles<Memory::kGroups>(
      [&](int warp) {
        if (warp == 0) load_keys(work, memory);
        if (warp == 1) take_jobs(work, memory);
      },
      [&](int group) { ForwardMainloop<T, kCapped, Memory>(work, memory, group).run(); });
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
    Tiling tiling = Tiling::of(arguments, tokens, Memory::kKeys, heads);
    tiling.merges = arguments.merge;
    const Schedule schedule = make_schedule(tiling, context);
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
