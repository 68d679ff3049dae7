// Scattered rows on their way to shared memory. The copy engine would need four requests for each
// block of four keys, so threads copy instead: eight lanes take a block, a line at a time.
//
// A place without a key gets another real key, whose weights are then 0. Padding, which may be NaN,
// is never read.
#pragma once

#include "optimized/cuda/common/hopper/pipeline.cuh"
#include "optimized/cuda/qsa/hopper/sparse_tile.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {

constexpr int kLaneBytes = 16;
constexpr int kLineLanes = kLineBytes / kLaneBytes;
constexpr int kElementBytes = 2;

// Which block of a step, or which four of a warpgroup's rows, this thread copies.
__device__ __forceinline__ int copier_index() { return group_thread() / kLineLanes; }
__device__ __forceinline__ int copied_row(int key) {
  return warp_in_group() * kWarpRows + lane_index() / kLineLanes * 2 + key / 2 * 8 + key % 2;
}

// Where this lane's part of a row lies in the first panel.
__device__ __forceinline__ uint32_t lane_place(int row) {
  return row * kLineBytes + (lane_index() % kLineLanes ^ row % 8) * kLaneBytes;
}
__device__ __forceinline__ const char* lane_start(const View& view, int64_t offset) {
  return static_cast<const char*>(view.data) + offset * kElementBytes +
         lane_index() % kLineLanes * kLaneBytes;
}

// The offsets are spelt out because the compiler would otherwise keep registers for them.
template <int kRows>
__device__ __forceinline__ void copy_row(Panels<kRows, kSparseDim>& to, uint32_t place,
                                         const char* from) {
  static_assert(kSparseDim == 4 * kPanelColumns && kLineBytes == 128);
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;\n"
      "cp.async.cg.shared.global [%0 + %2], [%1 + 128], 16;\n"
      "cp.async.cg.shared.global [%0 + 2 * %2], [%1 + 256], 16;\n"
      "cp.async.cg.shared.global [%0 + 3 * %2], [%1 + 384], 16;" ::"r"(shared_address(to.bytes) +
                                                                       place),
      "l"(from), "n"(kRows * kLineBytes)
      : "memory");
}

// A warp copies 16 rows for each of two buffers or warpgroups. Each half of its lanes finds one
// set.
class QuerySource {
 public:
  __device__ __forceinline__ static int half() { return lane_index() / kWarpRows; }

  __device__ __forceinline__ QuerySource(const View& view, const Tile& tile, int group) {
    QueryRow query =
        tile.query(group * kGroupRows + warp_in_group() * kWarpRows + lane_index() % kWarpRows);
    present_ = __ballot_sync(kAllLanes, query.present());
    if (!query.present()) query.row = tile.queries.first;
    offset_ = query.offset(view, tile.queries.piece);
  }

  // Starts the copies of the rows that one half found. Absent ones become 0.
  __device__ __forceinline__ void gather(QueryPanels& to, const View& view, int group,
                                         int half) const {
#pragma unroll
    for (int i = 0; i < kSparseBlockKeys; ++i) {
      const int finder = half * kWarpRows + copied_row(i) % kWarpRows;
      const char* from = lane_start(view, __shfl_sync(kAllLanes, offset_, finder));
      char* place = to.bytes + group * kGroupRows * kLineBytes + lane_place(copied_row(i));
#pragma unroll
      for (int panel = 0; panel < kSparseDim / kPanelColumns; ++panel) {
        copy_async_16(place + panel * to.kPanelBytes, from + panel * kLineBytes,
                      (present_ >> finder & 1) != 0);
      }
    }
  }

 private:
  int64_t offset_;
  uint32_t present_;
};

// All computing threads call, with a named barrier.
__device__ __forceinline__ void wait_for_queries(int barrier) {
  commit_copies();
  wait_copies<0>();
  fence_async_proxy();
  named_barrier_sync(barrier, kComputeThreads);
}

// One head of a sequence's keys or values.
class KeySource {
 public:
  __device__ __forceinline__ KeySource(const View& view, const Piece& keys, int32_t head)
      : start_(lane_start(view, view.offset(keys.batch, keys.first_row, head))),
        stride_(static_cast<uint32_t>(view.token_stride) * kElementBytes),
        last_row_(keys.rows - 1) {
    asm("" : "+l"(start_));  // Keeps the sum whole.
  }

  __device__ __forceinline__ void gather(KeyPanels& to, int32_t block) const {
#pragma unroll
    for (int key = 0; key < kSparseBlockKeys; ++key) {
      const uint32_t row = min(block * kSparseBlockKeys + key, last_row_);
      // The swizzle repeats after 8 rows.
      copy_row(to, lane_place(copied_row(key % 2)) + key / 2 * 8 * kLineBytes,
               start_ + uint64_t{row} * stride_);
    }
  }

 private:
  const char* start_;
  uint32_t stride_;
  int32_t last_row_;
};

// Arrives once all the copies that this thread has started have landed, and does not wait for that.
// As in CUTLASS, no proxy fence comes between this barrier and wgmma.
__device__ __forceinline__ void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address())
               : "memory");
}

// Buffers that the loading warpgroup fills with keys or values, for all computing warps.
template <int kStages>
struct KeyPipeline {
  KeyPanels panels[kStages];
  Barrier full[kStages];
  Barrier empty[kStages];

  __device__ __forceinline__ void initialize() {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].initialize(kGroupThreads);
      empty[stage].initialize(kGroups * kGroupWarps);
    }
  }
  __device__ __forceinline__ void fill(PipelineState<kStages>& pipe_state, const KeySource& source,
                                       int32_t item) {
    empty[pipe_state.stage].wait(pipe_state.parity ^ 1);
    source.gather(panels[pipe_state.stage], item);
    arrive_after_copies(full[pipe_state.stage]);
    pipe_state.advance();
  }
  __device__ __forceinline__ void wait(PipelineState<kStages> pipe_state) {
    full[pipe_state.stage].wait(pipe_state.parity);
  }
  // A warp that speaks for `groups` computing warpgroups has finished with a buffer.
  __device__ __forceinline__ void release(PipelineState<kStages> pipe_state, uint32_t groups = 1) {
    if (lane_index() != 0) return;
    asm volatile(
        "mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(empty[pipe_state.stage].address()),
        "r"(groups)
        : "memory");
  }
};

// The first warpgroup loads with `kLoadRegisters` a thread, and the others share the rest.
template <int kLoadRegisters, int kStages, class Load, class Compute>
__device__ __forceinline__ void load_or_compute(KeyPipeline<kStages>& pipeline, Load load,
                                                Compute compute) {
  constexpr int kRegisters = 504;  // For one thread of each warpgroup.
  if (threadIdx.x == 0) pipeline.initialize();
  __syncthreads();
  const int group = group_index();
  if (group == 0) {
    shrink_registers<kLoadRegisters>();
    load();
  } else {
    grow_registers<(kRegisters - kLoadRegisters) / kGroups>();
    compute(group - 1);
  }
}

}  // namespace seamcheck::optimized::cuda::hopper::sparse
