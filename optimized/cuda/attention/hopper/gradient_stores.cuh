// How a computing warpgroup of the backward kernel delivers its results.
#pragma once

#include "optimized/cuda/attention/hopper/backward.cuh"

namespace seamcheck::optimized::cuda::hopper {

template <class T, int kCount>
__device__ __forceinline__ void store_rows(const Gradient& gradient, Corner corner, int column,
                                           const float (&values)[kCount]) {
  constexpr int kLoads = 2;  // Few registers are free.
  const View& view = gradient.view;
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int32_t row = corner.row + row_in_group(slot);
    store_sums<T, kLoads>(view,
                          view.offset(corner.batch, corner.first_token + row, corner.head) + column,
                          row >= 0 ? view.dim - column : 0, values, slot, gradient.blend);
  }
}

// The warpgroup's side of query_writer.cuh, once the target is ready.
template <class T, class Memory, int kCount>
__device__ __forceinline__ void deliver_query_half(const Gradient& gradient, Memory& memory,
                                                   int group, float (&dq)[kCount]) {
  QueryTarget& target = memory.targets[group];
  const SumPosition position = target.position.uniform();
  if constexpr (!Memory::kStagesQueries) {
    accumulate(target.sums, dq, position);
  } else if (!Memory::kStagesUnordered && __all_sync(kAllLanes, !memory.ordered)) {
    accumulate(target.sums, dq, {false, false});
  } else if (!position.last) {
    for_each_quad(memory.staged[group], dq,
                  [](float4* quad, float* four) { *quad = quad_of(four); });
  } else if (!position.first) {
    for_each_quad(memory.staged[group], dq,
                  [](float4* quad, float* four) { add_quad(four, *quad); });
  }
  if (!position.last) return target.done.arrive();
  const Corner corner = target.corner;
  target.done.arrive();
  store_rows<T>(gradient, corner, Memory::half_column(group), dq);
}

// The jobs that share a tile of keys add to dk and dv in the order of their heads, warp by warp.
class KeyReduction {
 public:
  __device__ __forceinline__ KeyReduction(const BackwardWork& work, const Job& job, int first_row)
      : corner_{job.own.row + first_row, job.own.first_token, job.own.head, job.own.batch},
        first_row_(first_row),
        index_(work.dk.sums.index(job.own.head, job.tile)) {
    const int32_t earlier = job.other.head - job.own.head * work.schedule.group_size;
    heads_done_ = earlier + job.heads;
    position_ = SumPosition{earlier == 0 || job.steps == 0, heads_done_ == work.schedule.group_size}
                    .uniform();
    idle_ = __any_sync(kAllLanes, job.steps == 0) && !position_.last;
    semaphore_ = work.key_semaphores + index_ * kGroups * kGroupWarps + warp_index() - kGroupWarps;
    if (!position_.first && lane_index() == 0) semaphore_->wait_for_at_least(earlier);
    __syncwarp();
  }

  template <class T, int kCount>
  __device__ __forceinline__ void deliver(const Gradient& gradient, float (&values)[kCount]) const {
    if (idle_) return;
    accumulate(gradient.sums.at(index_, first_row_, 0), values, position_);
    if (position_.last) store_rows<T>(gradient, corner_, 0, values);
  }

  __device__ __forceinline__ void release() const {
    __syncwarp();
    if (!position_.last && !idle_ && lane_index() == 0) semaphore_->release(heads_done_);
  }

 private:
  Corner corner_;
  int first_row_;
  int64_t index_;
  int32_t heads_done_;
  SumPosition position_;
  bool idle_;
  Semaphore* semaphore_;
};

}  // namespace seamcheck::optimized::cuda::hopper
