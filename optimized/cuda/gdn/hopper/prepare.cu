// All that a chunk needs and that does not depend on the state. A block takes a chunk and key head,
// and finds the norms, K K^T and K Q^T. Then each warp takes a value head (solver.cuh), so
// a group of more than four has several blocks.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/gates.cuh"
#include "optimized/cuda/gdn/hopper/solver.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {
namespace {

constexpr int kBlocksAtOnce = 4;

using Keys = Panels<2 * kChunk, kDim>;  // K above Q, so that one product takes both.

struct PrepareMemory {
  union {
    Keys keys;
    struct {
      BlockRow leaving[kGroupWarps];
      Overlaps overlaps;
      SolverMemory solvers[kGroupWarps];
    } later;
  };
  Gates gates[kGroupWarps];
  InverseNorms inverse_norms;
  Barrier keys_ready;
};

template <class T>
struct PrepareWork {
  CUtensorMap q, k;
  HomeMaps homes;  // For a BlockRow.
  Job<T> job;
  int32_t chunks_ahead;  // For prefetch_keys().
};

// As job.chunk(), but the lanes search together: a block can do nothing before it.
template <class T>
__device__ __forceinline__ Chunk find_chunk(const Job<T>& job, int32_t number) {
  const Piece* pieces = job.pieces.device;
  int32_t first = 0;
#pragma unroll 1
  for (uint32_t stride = kPiecesPerBatch / kWarpSize; stride > 0; stride /= kWarpSize) {
    if (stride >= job.pieces.count) continue;
    const int32_t index = first + lane_index() * stride;
    const bool reached =
        index < job.pieces.count && first_tile(pieces[index], index, kChunk) <= number;
    first += (__popc(__ballot_sync(kAllLanes, reached)) - 1) * stride;
  }
  static_assert(kPiecesPerBatch == kWarpSize * kWarpSize);
  return {pieces[first], number, (number - first_tile(pieces[first], first, kChunk)) * kChunk};
}

struct Assignment {
  Chunk chunk;
  int32_t key_head, first_member;

  template <class T>
  SEAMCHECK_HOST_DEVICE static uint32_t per_chunk(const Job<T>& job) {
    return job.key_heads * ceil_div(job.group, kGroupWarps);
  }
  template <class T>
  __device__ __forceinline__ Assignment(const Job<T>& job, uint32_t block)
      : chunk(find_chunk(job, block / per_chunk(job))),
        key_head(block % per_chunk(job) % job.key_heads),
        first_member(block % per_chunk(job) / job.key_heads * kGroupWarps) {}
};

template <class T>
__device__ __forceinline__ void copy_keys(const PrepareWork<T>& work, PrepareMemory& memory,
                                          Corner corner) {
  memory.keys_ready.initialize(1);
  fence_async_proxy();
  memory.keys_ready.arrive_expecting(sizeof(Keys));
  const bool has_queries = work.job.given[0].present();
#pragma unroll
  for (int column = 0; column < kDim; column += kPanelColumns) {
    const uint32_t panel = shared_address(&memory.keys) + Keys::offset(0, column);
    copy_panel(panel, work.k, column, corner, memory.keys_ready);
    copy_panel(panel + Keys::offset(kChunk, 0), has_queries ? work.q : work.k, column,
               has_queries ? corner : corner_of_zeros(), memory.keys_ready);
  }
}

// The first warp that has no value head asks the keys of a block that will soon start into L2.
template <class T>
__device__ __forceinline__ void prefetch_keys(const PrepareWork<T>& work, int32_t own_chunk,
                                              int32_t key_head) {
  const int32_t number = own_chunk + work.chunks_ahead;
  if (number >= work.job.chunks) return;
  const Chunk chunk = find_chunk(work.job, number);
  if (__all_sync(kAllLanes, chunk.rows() <= 0)) return;
  if (elect_one_lane()) {
    KeyTile::prefetch(work.k, corner_of(chunk, key_head));
    if (work.job.given[0].present()) KeyTile::prefetch(work.q, corner_of(chunk, key_head));
  }
  __syncwarp();
}

// g and beta of four value heads, which lie side by side in memory. The whole block takes part.
class GivenGates {
 public:
  template <class T>
  __device__ __forceinline__ GivenGates(const Job<T>& job, const Chunk& chunk, int32_t key_head,
                                        int32_t first_member) {
    const int32_t member = first_member + threadIdx.x % kGroupWarps;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = token(i) - skipped_rows(chunk);
      if (row < 0 || member >= job.group) continue;
      g_[i] = *chunk.at<float>(job.g, row, key_head * job.group + member);
      beta_[i] = *chunk.at<float>(job.beta, row, key_head * job.group + member);
    }
  }

