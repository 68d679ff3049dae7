// The warps of a scan's block that bring each step's operands in, and send its results out.
#pragma once

#include "optimized/cuda/gdn/hopper/scan_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

struct ScanPass {
  Direction direction;
  Role role;
};

template <class T>
struct ScanWork {
  CUtensorMap q, k, o;
  CUtensorMap sources[2];  // By Direction.
  HomeMaps homes;
  Job<T> job;
  Goal goal;
  bool keeps;  // Whether the states go out, with r or w.
  int32_t multiprocessors;
  int32_t pass_count;
  ScanPass passes[3];  // Each runs over every segment and head.
};

constexpr int kSplitters = 2 * kWarpSize;

template <class T, bool kOutputs>
class ScanHelpers {
 public:
  using Memory = ScanMemory<kOutputs>;

  __device__ __forceinline__ ScanHelpers(const ScanWork<T>& work, Memory& memory, int recurrences)
      : work_(work), job_(work.job), memory_(memory), recurrences_(recurrences) {}

  // One thread takes the block's tasks, the longest first.
  __device__ __forceinline__ void list_tasks() const {
    uint32_t* taken = job_.taken_tasks + static_cast<int>(work_.goal);
    uint32_t index = blockIdx.x;
#pragma unroll 1
    for (uint32_t number = 0; post(index, number); ++number) {
      memory_.wants_task.wait(number % 2);
      index = gridDim.x + atomicAdd(taken, 1);
    }
  }

  // One thread. It runs furthest ahead.
  __device__ __forceinline__ void copy_inputs() {
    memory_.tasks.template for_each<false>([&](const ListedTask& listed, uint32_t /*number*/) {
      const ListedTask task = listed;
      const bool needs_queries = kOutputs || task.direction == kBackward;
      const bool has_values = task.role != Role::factor && job_.source(task.direction).present();
      if (task.chunks < kStepsOfNotice) memory_.wants_task.arrive();
#pragma unroll 1
      for (int32_t i = 0; i < task.chunks; ++i, ++step_) {
        if (task.chunks - i == kStepsOfNotice) memory_.wants_task.arrive();
        const Chunk chunk = task.chunk_at(job_, task.direction, i);
        auto& inputs = memory_.inputs[step_ % Memory::kStages];
        Barrier& done = memory_.copied.fill(
            step_, sizeof(SliceTile) + (needs_queries ? 2 : 1) * sizeof(KeyTile));
        inputs.inverse.load(work_.homes.maps[task.home.home], task.home.corner(chunk), done);
        inputs.k.load(work_.k, corner_of(chunk, task.key_head), done);
        if (needs_queries) inputs.q.load(work_.q, corner_of(chunk, task.key_head), done);

        Barrier& values_done = memory_.values_ready.fill(step_, recurrences_ * sizeof(SliceTile));
#pragma unroll 1
        for (int recurrence = 0; recurrence < recurrences_; ++recurrence) {
          copy_panel(shared_address(&memory_.values[recurrence][step_ % Memory::kValueStages]),
                     has_values ? work_.sources[task.direction] : work_.k,
                     (task.slice + recurrence) * kSlice,
                     has_values ? corner_of(chunk, task.head) : corner_of_zeros(), values_done);
        }
      }
    });
  }

