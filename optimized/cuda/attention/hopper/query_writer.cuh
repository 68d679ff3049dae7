// The thread that adds one warpgroup's halves of dq to their sums, so that the warpgroup waits
// neither for L2 nor for other blocks.
//
// In each step it fills in a QueryTarget and arrives at `ready`. The warpgroup then stages its half
// in shared memory, and arrives at `done`. For the last job it is the sums that are staged, and the
// warpgroup stores dq. Without a staging buffer the warpgroup goes to the sums itself, and the
// writer only keeps the order.
#pragma once

#include "optimized/cuda/attention/hopper/backward.cuh"

namespace seamcheck::optimized::cuda::hopper {

template <class Memory>
class QueryWriter {
 public:
  __device__ __forceinline__ QueryWriter(const BackwardWork& work, Memory& memory, int group)
      : work_(work), memory_(memory), group_(group) {}

  __device__ __forceinline__ void run() {
    for (PipelineState<1> pipe_state;; pipe_state.advance()) {
      const Job& job = memory_.queue.wait(pipe_state);
      if (job.steps == Job::kNone) break;
      earlier_jobs_ = work_.schedule.tiles - 1 - job.tile;
      memory_.queue.pipeline.empty[0].arrive();
#pragma unroll 1
      for (int32_t step = 0; step < job.steps; ++step) {
#pragma unroll 1
        for (int32_t head = 0; head < job.heads; ++head) write(job, step, job.other.head + head);
      }
      if constexpr (kStaged) wait_until_bulk_read();
      release_held();
    }
  }

 private:
  static constexpr bool kStaged = Memory::kStagesQueries;
  static constexpr uint32_t kBytes = Memory::kHalfQuads * sizeof(float4);

  __device__ __forceinline__ void write(const Job& job, int32_t step, int32_t head) {
    const bool ordered = memory_.ordered;
    const SumPosition position{ordered && step < job.first_until, ordered && step >= job.last_from};
    const int64_t index = work_.dq.sums.index(head, job.other_tile + step);
    QueryTarget& target = memory_.targets[group_];
    target.corner = {job.other.row - step * Memory::kQueries + Memory::half_row(group_),
                     job.other.first_token, head, job.other.batch};
    float4* sums = work_.dq.sums.at(index, Memory::half_row(group_), Memory::half_column(group_));
    target.sums = sums;
    target.position = position;

    const bool waits = ordered && !position.first;
    const bool ready_at_once = !waits || (kStaged && !position.last);
    // Only now, so that the slow reads of shared memory above ran beside the last copy.
    if constexpr (kStaged) wait_until_bulk_read();
    if (ready_at_once) target.ready.arrive();
    // A first look runs beside that copy too, and shares the fence that follows it.
    const auto semaphore = [&] { return work_.query_semaphores + index * kGroups + group_; };
    const bool looks = kStaged && held_ != nullptr;
    const bool waits_on = waits && !(looks && semaphore()->acquire() >= earlier_jobs_);
    release_held();
    if (waits_on) {
      semaphore()->wait_for_at_least(earlier_jobs_);
      if constexpr (kStaged) fence_async_proxy_global();
    }
    if (!ready_at_once) {
      target.ready.arrive_expecting(kStaged ? kBytes : 0);
      if constexpr (kStaged) copy_bytes(memory_.staged[group_], sums, kBytes, target.ready);
    }
    target.done.wait(parity_);
    parity_ ^= 1;
    if (position.last || (!ordered && !Memory::kStagesUnordered)) return;
    if constexpr (kStaged) {
      fence_async_proxy();  // For the warpgroup, which would have to wait for its stores.
      if (position.first) {
        start_bulk_store(sums, memory_.staged[group_], kBytes);
      } else {
        start_bulk_add(sums, memory_.staged[group_], kBytes);
      }
    }
    if (ordered) held_ = semaphore();
  }

  // Lets the next job add where this one added last.
  __device__ __forceinline__ void release_held() {
    if (held_ == nullptr) return;
    if constexpr (kStaged) {
      wait_until_bulk_written();
      fence_async_proxy_global();
    }
    held_->release(earlier_jobs_ + 1);
    held_ = nullptr;
  }

  const BackwardWork& work_;
  Memory& memory_;
  const int group_;
  uint32_t parity_ = 0;
  // A semaphore holds the count of jobs up to the latest that has added, in the order of taking.
  int32_t earlier_jobs_ = 0;
  Semaphore* held_ = nullptr;
};

}  // namespace seamcheck::optimized::cuda::hopper