  // g takes the place of `entry`.
  __device__ __forceinline__ void store(Gates (&gates)[kGroupWarps]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates[threadIdx.x % kGroupWarps].entry[place_of(token(i))] = g_[i];
      gates[threadIdx.x % kGroupWarps].beta[place_of(token(i))] = beta_[i];
    }
  }

 private:
  // A warp's tokens have their places in different banks.
  __device__ static int token(int i) {
    return 32 * i + lane_index() / 8 * 8 + 2 * warp_index() + lane_index() / 4 % 2;
  }

  float g_[2] = {}, beta_[2] = {};
};

// One warp. The logs go out only for the gradients, and the gains come later.
template <class T>
__device__ __forceinline__ void finish_gates(const Job<T>& job, Gates& gates, Gates& copy) {
  const int place = place_of(2 * lane_index());
  sum_gates({gates.entry[place], gates.entry[place + 1]}, place, gates);
  const auto send = [&](float(&to)[kChunk], const float(&from)[kChunk]) {
    reinterpret_cast<float2&>(to[place]) = reinterpret_cast<const float2&>(from[place]);
  };
  send(copy.entry, gates.entry);
  send(copy.exit, gates.exit);
  send(copy.beta, gates.beta);
  if (job.dq.present()) {
    send(copy.log_high, gates.log_high);
    send(copy.log_low, gates.log_low);
  }
  __syncwarp();
}

// A thread takes a row. In fp16 it leaves a unit vector.
template <class T>
__device__ __forceinline__ float inverse_norm(Keys& keys) {
  const auto vector = [&](int i) {
    const int column = (i ^ threadIdx.x % kVectorsPerLine) * 8;
    return reinterpret_cast<T*>(keys.bytes + Keys::offset(threadIdx.x, column));
  };
  float squares[2] = {};
#pragma unroll 8
  for (int i = 0; i < kDim / 8; ++i) {
    float values[8];
    load_8(values, vector(i));
#pragma unroll
    for (int e = 0; e < 8; ++e) squares[e % 2] += values[e] * values[e];
  }
  const float inverse = rsqrtf(squares[0] + squares[1] + kNormEpsilon);
  if constexpr (!kFolds<T>) {
#pragma unroll 4
    for (int i = 0; i < kDim / 8; ++i) {
      float values[8];
      load_8(values, vector(i));
#pragma unroll
      for (float& value : values) value *= inverse;
      store_8(vector(i), values);
    }
    fence_async_proxy();
  }
  return inverse;
}

template <class T>
__device__ __forceinline__ void store_units(const Job<T>& job, const Chunk& chunk, int32_t key_head,
                                            const Keys& keys) {
#pragma unroll 4
  for (int vector = threadIdx.x; vector < sizeof keys / sizeof(uint4); vector += kGroupThreads) {
    const int line = vector / kVectorsPerLine;
    const int row = line % kChunk - skipped_rows(chunk);
    const bool is_query = line / kChunk % 2 == 1;
    if (row < 0 || (is_query && !job.given[0].present())) continue;
    T* to = chunk.at<T>(is_query ? job.q : job.k, row, key_head) + line / (2 * kChunk) * kSlice;
    *reinterpret_cast<uint4*>(to + column_of_vector(vector)) =
        reinterpret_cast<const uint4*>(keys.bytes)[vector];
  }
}

