// The backward pass, in five products. A job keeps a tile of keys and values, and streams past them
// the queries of one or more heads. Scores are transposed, so that P^T and dS^T are left operands
// as they lie in registers:
//
//   S^T  = K Q^T    ->  P^T                         ->  dv += P^T do
//   dP^T = V do^T   ->  dS^T = P^T * (dP^T - delta) ->  dk += dS^T Q,  and dq = dS K
//
// dS also goes through shared memory, since dq sums over the keys of both warpgroups. Each finds
// half of dq, one step late, so that they need not keep in step: the tensor cores work for one
// while the other takes exponentials.
//
// Up to a head size of 192, each warpgroup has 64 keys. At 256 it has room for one gradient only,
// so both have the same 64 keys, and each takes one line of the above.
#include "optimized/cuda/attention/hopper/backward_mainloop.cuh"
#include "optimized/cuda/attention/hopper/head_sizes.cuh"
#include "optimized/cuda/attention/hopper/hopper.hpp"
#include "optimized/cuda/attention/hopper/query_writer.cuh"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int kThreads = (kGroups + 1) * kGroupThreads;

template <class Memory>
__device__ __forceinline__ void load_jobs(const BackwardWork& work, Memory& memory) {
  using Statistics = TileStatistics<Memory::kQueries>;
  PipelineState<Memory::kStages> pipe_state;
  for (PipelineState<1> job_pipe_state;; job_pipe_state.advance()) {
    const TakenJob taken = work.schedule.take();
    if (taken.steps > 0) {  // The last job still needs the buffers.
      memory.k.prefetch(work.k, taken.own());
      memory.v.prefetch(work.v, taken.own());
      memory.q[0].prefetch(work.q, taken.other());
      memory.d_o[0].prefetch(work.d_o, taken.other());
    }
    Barrier& posted = memory.queue.post(job_pipe_state, taken,
                                        sizeof memory.k + sizeof memory.v + sizeof memory.ranges);
    const Job& job = memory.queue.at(job_pipe_state);
    if (job.steps == Job::kNone) return;
    if (job.steps == 0) continue;
    memory.k.load(work.k, job.own, posted);
    memory.v.load(work.v, job.own, posted);
    copy_bytes(memory.ranges, work.schedule.ranges + int64_t{job.tile} * Memory::kKeys,
               sizeof memory.ranges, posted);
    // Heads go round within each tile of queries, so that a sequence's jobs keep in step.
#pragma unroll 1
    for (int32_t step = 0; step < job.steps; ++step) {
      Corner corner = job.other;
      corner.row -= step * Memory::kQueries;
#pragma unroll 1
      for (int32_t left = job.heads; left > 0; --left, ++corner.head) {
        const uint32_t stage = pipe_state.stage;
        Barrier& full = memory.pipeline.full[stage];
        memory.pipeline.empty[stage].wait(pipe_state.parity ^ 1);
        memory.step_queries[stage] = {corner.row,
                                      needs_mask(job.open, corner.row, Memory::kQueries)};
        full.arrive_expecting(sizeof memory.q[0] + sizeof memory.d_o[0] + sizeof(Statistics));
        memory.q[stage].load(work.q, corner, full);
        memory.d_o[stage].load(work.d_o, corner, full);
        copy_bytes(&memory.statistics[stage],
                   reinterpret_cast<const Statistics*>(work.statistics) +
                       work.dq.sums.index(corner.head, job.other_tile + step),
                   sizeof(Statistics), full);
        pipe_state.advance();
      }
    }
  }
}

template <class Memory>
__device__ __forceinline__ void pass_scores_on(Memory& memory) {
  PipelineState<Memory::kScoreStages> score_state;
  for (PipelineState<1> job_pipe_state;; job_pipe_state.advance()) {
    const Job& job = memory.queue.wait(job_pipe_state);
    if (job.steps == Job::kNone) return;
    const int32_t steps = job.steps * job.heads;
    memory.queue.pipeline.empty[0].arrive();
#pragma unroll 1
    for (int32_t step = 0; step < steps; ++step, score_state.advance()) {
      memory.score_pipeline.pass_on(score_state);
    }
  }
}

