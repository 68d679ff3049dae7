// The backward pass, in five products. A job keeps a tile of keys and values, and streams past them
// the queries of one head. Scores are transposed, so that P^T and dS^T are left operands as they
// lie in registers:
//
//   S^T  = K Q^T    ->  P^T                         ->  dv += P^T do
//   dP^T = V do^T   ->  dS^T = P^T * (dP^T - delta) ->  dk += dS^T Q,  and dq = dS K
//
// dS also goes through shared memory, since dq sums over the keys of both warpgroups. Each step's
// dq is added atomically to fp32 sums, and so are a job's dk and dv if heads are grouped.
//
// Up to a head size of 128, each warpgroup has 64 keys. At 256 it has room for one gradient only,
// so both have the same 64 keys, and each takes one line of the above.
#include "seamcheck/optimized/cuda/attention/hopper/hopper.hpp"
#include "seamcheck/optimized/cuda/attention/hopper/schedule.cuh"
#include "seamcheck/optimized/cuda/attention/hopper/sums.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int kGroups = 2;
constexpr int kComputeThreads = kGroups * kGroupThreads;
constexpr int kThreads = kComputeThreads + kGroupThreads;

// Numbered barriers.
constexpr int kWeightsStored = 1;
constexpr int kScoreGradientsStored = 2;

template <int kDim>
struct BackwardMemory {
  static constexpr bool kSharesKeys = kDim == 256;
  static constexpr int kKeys = kSharesKeys ? kGroupRows : kGroups * kGroupRows;
  static constexpr int kQueries = kDim == 64 ? 128 : 64;
  static constexpr int kStages = kDim == 128 ? 3 : 2;

  Panels<kKeys, kDim> k, v;
  Panels<kQueries, kDim> q[kStages], d_o[kStages];
  Panels<kKeys, kQueries> d_scores[kSharesKeys ? 1 : 2];
  // For each warp: dq on its way out, or with shared keys P^T on its way to the other warpgroup.
  float4 passing[kKeys / 16][Sums::kWarpQuads];
  TileStatistics<kQueries> statistics[kStages];
  Desk desk;
  Ring<kStages> ring;
};

struct KeyGradient {
  View view;
  Sums sums;  // Without any, a job's result is final.
  Blend blend;
};

struct BackwardWork {
  CUtensorMap q, k, v, d_o;
  Schedule schedule;
  const float* statistics;
  Sums dq;
  KeyGradient dk, dv;
  float scale_log2;
};

template <int kDim>
__device__ __forceinline__ void load_jobs(const BackwardWork& work, BackwardMemory<kDim>& memory) {
  using Memory = BackwardMemory<kDim>;
  using Statistics = TileStatistics<Memory::kQueries>;
  Turn<Memory::kStages> turn;
  for (Turn<1> job_turn;; job_turn.advance()) {
    const Job job = work.schedule.take();
    Barrier& posted = memory.desk.post(job_turn, job, 2 * sizeof memory.k);
    if (job.steps == Job::kNone) return;
    if (job.steps == 0) continue;
    memory.k.load(work.k, job.own, posted);
    memory.v.load(work.v, job.own, posted);
    Corner corner = job.other;
    const Statistics* statistics = reinterpret_cast<const Statistics*>(work.statistics) +
                                   int64_t{corner.head} * work.dq.tiles + job.other_tile;
#pragma unroll 1
    for (int32_t left = job.steps; left > 0; --left) {
      Barrier& full = memory.ring.fill(turn, 2 * sizeof memory.q[0] + sizeof(Statistics));
      memory.q[turn.stage].load(work.q, corner, full);
      memory.d_o[turn.stage].load(work.d_o, corner, full);
      copy_bytes(&memory.statistics[turn.stage], statistics++, sizeof(Statistics), full);
      corner.row -= Memory::kQueries;
      turn.advance();
    }
  }
}

