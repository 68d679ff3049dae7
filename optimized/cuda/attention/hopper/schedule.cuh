// Who does what, and when. One block stays on each multiprocessor, and takes jobs from a counter. A
// job keeps one tile of one head (queries going forward, keys going backward), and streams past it
// what that tile sees of the other side. One thread starts all copies; whole warpgroups compute.
//
// Tiles and steps are both counted from the end of a piece: see map_panels().
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/attention/hopper/scores.cuh"
#include "optimized/cuda/common/hopper/pipeline.cuh"
#include "optimized/cuda/common/launch.cuh"

namespace seamcheck::optimized::cuda::hopper {

struct alignas(16) Job {
  static constexpr int32_t kNone = -1;  // As `steps`: an idle tile, or the end of the work.

  Corner own;    // Its row is negative in a piece's partial tile.
  Corner other;  // Of step 0. Later steps have earlier rows.
  int32_t steps;
  int32_t tile;
  int32_t other_tile;  // Of step 0, if steps are whole tiles of the other side.
  RowRange open;       // What every row sees.
};

__device__ __forceinline__ bool needs_mask(const RowRange& open, int32_t first_row, int rows) {
  return first_row < open.begin || first_row + rows > open.end;
}

struct Schedule {
  Job* jobs;         // For each tile, without heads.
  RowRange* ranges;  // What each row of each tile sees.
  uint32_t* taken;
  int32_t tiles;
  int32_t heads;
  int32_t section_heads;  // These run side by side, so that what they stream stays in the cache.
  int32_t group_size;
  bool keeps_keys;

  int64_t blocks() const {
    return std::min<int64_t>(int64_t{tiles} * heads, multiprocessor_count());
  }

  // Under a causal mask, late queries and early keys see most, so they come first.
  __device__ __forceinline__ Job take() const {
    Job job;
    do {
      const uint32_t index = atomicAdd(taken, 1);
      const uint32_t place = index / section_heads;
      const int32_t head = place / tiles * section_heads + index % section_heads;
      job = jobs[keeps_keys ? tiles - 1 - place % tiles : place % tiles];
      job.own.head = keeps_keys ? head / group_size : head;
      job.other.head = keeps_keys ? head : head / group_size;
      if (head >= heads) {
        job.steps = Job::kNone;
        break;
      }
    } while (job.steps == Job::kNone);
    return job;
  }
};

struct Tiling {
  Table<Piece> queries, keys;
  Mask mask;
  int32_t query_heads, key_heads;
  int32_t own_rows, step_rows;
  bool keeps_keys;  // Steps are then whole tiles of queries.

  template <class Arguments>
  static Tiling of(const Arguments& arguments, int own_rows, int step_rows) {
    return {arguments.queries, arguments.keys,
            arguments.mask,    arguments.q.heads,
            arguments.k.heads, own_rows,
            step_rows,         std::is_same_v<Arguments, AttentionBackward>};
  }
};

// Takes its arrays from the context.
Schedule make_schedule(const Tiling& tiling, Context& context);

// Hands over a job with the tile that it keeps. The tile is released before the results are stored,
// so that the next one loads meanwhile; the job stays readable until the next is released.
struct WorkTileQueue {
  Job jobs[2];
  Pipeline<1, Arrival::every_thread> pipeline;

  __device__ __forceinline__ Barrier& post(PipelineState<1> pipe_state, const Job& job,
                                           uint32_t bytes) {
    pipeline.empty[0].wait(pipe_state.parity ^ 1);
    jobs[pipe_state.parity] = job;
    pipeline.full[0].arrive_expecting(job.steps > 0 ? bytes : 0);
    return pipeline.full[0];
  }
  __device__ __forceinline__ const Job& wait(PipelineState<1> pipe_state) {
    pipeline.wait(pipe_state);
    return jobs[pipe_state.parity];
  }
};

}  // namespace seamcheck::optimized::cuda::hopper