template <class T, Options kOptions, class Memory>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ BackwardWork work) {
  auto& memory = shared_as<Memory>();
  if (threadIdx.x == 0) {
    memory.queue.pipeline.initialize(kGroups, kGroups + 1);
    memory.pipeline.initialize(kGroups);
    memory.ordered = work.schedule.order->orders_queries;
    memory.score_pipeline.initialize(Memory::kKeys / kGroupRows);
    memory.weights_stored.initialize(kGroupThreads);
    memory.weights_read.initialize(kGroupThreads);
    for (QueryTarget& target : memory.targets) {
      target.ready.initialize(1);
      target.done.initialize(kGroupThreads);
    }
  }
  split_roles<kGroups>(
      [&](int warp) {
        if (warp < kGroups)
          QueryWriter<Memory>(work, memory, warp).run();
        else if (warp == kGroups)
          load_jobs(work, memory);
        else
          pass_scores_on(memory);
      },
      [&](int group) { BackwardMainloop<T, kOptions, Memory>(work, memory, group).run(); });
}

template <Options kOptions>
void run(const AttentionBackward& arguments, Context& context) {
  dispatch_head_sizes<BackwardMemory, kOptions != Options::none>(arguments, [&](auto zero,
                                                                                auto* layout) {
    using Memory = std::remove_pointer_t<decltype(layout)>;
    static_assert(sizeof(Memory) <= kSharedBytes);
    const Context::Scope scope(context);
    const int32_t heads = arguments.q.heads;
    const int32_t shared_heads = heads > arguments.k.heads ? arguments.k.heads : 0;
    const float old = arguments.add ? 1 : 0;
    BackwardWork work{};
    Tiling tiling = Tiling::of(arguments, Memory::kKeys, Memory::kQueries);
    tiling.inverse = invert_key_ranges(arguments, context);
    tiling.ordered_span =
        arguments.deterministic ? std::numeric_limits<float>::infinity() : Memory::kOrderedSpan;
    work.schedule = make_schedule(tiling, context);
    const bool* ordered = &work.schedule.order->orders_queries;
    work.dq = {arguments.dq,
               take_sums(arguments.queries, heads, Memory::kQueries, Memory::kDim, context),
               {arguments.scale, old}};
    work.dk = {arguments.dk,
               take_sums(arguments.keys, shared_heads, Memory::kKeys, Memory::kDim, context),
               {arguments.scale, old}};
    work.dv = {arguments.dv,
               take_sums(arguments.keys, shared_heads, Memory::kKeys, Memory::kDimV, context),
               {1, old}};
    const int64_t for_keys = int64_t{shared_heads} * work.dk.sums.tiles * kGroups * kGroupWarps;
    const int64_t semaphores = for_keys + int64_t{heads} * work.dq.sums.tiles * kGroups;
    work.key_semaphores = context.take<Semaphore>(semaphores);
    work.query_semaphores = work.key_semaphores + for_keys;
    work.statistics = take_tile_statistics(arguments, work.dq.sums, ordered,
                                           {work.key_semaphores, semaphores}, context);
    work.scoring = Scoring::of(arguments.scale, arguments.softcap);
    if (context.sizing()) return;

    work.q = map_panels(arguments.q, Memory::kQueries);
    work.d_o = map_panels(arguments.d_o, Memory::kQueries);
    work.k = map_panels(arguments.k, Memory::kKeys);
    work.v = map_panels(arguments.v, Memory::kKeys);
    launch(gradients<decltype(zero), kOptions, Memory>,
           {work.schedule.blocks(), kThreads, sizeof(Memory)}, context, work);
    store_gradient(work.dq.sums, ordered, arguments.dq, arguments.queries, work.dq.blend, context);
  });
}

}  // namespace

void attention(const AttentionBackward& arguments, Context& context) {
  if (arguments.softcap != 0) return run<Options::softcap>(arguments, context);
  if (arguments.key_range.present()) return run<Options::key_ranges>(arguments, context);
  run<Options::none>(arguments, context);
}

}  // namespace seamcheck::optimized::cuda::hopper
