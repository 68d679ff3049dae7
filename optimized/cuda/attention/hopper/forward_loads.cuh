// The forward kernel's two threads that start copies. kBlocks blocks share each job.
#pragma once

#include "optimized/cuda/attention/hopper/forward.cuh"
#include "optimized/cuda/common/hopper/cluster.cuh"

namespace seamcheck::optimized::cuda::hopper {

// The first block takes a job once all blocks want it, so they have read the last index by then.
template <int kBlocks, class Memory>
__device__ __forceinline__ TakenJob take_job(const Schedule& schedule, Memory& memory,
                                             uint32_t parity) {
  const bool first = Cluster<kBlocks>::rank() == 0;
  uint32_t index = 0;
  if (first) {
    memory.job_wanted.wait(parity ^ 1);
  } else {
    memory.job_sent.arrive_expecting(sizeof index);
    memory.job_sent.wait(parity);
    index = memory.job_index;
  }
  const TakenJob taken = schedule.take([&] {
    if (first) index = schedule.next_index();
    return index;
  });
  for (int rank = 1; first && rank < kBlocks; ++rank) {
    Cluster<kBlocks>::send(index, memory.job_index, memory.job_sent, rank);
  }
  return taken;
}

// Takes each job shortly before it is needed, and loads the block's share of its queries.
template <int kBlocks, class Memory>
__device__ __forceinline__ void take_jobs(const ForwardWork& work, Memory& memory) {
  const int32_t rank = Cluster<kBlocks>::rank();
  const auto share_of = [&](Corner corner) {
    corner.row += rank * work.tile_tokens;
    return corner;
  };
  uint32_t parity = 0;
  for (PipelineState<Memory::kJobStages> job_pipe_state;; job_pipe_state.advance(), parity ^= 1) {
    const TakenJob taken = take_job<kBlocks>(work.schedule, memory, parity);
    // The last job still needs the only buffer. With two, asking early slows short jobs.
    if (!Memory::kQueriesAhead && taken.steps > 0) {
      memory.q[0].prefetch(work.q, share_of(taken.own()));
    }
    const uint32_t range_bytes = work.tile_tokens * sizeof(RowRange);
    Barrier& posted = memory.queue.post(job_pipe_state, taken, sizeof memory.q[0] + range_bytes);
    const Job& job = memory.queue.at(job_pipe_state);
    if (job.steps != Job::kNone) {
      memory.q[job_pipe_state.stage].load(work.q, share_of(job.own), posted);
      copy_bytes(memory.ranges_of(job_pipe_state),
                 work.schedule.ranges + (int64_t{job.tile} * kBlocks + rank) * work.tile_tokens,
                 range_bytes, posted);
    }
    memory.job_posted.arrive();
    if (job.steps == Job::kNone) return;
  }
}

template <int kBlocks, class Memory>
__device__ __forceinline__ void load_keys(const ForwardWork& work, Memory& memory) {
  // Taking a job much earlier would leave the blocks with uneven work at the end.
  constexpr int32_t kStepsAhead = 3;
  PipelineState<Memory::kStages> k_pipe_state, v_pipe_state;
  const auto load_next = [](auto& tiles, auto& pipeline, auto& pipe_state, const CUtensorMap& map,
                            Corner corner) {
    Cluster<kBlocks>::load(tiles[pipe_state.stage], map, corner,
                           pipeline.fill(pipe_state, sizeof tiles[0]));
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
    if (steps <= kStepsAhead) Cluster<kBlocks>::arrive(memory.job_wanted, 0);
    load_next(memory.k, memory.k_pipeline, k_pipe_state, work.k, values);
#pragma unroll 1
    for (int32_t left = steps; left > 0; --left) {
      if (left == kStepsAhead + 1) Cluster<kBlocks>::arrive(memory.job_wanted, 0);
      Corner keys = values;
      keys.row -= Memory::kKeys;
      if (left > 1) load_next(memory.k, memory.k_pipeline, k_pipe_state, work.k, keys);
      load_next(memory.v, memory.v_pipeline, v_pipe_state, work.v, values);
      values = keys;
    }
  }
}

}  // namespace seamcheck::optimized::cuda::hopper
