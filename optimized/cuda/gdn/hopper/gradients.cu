// All the tokens' gradients, in one pass over what the scans left. A block stays on its
// multiprocessor and takes one chunk and key head after another, so its copies never pause.
// In its first warpgroup, one thread loads and three warps help. The other two are the sides.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/hopper/gradient_side.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

constexpr int kThreads = (1 + kSides) * kGroupThreads;
constexpr int kHelpers = kHelperWarps * kWarpSize;
constexpr int kLoaderRegisters = 40;
constexpr int kSideRegisters = 232;

template <class T>
struct GradientWork {
  CUtensorMap q, k, d_o;
  Job<T> job;
};

template <class T>
__device__ __forceinline__ void load_values(const GradientWork<T>& work, GradientMemory& memory,
                                            const Chunk& chunk, int32_t head, int slice,
                                            uint32_t step) {
  const Job<T>& job = work.job;
  auto& values = memory.values[step % GradientMemory::kStages];
  Barrier& done = memory.values_ready.fill(step, sizeof values + sizeof(Gates));
  const auto copy = [&](auto& to, const auto& from) { copy_bytes(&to, &from, sizeof to, done); };
  copy(memory.gates[step % GradientMemory::kStages], job.gates(chunk.number, head));
  copy_panel(shared_address(&values.left[0]), work.d_o, slice * kSlice, corner_of(chunk, head),
             done);
  copy(values.left[1], job.scans[kBackward].solved(chunk.number, head, slice));
  copy(values.r, job.scans[kForward].solved(chunk.number, head, slice));
  for (const Direction way : {kForward, kBackward}) {
    copy(values.states[way], job.scans[way].states(chunk.number, head, slice * kSlices));
  }
}

template <class T>
__device__ __forceinline__ void load(const GradientWork<T>& work, GradientMemory& memory) {
  const Job<T>& job = work.job;
  const int32_t steps = job.group * kSlices;
  uint32_t iteration = 0;
  const auto assign = [&](const Assignment& assignment, uint32_t bytes) -> Barrier& {
    memory.keys_ready.wait_for_room(iteration);
    memory.assignment = assignment;
    return memory.keys_ready.fill(iteration, bytes);
  };
#pragma unroll 1
  for (int32_t number = blockIdx.x; number < job.chunks * job.key_heads; number += gridDim.x) {
    const Chunk chunk = job.chunk(number / job.key_heads);
    const int32_t key_head = number % job.key_heads;
    if (chunk.rows() <= 0) continue;
#pragma unroll 1
    for (int32_t i = 0; i < steps; ++i) {
      load_values(work, memory, chunk, key_head * job.group + i / kSlices, i % kSlices,
                  iteration * steps + i);
      // The keys' buffer is the last to come free.
      if (i + 1 != min(steps, GradientMemory::kStages)) continue;
      Barrier& done = assign({chunk, key_head}, sizeof memory.keys);
      memory.keys[0].load(work.q, corner_of(chunk, key_head), done);
      memory.keys[1].load(work.k, corner_of(chunk, key_head), done);
    }
    ++iteration;
  }
  assign({}, 0);
}

// The helpers' part of the sum of S * dS.
template <class T>
__device__ __forceinline__ float overlap_of_states(const GradientMemory::Values& values,
                                                   int helper) {
  float sums[2] = {};
#pragma unroll 2
  for (int vector = helper; vector < kSlices * kVectorsPerPanel; vector += kHelpers) {
    float state[8], d_state[8];
    load_vector<T>(state, values.states[kForward], vector);
    load_vector<T>(d_state, values.states[kBackward], vector);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i % 2] += state[i] * d_state[i];
  }
  return sums[0] + sums[1];
}

// dv = beta w, for one slice.
template <class T>
__device__ __forceinline__ void store_dv(T* first_row, int64_t stride, int skipped,
                                         const SliceTile& w, const Gates& gates, int helper) {
#pragma unroll 2
  for (int vector = skipped * kVectorsPerLine + helper; vector < kVectorsPerPanel;
       vector += kHelpers) {
    const int row = vector / kVectorsPerLine;
    const float beta = gates.beta[place_of(row)];
    float values[8];
    load_vector<T>(values, w, vector);
#pragma unroll
    for (float& value : values) value = value * undo_gain<T>(gates, kBackward) * beta;
    store_8(first_row + (row - skipped) * stride + column_of_vector(vector), values);
  }
}

// The work that needs no product.
template <class T>
__device__ __forceinline__ void help(const Job<T>& job, GradientMemory& memory,
                                     uint32_t iteration) {
  const int helper = threadIdx.x - kWarpSize;
  const Chunk& chunk = memory.assignment.chunk;
#pragma unroll 1
  for (int32_t i = 0; i < job.group; ++i) {
    const uint32_t head_iteration = iteration * job.group + i;
    float through = 0;
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint32_t step = head_iteration * kSlices + slice;
      const auto& values = memory.values[step % GradientMemory::kStages];
      const Gates& gates = memory.gates[step % GradientMemory::kStages];
      memory.values_ready.wait_until_full(step);
      through += overlap_of_states<T>(values, helper) *
                 (undo_gain<T>(gates, kForward) * undo_gain<T>(gates, kBackward)) *
                 gates.whole_decay();
      T* dv = chunk.at<T>(job.dv, 0, memory.assignment.key_head * job.group + i);
      store_dv(dv + slice * kSlice, job.dv.token_stride, skipped_rows(chunk), values.left[1], gates,
               helper);
      memory.values_ready.release(step);
    }
    through = sum_over_lanes(through);
    if (lane_index() == 0) memory.paths[head_iteration % 2].through[helper / kWarpSize] = through;
    sync_after_head();
  }
  memory.keys_ready.release(iteration);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    gradients(const __grid_constant__ GradientWork<T> work) {
  auto& memory = shared_as<GradientMemory>();
  if (threadIdx.x == 0) {
    memory.values_ready.initialize(1, kWorkThreads);
    memory.keys_ready.initialize(1, kWorkThreads);
  }
  fence_async_proxy();
  __syncthreads();
  const auto for_each_work_tile = [&](auto body) {
#pragma unroll 1
    for (uint32_t iteration = 0;; ++iteration) {
      memory.keys_ready.wait_until_full(iteration);
      if (__shfl_sync(kAllLanes, memory.assignment.chunk.rows(), 0) == 0) break;
      body(iteration);
    }
  };
  const int side = group_index() - 1;
  if (side >= 0) {
    grow_registers<kSideRegisters>();
    for_each_work_tile(
        [&](uint32_t iteration) { GradientSide<T>(work.job, memory, side).run(iteration); });
  } else {
    shrink_registers<kLoaderRegisters>();
    if (group_warp() > 0) {
      for_each_work_tile([&](uint32_t iteration) { help(work.job, memory, iteration); });
    } else if (threadIdx.x == 0) {
      load(work, memory);
    }
  }
}

}  // namespace

template <class T>
void differentiate(const Job<T>& job, Context& context) {
  if (context.sizing()) return;
  static_assert(sizeof(GradientMemory) <= kSharedBytes);
  const GradientWork<T> work{map_panels(job.q, kChunk), map_panels(job.k, kChunk),
                             map_panels(job.d_o, kChunk), job};
  const int64_t blocks =
      std::min<int64_t>(int64_t{job.chunks} * job.key_heads, multiprocessor_count());
  launch(gradients<T>, {blocks, kThreads, sizeof(GradientMemory)}, context, work);
}

template void differentiate(const Job<bf16>&, Context&);
template void differentiate(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
