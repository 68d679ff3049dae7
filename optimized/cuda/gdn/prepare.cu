// All that a chunk needs and that does not depend on the state: its gates, P and the two inverses.
//
// Both inverses come from N = L (I + beta L)^-1, as (I + L beta)^-1 = I - N beta and
// (I + beta L)^-1 = I - beta N, so nothing is divided by beta. N comes from forward substitution in
// fp32, a column to a thread. A series in powers of L would cancel badly when keys repeat.
#include "seamcheck/optimized/cuda/common/launch.cuh"
#include "seamcheck/optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kThreads = 2 * kWarpSize;
constexpr int kPitch = kChunk + 4;
// Its exponential is already 0 in fp32. The floor keeps differences finite.
constexpr float kLowestGate = -128;

template <class T>
struct Shared {
  union {
    T tiles[2][kChunk * kSlice];    // Slices of k and q.
    float matrix[kChunk * kPitch];  // L below the diagonal, and then N^T above it.
  };
  Gates gates;
};

// One warp, two tokens to a lane.
template <class T>
__device__ __forceinline__ void sum_gates(const Job<T>& job, const Chunk& chunk, int32_t head,
                                          Gates& gates) {
  const int first = 2 * lane_index();
  double logs[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool is_real = first + i < chunk.rows();
    const float g = is_real ? *chunk.at<float>(job.g, first + i, head) : 0.0F;
    logs[i] = double{g < kLowestGate ? kLowestGate : g} * kLog2E;
    gates.beta[first + i] = is_real ? *chunk.at<float>(job.beta, first + i, head) : 0.0F;
  }
  const double through_pair = running_sum_over_lanes(logs[0] + logs[1]);
  const double total = __shfl_sync(kAllLanes, through_pair, kWarpSize - 1);
  const double before_pair = __shfl_up_sync(kAllLanes, through_pair, 1);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const double log = i == 1 ? through_pair : logs[0] + (first > 0 ? before_pair : 0.0);
    const auto high = static_cast<float>(log);
    gates.log_high[first + i] = high;
    gates.log_low[first + i] = static_cast<float>(log - high);
    gates.entry[first + i] = fast_exp2(high);
    gates.exit[first + i] = fast_exp2(static_cast<float>(total - log));
  }
}

// A warp finds the first 32 columns of N, for the last kSize tokens.
template <int kSize>
__device__ __forceinline__ void substitute(float* whole_matrix, const Gates& gates) {
  constexpr int kFirst = kChunk - kSize;
  float* matrix = whole_matrix + kFirst * kPitch + kFirst;
  const int j = lane_index();
  float inverse[kSize];  // Column j of (I + beta L)^-1.
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    const float* row = matrix + i * kPitch;
    float sums[2] = {};
#pragma unroll
    for (int m = 0; m + 4 <= i; m += 4) {
      const float4 l = *reinterpret_cast<const float4*>(row + m);
      sums[0] = fmaf(l.z, inverse[m + 2], fmaf(l.x, inverse[m], sums[0]));
      sums[1] = fmaf(l.w, inverse[m + 3], fmaf(l.y, inverse[m + 1], sums[1]));
    }
    float n = sums[0] + sums[1];
    // Volatile, lest a wider load reach over the diagonal, where another thread writes.
    const volatile float* tail = row;
#pragma unroll
    for (int m = i / 4 * 4; m < i; ++m) n = fmaf(tail[m], inverse[m], n);
    inverse[i] = i == j ? 1.0F : -gates.beta[kFirst + i] * n;
    if (i > j) matrix[j * kPitch + i] = n;
  }
}