template <class T>
__device__ __forceinline__ void find_overlaps(const Job<T>& job, PrepareMemory& memory) {
  float products[2 * kSums];
  start_row_products<T>(products, memory.keys, 0, memory.keys);
  wait_for_products<0>(products);
  __syncthreads();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    if (block < warp_index()) continue;
    Accumulator with_k, with_q;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      with_k[e] = products[8 * block + e];
      with_q[e] = products[kSums + 8 * block + e];
    }
    if (kFolds<T> && job.l2norm) {
      const InverseNorms& norms = memory.inverse_norms;
      const ByRow by_row(norms.k);
      const ByColumn<1> k(norms.k, block), q(norms.q, block);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        with_k[e] = with_k[e] * by_row[e] * k[e];
        with_q[e] = with_q[e] * by_row[e] * q[e];
      }
    }
    memory.later.overlaps.put(0, warp_index(), block, with_k);
    memory.later.overlaps.put(1, warp_index(), block, with_q);
  }
}

template <class T>
__global__ void __launch_bounds__(kGroupThreads, kBlocksAtOnce)
    prepare_chunk(const __grid_constant__ PrepareWork<T> work) {
  auto& memory = shared_as<PrepareMemory>();
  const Job<T>& job = work.job;
  if (blockIdx.x == 0 && threadIdx.x < kGoals) job.taken_tasks[threadIdx.x] = 0;
  const auto [chunk, key_head, first_member] = Assignment(job, blockIdx.x);
  if (__all_sync(kAllLanes, chunk.rows() <= 0)) {
    if (first_member + group_warp() == job.group) prefetch_keys(work, chunk.number, key_head);
    return;
  }
  if (threadIdx.x == 0) copy_keys(work, memory, corner_of(chunk, key_head));

  const GivenGates given(job, chunk, key_head, first_member);
  __syncthreads();
  memory.keys_ready.wait(0);

  const float inverse = job.l2norm ? inverse_norm<T>(memory.keys) : 1.0F;
  const auto note = [&](InverseNorms& norms) {
    (threadIdx.x < kChunk ? norms.k : norms.q)[place_of(threadIdx.x % kChunk)] = inverse;
  };
  note(memory.inverse_norms);
  if (first_member == 0 && job.inverse_norms) note(job.inverse_norms(chunk.number, key_head));
  if (!kFolds<T> && job.l2norm) {
    __syncthreads();
    if (first_member == 0) store_units(job, chunk, key_head, memory.keys);
  }
  find_overlaps(job, memory);
  given.store(memory.gates);
  __syncthreads();

  // The blocks start at different warps, so that a small group does not idle the same scheduler.
  const int turn = __shfl_sync(kAllLanes, (warp_index() + blockIdx.x) % kGroupWarps, 0);

  const int32_t member = first_member + turn;
  if (member >= job.group) {
    if (member == job.group) prefetch_keys(work, chunk.number, key_head);
    return;
  }
  Gates& gates = memory.gates[turn];
  finish_gates(job, gates, job.gates(chunk.number, key_head * job.group + member));
  Solver<T>(job, work.homes, chunk, key_head, member, memory.later.overlaps, gates,
            memory.later.solvers[turn], memory.later.leaving[turn])
      .run();
}

}  // namespace

template <class T>
void prepare(const Job<T>& job, Context& context) {
  if (context.sizing()) return;
  static_assert(kBlocksAtOnce * (sizeof(PrepareMemory) + 1024) <= kSharedBytes + 1024);
  const uint32_t per_chunk = Assignment::per_chunk(job);
  // Half of the blocks that run at once.
  const int32_t chunks_ahead =
      ceil_div(multiprocessor_count() * kBlocksAtOnce / 2, static_cast<int32_t>(per_chunk));
  launch(prepare_chunk<T>, {int64_t{job.chunks} * per_chunk, kGroupThreads, sizeof(PrepareMemory)},
         context,
         PrepareWork<T>{map_chunks(job.given[0]), map_chunks(job.given[1]), HomeMaps(job.homes, 16),
                        job, chunks_ahead});
}

template void prepare(const Job<bf16>&, Context&);
template void prepare(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn::fused
