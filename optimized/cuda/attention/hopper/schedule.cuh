// The tile scheduler. One block stays on each multiprocessor, and takes jobs from a counter. A job
// keeps one tile (of queries going forward, of keys going backward), and streams past it what that
// tile sees of the other side, for one or more query heads of a group.
//
// Tiles and steps are both counted from the end of a piece: see map_panels().
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/attention/hopper/scores.cuh"
#include "optimized/cuda/attention/key_ranges.cuh"
#include "optimized/cuda/common/hopper/pipeline.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda::hopper {

struct alignas(16) Job {
  static constexpr int32_t kNone = -1;  // As `steps`: an idle tile, or the end of the work.

  Corner own;    // Its row is negative in a piece's partial tile.
  Corner other;  // Of step 0. Later steps have earlier rows.
  int32_t steps;
  int32_t heads;  // Query heads, from the corner's on.
  RowRange open;  // What every row sees.
  int32_t tile;

  // Going backward, steps are whole tiles of queries. Those that see any keys are reached by a run
  // of neighbouring jobs, of which the one with the earliest keys is taken first.
  int32_t other_tile;   // Of step 0.
  int32_t first_until;  // No earlier job reaches the steps before this one,
  int32_t last_from;    // and no later job those from this one on.
};

__device__ __forceinline__ bool needs_mask(const RowRange& open, int32_t first_row, int rows) {
  return first_row < open.begin || first_row + rows > open.end;
}

// A job that has been taken. The producer has too few registers for all of it.
struct TakenJob {
  const Job* job;
  int32_t steps, heads, own_head, other_head;

  __device__ __forceinline__ Corner own() const {
    return {job->own.row, job->own.first_token, own_head, job->own.batch};
  }
  __device__ __forceinline__ Corner other() const {
    return {job->other.row, job->other.first_token, other_head, job->other.batch};
  }
};

// It follows the sequences' lengths, and so is chosen on the device.
struct alignas(16) JobOrder {
  int32_t job_heads;
  int32_t section_jobs;  // Of one tile. They run side by side, and what they stream stays in L2.
  int32_t last_section;  // The job from which on all the rest are one section.
  bool orders_queries;   // Whether the sums of dq have a fixed order.
};

struct Schedule {
  Job* jobs;         // For each tile, without heads.
  RowRange* ranges;  // What each row of each tile sees.
  JobOrder* order;
  uint32_t* taken;
  int32_t tiles;
  int32_t heads;
  int32_t group_size;
  bool keeps_keys;
  // For each tile of keys whose `ranges` hold too much, what its piece's queries see; else null.
  const RowRange** exact_ranges;

  int64_t blocks(int job_blocks = 1) const {
    return std::min<int64_t>(int64_t{tiles} * heads, ceil_div(multiprocessor_count(), job_blocks)) *
           job_blocks;
  }

  // Under a causal mask, late queries and early keys see most, so they come first.
  template <class IndexSource>
  __device__ __forceinline__ TakenJob take(IndexSource index_source) const {
    const JobOrder by = *order;
    for (;;) {
      const uint32_t index = index_source();
      const bool last = index >= by.last_section * tiles;
      const uint32_t first = last ? by.last_section : 0;
      const uint32_t section_jobs = last ? heads / by.job_heads - first : by.section_jobs;
      const uint32_t rest = index - first * tiles;
      const uint32_t place = rest / section_jobs;
      const int32_t head =
          (first + place / tiles * section_jobs + rest % section_jobs) * by.job_heads;
      const Job* job = jobs + (keeps_keys ? tiles - 1 - place % tiles : place % tiles);
      const int32_t steps = head < heads ? job->steps : Job::kNone;
      if (steps == Job::kNone && head < heads) continue;
      const int32_t key_head = head / group_size;
      return {job, steps, by.job_heads, keeps_keys ? key_head : head, keeps_keys ? head : key_head};
    }
  }
  __device__ __forceinline__ uint32_t next_index() const { return atomicAdd(taken, 1); }
  __device__ __forceinline__ TakenJob take() const {
    return take([&] { return next_index(); });
  }
};

struct Tiling {
  Table<Piece> queries, keys;
  Mask mask;
  int32_t query_heads, key_heads;
  int32_t own_rows, step_rows;
  int32_t packed_heads;  // In a tile of queries.
  bool keeps_keys;
  View key_range;
  KeyRanges inverse;
  float ordered_span;  // The sums of dq have a fixed order if keys see at most this many queries.
  bool merges;         // A tile of queries that sees no key then has nothing to store.
  // Unless this is 0, the tiles within this many queries cut the keys into the same steps.
  int32_t aligned_rows = 0;
  int32_t job_blocks = 1;  // The blocks that split a tile's rows.

  template <class Arguments>
  static Tiling of(const Arguments& arguments, int own_rows, int step_rows, int packed_heads = 1) {
    return {arguments.queries,  arguments.keys,    arguments.mask,
            arguments.q.heads,  arguments.k.heads, own_rows,
            step_rows,          packed_heads,      std::is_same_v<Arguments, AttentionBackward>,
            arguments.key_range};
  }
};

// Takes its arrays from the context.
Schedule make_schedule(const Tiling& tiling, Context& context);

// Passes jobs on, each with the tile that it keeps. The tile is released before the results are
// stored, so that another loads meanwhile; a job stays readable until the next is released.
template <int kStages>
struct WorkTileQueue {
  Job jobs[2][kStages];
  Pipeline<kStages, Arrival::every_thread> pipeline;

  __device__ __forceinline__ Job& at(PipelineState<kStages> pipe_state) {
    return jobs[pipe_state.parity][pipe_state.stage];
  }
  __device__ __forceinline__ Barrier& post(PipelineState<kStages> pipe_state, const TakenJob& taken,
                                           uint32_t bytes) {
    pipeline.empty[pipe_state.stage].wait(pipe_state.parity ^ 1);
    Job& job = at(pipe_state);
#pragma unroll 1
    for (uint32_t i = 0; i < sizeof job / sizeof(uint4); ++i) {
      reinterpret_cast<uint4*>(&job)[i] = reinterpret_cast<const uint4*>(taken.job)[i];
    }
    asm volatile("" ::: "memory");
    job.steps = taken.steps;
    job.heads = taken.heads;
    job.own.head = taken.own_head;
    job.other.head = taken.other_head;
    pipeline.full[pipe_state.stage].arrive_expecting(taken.steps > 0 ? bytes : 0);
    return pipeline.full[pipe_state.stage];
  }
  __device__ __forceinline__ const Job& wait(PipelineState<kStages> pipe_state) {
    pipeline.wait(pipe_state);
    return at(pipe_state);
  }
};

}  // namespace seamcheck::optimized::cuda::hopper
