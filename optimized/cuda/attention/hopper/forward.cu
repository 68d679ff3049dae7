// The forward pass. Each computing warpgroup has 64 of a job's queries. It starts one step's scores
// together with the last step's weighted sum, and the warpgroups take turns at that, so the tensor
// cores work for one while the others take exponentials.
#include "seamcheck/optimized/cuda/attention/hopper/hopper.hpp"
#include "seamcheck/optimized/cuda/attention/hopper/schedule.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

template <int kDim>
struct ForwardMemory {
  static constexpr int kGroups = kDim == 64 ? 3 : 2;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kQueries = kGroups * kGroupRows;
  static constexpr int kKeys = kDim == 256 ? 80 : 128;
  static constexpr int kStages = 2;

  Panels<kQueries, kDim> q;
  Panels<kKeys, kDim> k[kStages], v[kStages];
  Desk desk;
  Ring<kStages> k_ring, v_ring;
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
  Turn<Memory::kStages> k_turn, v_turn;
  const auto load_next = [](auto& tiles, auto& ring, auto& turn, const CUtensorMap& map,
                            Corner corner) {
    tiles[turn.stage].load(map, corner, ring.fill(turn, sizeof tiles[0]));
    turn.advance();
  };
  for (Turn<1> job_turn;; job_turn.advance()) {
    const Job job = work.schedule.take();
    Barrier& posted = memory.desk.post(job_turn, job, sizeof memory.q);
    if (job.steps == Job::kNone) return;
    if (job.steps == 0) continue;
    memory.q.load(work.q, job.own, posted);
    Corner values = job.other;
    load_next(memory.k, memory.k_ring, k_turn, work.k, values);
#pragma unroll 1
    for (int32_t left = job.steps; left > 0; --left) {
      Corner keys = values;
      keys.row -= Memory::kKeys;
      if (left > 1) load_next(memory.k, memory.k_ring, k_turn, work.k, keys);
      load_next(memory.v, memory.v_ring, v_turn, work.v, values);
      values = keys;
    }
  }
}

// Normalises the thread's rows, and joins them to the earlier result if there is one.
template <class T, int kCount>
__device__ __forceinline__ void store_results(const ForwardWork& work, Corner corner,
                                              const Softmax& softmax, const float (&sums)[kCount]) {
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int32_t row = corner.row + row_in_group(slot);
    const int32_t token = corner.first_token + row;
    float* lse = work.lse.at<float>(corner.batch, token, corner.head);
    const float earlier = work.merge && row >= 0 ? *lse * kLog2E : -kInfinity;
    const float own_total = sum_over_lanes<4>(softmax.total[slot]);
    __syncwarp();  // All four lanes of the row have read `lse`.
    const bool blind = own_total == 0;
    const bool wanted = row >= 0 && !(work.merge && blind);

    const float top = fmaxf(softmax.top[slot], earlier);
    const Blend weights{fast_exp2(softmax.top[slot] - top), fast_exp2(earlier - top)};
    const float total = own_total * weights.fresh + weights.old;
    const float inverse = fast_reciprocal(total);
    store_sums<T>(work.o, work.o.offset(corner.batch, token, corner.head), wanted, sums, slot,
                  blind ? Blend{0, 0} : Blend{weights.fresh * inverse, weights.old * inverse});
    if (wanted && lane_index() % 4 == 0) *lse = blind ? -kInfinity : (top + log2f(total)) * kLn2;
  }
}

template <class T, int kDim>
__device__ __forceinline__ void compute_jobs(const ForwardWork& work, ForwardMemory<kDim>& memory,
                                             int group) {
  using Memory = ForwardMemory<kDim>;
  constexpr int kKeys = Memory::kKeys;
  const int group_row = group * kGroupRows;
  const auto wait_for_turn = [&] { meet_at(1 + group, 2 * kGroupThreads); };
  const auto pass_turn = [&] { pass_by(1 + (group + 1) % Memory::kGroups, 2 * kGroupThreads); };
  if (group == Memory::kGroups - 1) pass_turn();

  Turn<Memory::kStages> k_turn, v_turn;
  for (Turn<1> job_turn;; job_turn.advance()) {
    const Job& job = memory.desk.wait(job_turn);
    const int32_t steps = __shfl_sync(kAllLanes, job.steps, 0);
    if (steps == Job::kNone) break;
    Softmax softmax;
    float sums[kDim / 2] = {};
    if (steps > 0) {
      const RowRange* ranges =
          work.schedule.ranges + int64_t{job.tile} * Memory::kQueries + group_row;
      const RowRange seen[2] = {ranges[row_in_group(0)], ranges[row_in_group(1)]};
      const RowRange open = job.open;
      int32_t first_key = job.other.row;
      float scores[kKeys / 2];
      uint32_t weights[kKeys / 16][4];
      const auto start_scores = [&] {
        start_row_products<T>(scores, memory.q, group_row, memory.k[k_turn.stage]);
      };
      const auto absorb_scores = [&](bool last) {
        memory.k_ring.release(k_turn);
        k_turn.advance();
        if (last) memory.desk.ring.release(job_turn);
        if (needs_mask(open, first_key, kKeys)) hide(scores, seen, first_key);
        first_key -= kKeys;
        softmax.absorb(scores, work.scale_log2);
      };
      const auto start_sum = [&] {
        memory.v_ring.wait(v_turn);
        start_weighted_sum<T>(sums, weights, memory.v[v_turn.stage]);
      };
      const auto finish_sum = [&] {
        wait_for_products<0>(sums);
        memory.v_ring.release(v_turn);
        v_turn.advance();
      };

      memory.k_ring.wait(k_turn);
      start_scores();
      wait_for_products<0>(scores);
      absorb_scores(steps == 1);
      round_to_fragments<T>(weights, scores);
      if (steps > 1) memory.k_ring.wait(k_turn);
#pragma unroll 1
      for (int32_t left = steps - 1; left > 0; --left) {
        wait_for_turn();
        start_scores();
        start_sum();
        pass_turn();
        wait_for_products<1>(scores);
        absorb_scores(left == 1);
        pin(scores);
        // Waiting here keeps the assembler from moving finish_sum() ahead of the softmax.
        if (left > 1) memory.k_ring.wait(k_turn);
        finish_sum();
        round_to_fragments<T>(weights, scores);
        softmax.rescale(sums);
      }
      start_sum();
      finish_sum();
    } else {
      memory.desk.ring.release(job_turn);
    }
    if (steps == 0 && work.merge) continue;
    Corner corner = job.own;
    corner.row += group_row;
    store_results<T>(work, corner, softmax, sums);
  }
  if (group == 0) wait_for_turn();  // Leaves no barrier half full.
}

template <class T, int kDim>
__global__ void __launch_bounds__(ForwardMemory<kDim>::kThreads, 1)
    attend(const __grid_constant__ ForwardWork work) {
  using Memory = ForwardMemory<kDim>;
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.desk.ring.initialize(Memory::kGroups);
    memory.k_ring.initialize(Memory::kGroups);
    memory.v_ring.initialize(Memory::kGroups);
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
