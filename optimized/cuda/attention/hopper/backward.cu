// The backward pass, in five products. A job keeps a tile of keys and values, and streams past them
// the queries of one head. Scores are transposed, so that P^T and dS^T are left operands as they
// lie in registers:
//
//   S^T  = K Q^T    ->  P^T                         ->  dv += P^T do
//   dP^T = V do^T   ->  dS^T = P^T * (dP^T - delta) ->  dk += dS^T Q,  and dq = dS K
//
// dS also goes through shared memory, since dq sums over the keys of both warpgroups. Each finds
// half of dq, one step late, so that they need not keep in step: the tensor cores work for one
// while the other takes exponentials or waits for its atomic additions.
//
// Up to a head size of 128, each warpgroup has 64 keys. At 256 it has room for one gradient only,
// so both have the same 64 keys, and each takes one line of the above.
#include "optimized/cuda/attention/hopper/backward_worker.cuh"
#include "optimized/cuda/attention/hopper/hopper.hpp"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int kThreads = (kGroups + 1) * kGroupThreads;

template <int kDim>
__device__ __forceinline__ void load_jobs(const BackwardWork& work, BackwardMemory<kDim>& memory) {
  using Memory = BackwardMemory<kDim>;
  using Statistics = TileStatistics<Memory::kQueries>;
  PipelineState<Memory::kStages> pipe_state;
  for (PipelineState<1> job_pipe_state;; job_pipe_state.advance()) {
    const Job job = work.schedule.take();
    Barrier& posted = memory.queue.post(job_pipe_state, job, 2 * sizeof memory.k);
    if (job.steps == Job::kNone) return;
    if (job.steps == 0) continue;
    memory.k.load(work.k, job.own, posted);
    memory.v.load(work.v, job.own, posted);
    Corner corner = job.other;
    const Statistics* statistics = reinterpret_cast<const Statistics*>(work.statistics) +
                                   int64_t{corner.head} * work.dq.tiles + job.other_tile;
#pragma unroll 1
    for (int32_t left = job.steps; left > 0; --left) {
      Barrier& full = memory.pipeline.fill(pipe_state, 2 * sizeof memory.q[0] + sizeof(Statistics));
      memory.q[pipe_state.stage].load(work.q, corner, full);
      memory.d_o[pipe_state.stage].load(work.d_o, corner, full);
      copy_bytes(&memory.statistics[pipe_state.stage], statistics++, sizeof(Statistics), full);
      corner.row -= Memory::kQueries;
      pipe_state.advance();
    }
  }
}

template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ BackwardWork work) {
  using Memory = BackwardMemory<kDim>;
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.queue.pipeline.initialize(kGroups);
    memory.pipeline.initialize(kGroups);
    memory.score_pipeline.initialize(Memory::kKeys / kGroupRows);
  }
  split_roles<kGroups>([&] { load_jobs(work, memory); },
                       [&](int group) { BackwardWorker<T, kDim>(work, memory, group).run(); });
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