  // Two warps take turns, two tokens to a lane.
  __device__ __forceinline__ void find_factors(uint32_t turn) {
    for_each_step<true>([&](const ListedTask& task, int32_t i) {
      if (step_ % 2 != turn) return;
      const int32_t number = task.chunk_at(job_, task.direction, i).number;
      const Gates& gates = job_.gates(number, task.head);
      const auto own = [](const float* by_token) {
        const float2 pair = __ldg(reinterpret_cast<const float2*>(by_token) + lane_index());
        return TwoTokens{{pair.x, pair.y}};
      };
      const TwoTokens entry = own(gates.entry), exit = own(gates.exit), beta = own(gates.beta);
      TwoTokens q{{1, 1}}, k{{1, 1}};
      if (kFolds<T> && job_.l2norm) {
        const InverseNorms& norms = job_.inverse_norms(number, task.key_head);
        q = own(norms.q);
        k = own(norms.k);
      }
      const float gain = gates.gain<T>(task.direction);
      const bool keeps_state = !kOutputs && work_.keeps && task.kept_place(job_, i) != kNotKept;
      memory_.copied.wait_for_room(step_);
      auto& factors = memory_.factors[step_ % Memory::kStages];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int place = 2 * lane_index() + e;
        const float at_entry = entry[e] * (kFolds<T> ? k[e] : 1.0F);
        const float at_exit = exit[e] * (kFolds<T> ? k[e] : 1.0F);
        const bool is_forward = task.direction == kForward;
        factors.through_k[place] = is_forward ? at_entry : at_exit * applied_part<T>(beta[e]);
        factors.through_q[place] = entry[e] * (kFolds<T> ? q[e] * job_.scale : 1.0F);
        factors.shares[place] =
            is_forward ? at_exit * beta[e] : -at_entry * remaining_part<T>(beta[e]);
        if constexpr (kOutputs && !kFolds<T>) factors.beta[place] = beta[e];
      }
      if (lane_index() == kWarpSize - 1) {
        factors.whole_decay = entry[1];
        factors.gain = gain;
        factors.keeps_state = keeps_state;
      }
      memory_.ready[step_ % Memory::kStages].arrive();
    });
  }

  // Moves P^T out of the inverse's tile, and leaves ones on the diagonal. Eight threads take a
  // block of 8 x 8 on the diagonal, and three or four above it.
  __device__ __forceinline__ void split_tiles() {
    for_each_step<true>([&](const ListedTask& /*task*/, int32_t /*i*/) {
      const uint32_t thread = fresh_thread_index();
      const int row = thread % 8;
      const int own = thread / 8;
      const auto vector = [&](int distance) {
        const int other = (own + distance) % 8;
        return (min(own, other) * 8 + row) * kVectorsPerLine + (max(own, other) ^ row);
      };
      auto& inputs = memory_.inputs[step_ % Memory::kStages];
      auto* inverse = reinterpret_cast<uint4*>(&inputs.inverse);
      auto* scores = reinterpret_cast<uint4*>(&inputs.scores);
      memory_.copied.wait_until_full(step_);
      uint4 vectors[5];
#pragma unroll
      for (int distance = 0; distance < 5; ++distance) {
        if (distance < 4 || own < 4) vectors[distance] = inverse[vector(distance)];
      }
#pragma unroll
      for (int distance = 1; distance < 5; ++distance) {
        if (distance == 4 && own >= 4) continue;
        scores[vector(distance)] = vectors[distance];
        inverse[vector(distance)] = {};
      }
      uint32_t below[4], above[4];
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint32_t bits = reinterpret_cast<const uint32_t*>(vectors)[word];
        const uint32_t mask = first_elements(row - 2 * word);
        below[word] = (bits & mask) | (pack<T>(1, 1) & first_elements(row + 1 - 2 * word) & ~mask);
        above[word] = bits & ~mask;
      }
      inverse[vector(0)] = bits_as<uint4>(below);
      scores[vector(0)] = bits_as<uint4>(above);
      fence_async_proxy();
      memory_.values_ready.wait_until_full(step_);
      memory_.ready[step_ % Memory::kStages].arrive();
    });
  }

  // Sends o, or the states and r or w. A whole warp calls, as it stores a short chunk's rows
  // itself.
  __device__ __forceinline__ void send_results(int recurrence) {
    uint32_t kept = 0;
    for_each_step<true>([&](const ListedTask& task, int32_t i) {
      const bool sends = kOutputs || work_.keeps;
      if (!kOutputs && sends) send_state(task, task.kept_place(job_, i), recurrence, kept);
      const Chunk chunk = task.chunk_at(job_, task.direction, i);
      const HomeOfHead& place = task.home;
      const Corner corner = kOutputs ? corner_of(chunk, task.head) : place.corner(chunk);
      const int column = (task.slice + recurrence) * kSlice;
      const uint32_t stage = step_ % Memory::kValueStages;
      const SliceTile& tile = memory_.values[recurrence][stage];
      memory_.results_ready[recurrence][stage].wait(step_ / Memory::kValueStages % 2);
      if (sends && corner.row < 0) {
        store_last_rows<T, 4>(kOutputs ? job_.o : job_.homes[place.home], column, corner, tile);
      } else if (sends && lane_index() == 0) {
        fence_async_proxy();
        store_tile(kOutputs ? work_.o : work_.homes.maps[place.home], column, corner, tile);
        wait_until_bulk_read();
      }
      if (!sends || corner.row < 0) fence_async_proxy();
      __syncwarp();
      memory_.values_ready.release(step_);
    });
  }

 private:
  // The next task is taken only so long before it is needed, lest one block hoard tasks.
  static constexpr int kStepsOfNotice = 4;

  struct TwoTokens {
    float values[2];
    __device__ float operator[](int e) const { return values[e]; }
  };

  template <bool kWholeWarp, class Body>
  __device__ __forceinline__ void for_each_step(Body body) {
    memory_.tasks.template for_each<kWholeWarp>([&](const ListedTask& listed, uint32_t /*number*/) {
      const ListedTask task = listed;
#pragma unroll 1
      for (int32_t i = 0; i < task.chunks; ++i, ++step_) body(task, i);
    });
  }

  // Returns whether there was such a task.
  __device__ __forceinline__ bool post(uint32_t index, uint32_t number) const {
    const uint32_t tasks_per_pass = kSlices / recurrences_ * job_.value_heads;
    const uint32_t place = index / tasks_per_pass;
    const int32_t turn = place / work_.pass_count;
    ListedTask& listed = memory_.tasks[number];
    memory_.tasks.wait_for_room(number);
    const bool is_end = turn >= job_.segments().busy;
    listed.is_mark = is_end;
    if (!is_end) {
      const ScanPass pass = work_.passes[place % work_.pass_count];
      const uint32_t segment = job_.schedule ? job_.schedule->longest_first[turn] : turn;
      const uint32_t first = segment * job_.value_heads * kSlices;
      ScanTask task(job_, pass.direction, pass.role, first + index % tasks_per_pass * recurrences_);
      if (task.is_idle) task.chunks = 0;
      const int32_t key_head = task.head / job_.group;
      listed = {task,
                pass.direction,
                false,
                key_head,
                {job_, pass.direction, key_head, task.head % job_.group},
                task.starting_state(job_, pass.direction),
                task.ending_state(job_, pass.direction)};
    }
    memory_.tasks.full(number).arrive();
    return !is_end;
  }

  __device__ __forceinline__ void send_state(const ListedTask& task, int32_t place, int recurrence,
                                             uint32_t& kept) const {
    if (place != kNotKept && lane_index() == 0) {
      memory_.states_ready[recurrence].wait_until_full(kept);
      fence_async_proxy();
      start_bulk_store(&job_.scans[task.direction].states(place, task.head, recurrence * kSlices),
                       &memory_.leaving_states[recurrence], sizeof(KeyTile));
      wait_until_bulk_read();
      memory_.states_ready[recurrence].release(kept++);
    }
    __syncwarp();
  }

  const ScanWork<T>& work_;
  const Job<T>& job_;
  Memory& memory_;
  const int recurrences_;
  uint32_t step_ = 0;  // Over all of the block's tasks.
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