// Calls body(i, value) with the value of the column of each of the thread's sums.
template <int kColumns, class Body>
__device__ __forceinline__ void for_each_column(const float (&values)[kColumns], Body body) {
#pragma unroll
  for (int k = 0; k < kColumns / 16; ++k) {
    const float4 four = reinterpret_cast<const float4*>(values)[k * 4 + lane_index() % 4];
    const float own[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) body(k * 8 + i, own[i / 4 * 2 + i % 2]);
  }
}

// A computing warpgroup, and how far it has come.
template <class T, int kDim>
class Worker {
 public:
  using Memory = BackwardMemory<kDim>;
  static constexpr int kQueries = Memory::kQueries;
  using Gradient = float[kDim / 2];
  using Scores = float[kQueries / 2];
  using Fragments = uint32_t[kQueries / 16][4];

  __device__ __forceinline__ Worker(const BackwardWork& work, Memory& memory, int group)
      : work_(work), memory_(memory), group_(group) {}

  __device__ __forceinline__ void find_both_gradients() {
    while (next_job()) {
      Gradient dk = {};
      Gradient dv = {};
      for_each_step([&] { step_both(dk, dv); });
      store(work_.dv, dv);
      store(work_.dk, dk);
    }
    wait_until_added_bytes_are_read();
  }

  __device__ __forceinline__ void find_one_gradient() {
    while (next_job()) {
      Gradient sums = {};
      if (group_ == 0) {
        for_each_step([&] { step_values(sums); });
      } else {
        for_each_step([&] { step_keys(sums); });
      }
      store(group_ == 0 ? work_.dv : work_.dk, sums);
    }
  }

