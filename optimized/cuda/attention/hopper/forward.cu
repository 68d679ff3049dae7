// The forward pass. Each computing warpgroup has 64 of a job's queries. It starts one step's scores
// together with the last step's weighted sum, and the warpgroups take turns at that, so the tensor
// cores work for one while the others take exponentials.
//
// A job packs several heads of a group into its tile, with fewer tokens. Short jobs are bound by
// what lies between them, so one thread takes jobs ahead, and the stores run beside the next job's
// scores. Long jobs are bound by the card's power, so a pair of blocks shares each one, and reads
// its keys and values from L2 only once.
#include "optimized/cuda/attention/hopper/forward_loads.cuh"
#include "optimized/cuda/attention/hopper/head_sizes.cuh"
#include "optimized/cuda/attention/hopper/hopper.hpp"
#include "optimized/cuda/attention/hopper/lazy_softmax.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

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
template <class T, bool kCapped, int kBlocks, class Memory>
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
    Blocks::sync();
  }

 private:
  static constexpr int kKeys = Memory::kKeys;
  static constexpr int kEarlyWeights = Memory::template kEarlyWeights<kBlocks>;
  using Blocks = Cluster<kBlocks>;
  using Sums = float[Memory::kSums];
  using Weights = uint32_t[kKeys / 16][4];

  // It comes with the job's first scores, and leaves with those of the next job.
  __device__ __forceinline__ void run_job() {
    release_keys(Memory::kHoldsQueries || steps_ == 1);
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
    constexpr bool kScoresFirst = Memory::kQueriesAhead;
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
      release_keys(!Memory::kHoldsQueries && left == 1);
      mask();
      softmax.weigh<T, kEarlyWeights>(weights, scores_, work_.scoring.scale_log2, sums, [&] {
        if (left > 1) memory_.k_pipeline.wait(k_pipe_state_);
        finish_sum(sums);
      });
    }
  }

  __device__ __forceinline__ const Job& job() const { return memory_.queue.at(job_pipe_state_); }
  // And for its first keys.
  __device__ __forceinline__ void wait_for_job() {
    steps_ = __shfl_sync(kAllLanes, memory_.queue.wait(job_pipe_state_).steps, 0);
    if constexpr (Memory::kHoldsQueries) {
      memory_.q[job_pipe_state_.stage].read(group_ * kGroupRows, queries_);
    }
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
    const int32_t first_row = own.row + Blocks::rank() * work_.tile_tokens;
    return {first_row + token_in_tile(slot), own.first_token, own.head + head_in_tile(slot),
            own.batch};
  }

  __device__ __forceinline__ void start_scores() {
    const auto& keys = Blocks::operand(memory_.k[k_pipe_state_.stage]);
    if constexpr (Memory::kHoldsQueries) {
      start_row_products<T>(scores_, queries_, keys);
    } else {
      start_row_products<T>(scores_, Blocks::operand(memory_.q[job_pipe_state_.stage]),
                            group_ * kGroupRows, keys);
    }
  }
  __device__ __forceinline__ void release_keys(bool and_queries) {
    Blocks::release(memory_.k_pipeline, k_pipe_state_);
    k_pipe_state_.advance();
    if (and_queries) memory_.queue.pipeline.release(job_pipe_state_);
  }
  __device__ __forceinline__ void start_sum(Sums& sums, Weights& weights) {
    memory_.v_pipeline.wait(v_pipe_state_);
    start_weighted_sum<T>(sums, weights, Blocks::operand(memory_.v[v_pipe_state_.stage]));
  }
  __device__ __forceinline__ void finish_sum(Sums& sums) {
    wait_for_products<0>(sums);
    Blocks::release(memory_.v_pipeline, v_pipe_state_);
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
  uint32_t queries_[Memory::kQueryFragments][4];
};

template <class T, bool kCapped, int kBlocks, class Memory>
__device__ __forceinline__ void run_block(const ForwardWork& work) {
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.queue.pipeline.initialize(Memory::kGroups);
    memory.k_pipeline.initialize(kBlocks * Memory::kGroups);
    memory.v_pipeline.initialize(kBlocks * Memory::kGroups);
    memory.job_posted.initialize(1);
    memory.job_wanted.initialize(kBlocks);
    memory.job_sent.initialize(1);
  }
  Cluster<kBlocks>::sync();
  split_roles<Memory::kGroups>(
      [&](int warp) {
        if (warp == 0) load_keys<kBlocks>(work, memory);
        if (warp == 1) take_jobs<kBlocks>(work, memory);
      },
      [&](int group) { ForwardMainloop<T, kCapped, kBlocks, Memory>(work, memory, group).run(); });
}