// Warp 0 finds L, and warp 1 finds P.
template <class T>
__device__ __forceinline__ void multiply_pairs(const Job<T>& job, const Chunk& chunk, int32_t head,
                                               Shared<T>& shared) {
  const Tile<T, kSlice> k{shared.tiles[0]};
  const Tile<T, kSlice> q{shared.tiles[1]};
  const Tile<T, kSlice> left{shared.tiles[warp_index()]};
  const bool has_work = warp_index() == 0 || job.scores;
  Accumulator products[Triangle<T>::kCount];
  for (int column = 0; column < job.key_dim; column += kSlice) {
    load_tile_async<kChunk, kThreads>(k, chunk.rows_of<T>(job.k, head / job.group, column));
    if (job.scores) {
      load_tile_async<kChunk, kThreads>(q, chunk.rows_of<T>(job.q, head / job.group, column));
    }
    commit_copies();
    if (column == 0 && warp_index() == 1) sum_gates(job, chunk, head, shared.gates);
    wait_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int depth = 0; has_work && depth < kSlice; depth += 16) {
      FragmentB right[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const FragmentA a = load_a_mk(left, 16 * i, depth);
        right[i] = load_b_nk(k, 16 * i, depth);
#pragma unroll
        for (int j = 0; j <= i; ++j)
          multiply_add<T>(products[Triangle<T>::index(i, j)], a, right[j]);
      }
    }
    __syncthreads();
  }
  if (!has_work) return;

#pragma unroll
  for (int block = 0; block < Triangle<T>::kCount; ++block) {
    const auto row = [=](int e) { return 16 * Triangle<T>::row_of(block) + Accumulator::row(e); };
    const auto column = [=](int e) {
      return 16 * Triangle<T>::column_of(block) + Accumulator::column(e);
    };
    const bool is_diagonal = Triangle<T>::row_of(block) == Triangle<T>::column_of(block);
    Accumulator& c = products[block];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      c[e] =
          is_diagonal && column(e) > row(e) ? 0.0F : c[e] * shared.gates.decay(column(e), row(e));
    }
    if (warp_index() == 1) {
      store_block(job.scores(chunk.number, head).blocks[block], to_operand<T>(c));
    } else {
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        *reinterpret_cast<float2*>(shared.matrix + row(e) * kPitch + column(e)) = {c[e], c[e + 1]};
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8) prepare(const __grid_constant__ Job<T> job) {
  auto& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
  const int32_t head = blockIdx.x % job.value_heads;
  const Chunk chunk = job.chunk(blockIdx.x / job.value_heads);
  if (chunk.rows() <= 0) return;

  multiply_pairs(job, chunk, head, shared);
  __syncthreads();
  if (warp_index() == 0) {
    substitute<kChunk>(shared.matrix, shared.gates);
  } else {
    substitute<kChunk / 2>(shared.matrix, shared.gates);
    auto* to = reinterpret_cast<float4*>(&job.gates(chunk.number, head));
    for (int i = lane_index(); i < static_cast<int>(offsetof(Gates, gains) / 16); i += kWarpSize) {
      to[i] = reinterpret_cast<const float4*>(&shared.gates)[i];
    }
  }
  __syncthreads();

  for (int block = warp_index(); block < Triangle<T>::kCount; block += 2) {
    const int first_row = 16 * Triangle<T>::row_of(block);
    const int first_column = 16 * Triangle<T>::column_of(block);
    Accumulator identity, minus_n;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = first_row + Accumulator::row(e);
      const int j = first_column + Accumulator::column(e);
      identity[e] = i == j ? 1.0F : 0.0F;
      minus_n[e] = i > j ? -shared.matrix[j * kPitch + i] : 0.0F;
    }
    const auto store = [&](Direction direction, const Accumulator& rest) {
      const auto& solver = job.scans[direction].solver;
      if (solver)
        store_block(solver(chunk.number, head).blocks[block], to_operand<T>(identity + rest));
    };
    store(kForward, scale_columns(minus_n, shared.gates.beta + first_column));
    store(kBackward, scale_rows(minus_n, shared.gates.beta + first_row));
  }
}

}  // namespace

template <class T>
void prepare_chunks(const Job<T>& job, Context& context) {
  launch(prepare<T>, {int64_t{job.chunks} * job.value_heads, kThreads, sizeof(Shared<T>)}, context,
         job);
}

template void prepare_chunks(const Job<bf16>&, Context&);
template void prepare_chunks(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