 private:
  __device__ __forceinline__ int key_row() const {
    return Memory::kSharesKeys ? 0 : group_ * kGroupRows;
  }
  __device__ __forceinline__ const Job& job() const { return memory_.desk.jobs[job_turn_.parity]; }
  __device__ __forceinline__ bool next_job() {
    job_turn_.advance();
    steps_ = __shfl_sync(kAllLanes, memory_.desk.wait(job_turn_).steps, 0);
    return steps_ != Job::kNone;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_step(Body body) {
#pragma unroll 1
    for (step_ = 0; step_ < steps_; ++step_) {
      memory_.ring.wait(turn_);
      body();
      turn_.advance();
    }
    memory_.desk.ring.release(job_turn_);
  }

  __device__ __forceinline__ void step_both(Gradient& dk, Gradient& dv) {
    const auto& q = memory_.q[turn_.stage];
    const auto& d_o = memory_.d_o[turn_.stage];
    // With more queries, there is no room to round the weights while dP is still whole.
    constexpr bool kEarlyValues = kQueries == 64;
    Scores scores, d_scores;
    Fragments weights, d_fragments;
    start_row_products<T>(scores, memory_.k, key_row(), q);
    start_row_products<T>(d_scores, memory_.v, key_row(), d_o);
    exponentiate<1>(scores);
    if constexpr (kEarlyValues) {
      round_to_fragments<T>(weights, scores);
      start_weighted_sum<T>(dv, weights, d_o);
    }
    wait_for_products<kEarlyValues ? 1 : 0>(d_scores);
    differentiate(d_fragments, d_scores, scores);

    // The other warpgroup may still be reading the last step's.
    auto& shared_scores = memory_.d_scores[score_buffer_ ^= 1];
    share(shared_scores, d_fragments);
    if constexpr (!kEarlyValues) {
      round_to_fragments<T>(weights, scores);
      start_weighted_sum<T>(dv, weights, d_o);
    }
    meet_at(kScoreGradientsStored, kComputeThreads);
    const int row = kQueries > kGroupRows ? key_row() : 0;
    const int column = kQueries > kGroupRows ? 0 : group_ * kPanelColumns;
    float dq[kPanelColumns / 2];
    start_column_products<T>(dq, shared_scores, row, memory_.k, column);
    start_weighted_sum<T>(dk, d_fragments, q);
    wait_for_products<1>(dq, dv);
    add_through_shared(query_sums(row, column), dq);
    wait_for_products<0>(dk);
    memory_.ring.release(turn_);
  }

  __device__ __forceinline__ void step_values(Gradient& dv) {
    Scores scores;
    Fragments weights;
    start_row_products<T>(scores, memory_.k, 0, memory_.q[turn_.stage]);
    exponentiate<0>(scores);
    write_quads(memory_.passing[group_thread() / kWarpSize], scores);
    pass_by(kWeightsStored, kComputeThreads);
    round_to_fragments<T>(weights, scores);
    start_weighted_sum<T>(dv, weights, memory_.d_o[turn_.stage]);
    meet_at(kScoreGradientsStored, kComputeThreads);
    float dq[kDim / 4];
    start_column_products<T>(dq, memory_.d_scores[0], 0, memory_.k, 0);
    wait_for_products<1>(dv);
    memory_.ring.release(turn_);
    wait_for_products<0>(dq);
    add_from_registers(query_sums(0, 0), dq);
  }

  __device__ __forceinline__ void step_keys(Gradient& dk) {
    Scores scores, d_scores;
    Fragments d_fragments;
    start_row_products<T>(d_scores, memory_.v, 0, memory_.d_o[turn_.stage]);
    meet_at(kWeightsStored, kComputeThreads);
#pragma unroll
    for (int quad = 0; quad < Sums::kThreadQuads; ++quad) {
      const float4 four =
          memory_.passing[group_thread() / kWarpSize][quad * kWarpSize + lane_index()];
      memcpy(scores + quad * 4, &four, sizeof four);
    }
    wait_for_products<0>(d_scores);
    differentiate(d_fragments, d_scores, scores);
    share(memory_.d_scores[0], d_fragments);
    meet_at(kScoreGradientsStored, kComputeThreads);
    float dq[kDim / 4];
    start_column_products<T>(dq, memory_.d_scores[0], 0, memory_.k, kDim / 2);
    start_weighted_sum<T>(dk, d_fragments, memory_.q[turn_.stage]);
    wait_for_products<1>(dq);
    add_from_registers(query_sums(0, kDim / 2), dq);
    wait_for_products<0>(dk);
    memory_.ring.release(turn_);
  }

  // Waits for the scores, and turns them into weights.
  template <int kPending>
  __device__ __forceinline__ void exponentiate(Scores& scores) const {
    const int32_t first_query = job().other.row - step_ * kQueries;
    const bool masked = __any_sync(kAllLanes, needs_mask(job().open, first_query, kQueries));
    wait_for_products<kPending>(scores);
    if (masked) {
      const RowRange* ranges =
          work_.schedule.ranges + int64_t{job().tile} * Memory::kKeys + key_row();
      hide(scores, {ranges[row_in_group(0)], ranges[row_in_group(1)]}, first_query);
    }
    for_each_column(memory_.statistics[turn_.stage].lse_log2, [&](int i, float lse_log2) {
      scores[i] = fast_exp2(fmaf(scores[i], work_.scale_log2, -lse_log2));
    });
  }

  __device__ __forceinline__ void differentiate(Fragments& result, Scores& d_weights,
                                                const Scores& weights) const {
    for_each_column(memory_.statistics[turn_.stage].delta, [&](int i, float delta) {
      d_weights[i] = weights[i] * (d_weights[i] - delta);
    });
    round_to_fragments<T>(result, d_weights);
  }

  __device__ __forceinline__ void share(Panels<Memory::kKeys, kQueries>& to,
                                        const Fragments& d_scores) const {
    to.store(key_row(), d_scores);
    publish_shared();
  }

  __device__ __forceinline__ float4* query_sums(int row, int column) const {
    return work_.dq.at(job().other.head, job().other_tile + step_, row, column);
  }

  template <int kCount>
  __device__ __forceinline__ static void write_quads(float4* to, const float (&sums)[kCount]) {
#pragma unroll
    for (int quad = 0; quad < kCount / 4; ++quad) {
      to[quad * kWarpSize + lane_index()] = quad_of(sums, quad);
    }
  }

  // The copy engine adds while the warp goes on.
  __device__ __forceinline__ void add_through_shared(float4* to,
                                                     const float (&block)[kPanelColumns / 2]) {
    auto& staged = memory_.passing[group_ * kGroupWarps + group_thread() / kWarpSize];
    wait_until_added_bytes_are_read();
    __syncwarp();
    write_quads(staged, block);
    publish_shared();
    __syncwarp();
    if (lane_index() == 0) add_bytes(to, staged, sizeof staged);
  }

  __device__ __forceinline__ void store(const KeyGradient& gradient, const Gradient& sums) const {
    const Corner own = job().own;
    if (gradient.sums.quads != nullptr) {
      if (steps_ > 0)
        add_from_registers(gradient.sums.at(own.head, job().tile, key_row(), 0), sums);
      return;
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int32_t row = own.row + key_row() + row_in_group(slot);
      store_sums<T>(gradient.view, gradient.view.offset(own.batch, own.first_token + row, own.head),
                    row >= 0, sums, slot, gradient.blend);
    }
  }

  const BackwardWork& work_;
  Memory& memory_;
  const int group_;
  Turn<1> job_turn_{0, 1};  // The one before the first.
  Turn<Memory::kStages> turn_;
  int32_t steps_ = 0;
  int32_t step_ = 0;
  uint32_t score_buffer_ = 0;
};

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ BackwardWork work) {
  auto& memory = shared_as<BackwardMemory<kDim>>();
  if (threadIdx.x == 0) {
    memory.desk.ring.initialize(kGroups);
    memory.ring.initialize(kGroups);
  }
  const auto compute = [&](int group) {
    Worker<T, kDim> worker(work, memory, group);
    if constexpr (BackwardMemory<kDim>::kSharesKeys) {
      worker.find_one_gradient();
    } else {
      worker.find_both_gradients();
    }
  };
  split_roles<kGroups>([&] { load_jobs(work, memory); }, compute);
}

}  // namespace