template <class T, bool kCapped, class Memory>
__global__ void __launch_bounds__(Memory::kThreads, 1)
    attend(const __grid_constant__ ForwardWork work) {
  run_block<T, kCapped, 1, Memory>(work);
}

template <class T, class Memory>
__global__ void __launch_bounds__(Memory::kThreads, 1) __cluster_dims__(2)
    attend_in_pairs(const __grid_constant__ ForwardWork work) {
  run_block<T, false, 2, Memory>(work);
}

// Fewer tokens in a tile waste less at the ends of short sequences and of narrow windows, and cost
// long ones nothing.
int32_t count_packed_heads(const AttentionForward& arguments) {
  constexpr int32_t kMostHeads = 8;
  return std::gcd(arguments.q.heads / arguments.k.heads, kMostHeads);
}

// A pair's tile has twice the tokens, and so hides more at the edges of a mask. That is repaid only
// where queries see many keys.
class Pairing {
 public:
  Pairing(const AttentionForward& arguments, int32_t tile_tokens)
      : arguments_(arguments), least_span_(std::max(kLeastSpan, kLeastTiles * tile_tokens)) {}

  // This ignores the lengths. Where it holds, single blocks take a pair's steps too, so that a
  // sequence's results do not depend on the rest of its pack.
  bool possible() const {
    return !arguments_.key_range.present() &&
           arguments_.mask.left + arguments_.mask.right >= least_span_;
  }
  bool pays() const { return is_long(arguments_.queries) && is_long(arguments_.keys); }

 private:
  static constexpr int32_t kLeastSpan = 2048;
  static constexpr int32_t kLeastTiles = 64;

  bool is_long(const Table<Piece>& pieces) const {
    return pieces.rows >= least_span_ * pieces.count;
  }

  const AttentionForward& arguments_;
  int64_t least_span_;
};

template <bool kCapped>
void run(const AttentionForward& arguments, Context& context) {
  dispatch_head_sizes<ForwardMemory, kCapped>(arguments, [&](auto zero, auto* layout) {
    using Memory = std::remove_pointer_t<decltype(layout)>;
    static_assert(sizeof(Memory) <= kSharedBytes);
    const Context::Scope scope(context);
    const int32_t heads = count_packed_heads(arguments);
    const int32_t tokens = Memory::kQueries / heads;
    auto* kernel = attend<decltype(zero), kCapped, Memory>;
    int32_t job_blocks = 1, aligned_rows = 0;
    if constexpr (Memory::kPairs && !kCapped) {
      const Pairing pairing(arguments, tokens);
      if (pairing.possible()) aligned_rows = 2 * tokens;
      if (pairing.possible() && pairing.pays()) {
        kernel = attend_in_pairs<decltype(zero), Memory>;
        job_blocks = 2;
      }
    }
    Tiling tiling = Tiling::of(arguments, job_blocks * tokens, Memory::kKeys, heads);
    tiling.merges = arguments.merge;
    tiling.aligned_rows = aligned_rows;
    tiling.job_blocks = job_blocks;
    const Schedule schedule = make_schedule(tiling, context);
    if (context.sizing()) return;
    const ForwardWork work{map_panels(arguments.q, tokens, heads),
                           map_panels(arguments.k, Memory::kKeys / job_blocks),
                           map_panels(arguments.v, Memory::kKeys / job_blocks),
                           schedule,
                           arguments.o,
                           arguments.lse,
                           tokens,
                           Scoring::of(arguments.scale, arguments.softcap),
                           arguments.merge,
                           arguments.sinks};
    launch(kernel, {schedule.blocks(job_blocks), Memory::kThreads, sizeof(Memory)}, context, work);
  });
}

}  // namespace

void attention(const AttentionForward& arguments, Context& context) {
  arguments.softcap != 0 ? run<true>(arguments, context) : run<false>(arguments, context);
}

}  // namespace seamcheck::optimized::cuda::hopper