void attention(const AttentionBackward& arguments, Context& context) {
  dispatch_attention(arguments, [&](auto zero, auto size) {
    constexpr int kDim = decltype(size)::value;
    using Memory = BackwardMemory<kDim>;
    static_assert(sizeof(Memory) <= kSharedBytes);
    const Context::Scope scope(context);
    const bool grouped = arguments.q.heads > arguments.k.heads;
    const float old = arguments.add ? 1 : 0;
    const auto key_gradient = [&](const View& view, float scale) {
      const Sums sums = grouped ? take_sums(view, arguments.keys, Memory::kKeys, context) : Sums{};
      return KeyGradient{view, sums, {scale, old}};
    };
    BackwardWork work{};
    work.schedule = make_schedule(Tiling::of(arguments, Memory::kKeys, Memory::kQueries), context);
    work.statistics = take_tile_statistics(arguments, Memory::kQueries, context);
    work.dq = take_sums(arguments.dq, arguments.queries, Memory::kQueries, context);
    work.dk = key_gradient(arguments.dk, arguments.scale);
    work.dv = key_gradient(arguments.dv, 1);
    work.scale_log2 = arguments.scale * kLog2E;
    if (context.sizing()) return;

    work.q = map_panels(arguments.q, Memory::kQueries);
    work.d_o = map_panels(arguments.d_o, Memory::kQueries);
    work.k = map_panels(arguments.k, Memory::kKeys);
    work.v = map_panels(arguments.v, Memory::kKeys);
    launch(gradients<decltype(zero), kDim>, {work.schedule.blocks(), kThreads, sizeof(Memory)},
           context, work);
    store_gradient(work.dq, arguments.dq, arguments.queries, {arguments.scale, old}, context);
    if (!grouped) return;
    for (const KeyGradient& gradient : {work.dk, work.dv}) {
      store_gradient(gradient.sums, gradient.view, arguments.keys, gradient.blend, context);
    }
  });
}

}  // namespace seamcheck::optimized::cuda::hopper
