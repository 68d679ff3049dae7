// All that a chunk needs and that does not depend on the state: its gates, P and the two inverses.
// A block finds K K^T and Q K^T for a key head, and then each warp takes a value head.
//
// Both inverses come from N = L (I + beta L)^-1, as (I + L beta)^-1 = I - N beta and
// (I + beta L)^-1 = I - beta N, so nothing is divided by beta. N comes from forward substitution,
// since a series in powers of L would cancel badly when keys repeat: in fp32 on the diagonal, and
// below it block by block, with operands of 16 significant bits:
//
//     N_IJ = (I - N beta)_II  sum over J <= M < I of  L_IM (I - beta N)_MJ
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/gates.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSlicesAtOnce = 2;

// An accumulator, parked in shared memory.
struct ParkedSums {
  float4 halves[2][kWarpSize];

  __device__ __forceinline__ void put(const Accumulator& c) {
    halves[0][lane_index()] = {c[0], c[1], c[2], c[3]};
    halves[1][lane_index()] = {c[4], c[5], c[6], c[7]};
  }
  __device__ __forceinline__ Accumulator get() const {
    const float4 a = halves[0][lane_index()];
    const float4 b = halves[1][lane_index()];
    return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
  }
};

// L below the diagonal, and then N^T above it. The padding spreads it over the banks.
struct alignas(16) DiagonalBlock {
  float rows[16][20];
  float padding[16];
};

template <class T>
struct Shared {
  union {
    T tiles[2][kSlicesAtOnce][kChunk * kSlice];  // Of k and q.
    struct {
      ParkedSums kk[Triangle<T>::kCount], qk[Triangle<T>::kCount];
      DiagonalBlock diagonals[kWarps][kBlocks];
    } sums;
  };
  Gates gates[kWarps];
};

// A matrix as the sum of two in bf16, whatever the data's type: it needs bf16's range.
struct SplitOperand {
  FragmentA high, low;
};

__device__ __forceinline__ SplitOperand split(const Accumulator& c) {
  const FragmentA high = to_operand<bf16>(c);
  return {high, to_operand<bf16>(c + to_accumulator<bf16>(high) * -1.0F)};
}

// c += a b^T.
__device__ __forceinline__ void multiply_split(Accumulator& c, const SplitOperand& a,
                                               const SplitOperand& b) {
  multiply_add<bf16>(c, a.low, transposed(b.high));
  multiply_add<bf16>(c, a.high, transposed(b.low));
  multiply_add<bf16>(c, a.high, transposed(b.high));
}

// A lane finds column j of N. `beta` starts at the block's first token.
__device__ __forceinline__ void substitute(DiagonalBlock& block, const float* beta, int j) {
  float inverse[16];  // Column j of I - beta N.
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float n = 0;
#pragma unroll
    for (int m = 0; m + 4 <= i; m += 4) {
      const float4 l = *reinterpret_cast<const float4*>(&block.rows[i][m]);
      n = fmaf(l.y, inverse[m + 1], fmaf(l.x, inverse[m], n));
      n = fmaf(l.w, inverse[m + 3], fmaf(l.z, inverse[m + 2], n));
    }
    // Volatile, lest a wider load reach over the diagonal, where another lane writes.
    const volatile float* tail = block.rows[i];
#pragma unroll
    for (int m = i / 4 * 4; m < i; ++m) n = fmaf(tail[m], inverse[m], n);
    inverse[i] = i == j ? 1.0F : -beta[i] * n;
    if (i > j) block.rows[j][i] = n;
  }
}

// Warps 0 and 1 find K K^T, and the others Q K^T. Each takes a short and a long row of blocks.
// While the first tiles are in flight, meanwhile() is called.
template <class T, class Meanwhile>
__device__ __forceinline__ void multiply_pairs(const Job<T>& job, const Chunk& chunk,
                                               int32_t key_head, Shared<T>& shared,
                                               Meanwhile meanwhile) {
  const int side = warp_index() / 2;
  const int short_row = warp_index() % 2;
  const int long_row = kBlocks - 1 - short_row;
  const bool has_work = side == 0 || job.scores;
  Accumulator short_sums[2], long_sums[kBlocks];
  for (int first = 0; first < job.key_slices; first += kSlicesAtOnce) {
    const int slices = min(job.key_slices - first, kSlicesAtOnce);
#pragma unroll 1
    for (int tile = 0; tile < (job.scores ? 2 : 1) * slices; ++tile) {
      const int slice = tile < slices ? tile : tile - slices;
      load_tile_async<kChunk, kThreads>(
          Tile<T, kSlice>{shared.tiles[tile >= slices][slice]},
          chunk.rows_of<T>(tile < slices ? job.k : job.q, key_head, (first + slice) * kSlice));
    }
    commit_copies();
    if (first == 0) meanwhile();
    wait_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int slice = 0; has_work && slice < slices; ++slice) {
      const Tile<T, kSlice> k{shared.tiles[0][slice]};
      const Tile<T, kSlice> left{shared.tiles[side][slice]};
#pragma unroll
      for (int depth = 0; depth < kSlice; depth += 16) {
        const FragmentA short_left = load_a_mk(left, 16 * short_row, depth);
        const FragmentA long_left = load_a_mk(left, 16 * long_row, depth);
#pragma unroll
        for (int j = 0; j < kBlocks; ++j) {
          const FragmentB right = load_b_nk(k, 16 * j, depth);
          if (j < 2) multiply_add<T>(short_sums[j], short_left, right);
          multiply_add<T>(long_sums[j], long_left, right);
        }
      }
    }
    __syncthreads();
  }
  ParkedSums* parked = side == 0 ? shared.sums.kk : shared.sums.qk;
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    if (j < 2 && j <= short_row) parked[Triangle<T>::index(short_row, j)].put(short_sums[j]);
    if (j <= long_row) parked[Triangle<T>::index(long_row, j)].put(long_sums[j]);
  }
  __syncthreads();
}

// One warp's work on one value head.
template <class T>
class HeadPreparer {
 public:
  __device__ HeadPreparer(const Job<T>& job, const Chunk& chunk, int32_t head, Shared<T>& shared)
      : shared_(shared),
        gates_(shared.gates[warp_index()]),
        diagonals_(shared.sums.diagonals[warp_index()]),
        scores_(address(job.scores, chunk, head)),
        solvers_{address(job.scans[kForward].solver, chunk, head),
                 address(job.scans[kBackward].solver, chunk, head)} {}

  __device__ __forceinline__ void invert_diagonal() const {
#pragma unroll 1
    for (int i = 0; i < kBlocks; ++i) {
      const Accumulator l = decay_block(i, i, true);
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        float* to = &diagonals_[i].rows[Accumulator::row(e)][Accumulator::column(e)];
        *reinterpret_cast<float2*>(to) = {l[e], l[e + 1]};
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int i = lane_index() / 16; i < kBlocks; i += 2) {
      substitute(diagonals_[i], gates_.beta + 16 * i, lane_index() % 16);
    }
    __syncwarp();
  }

  // Results are transposed, which makes each the left operand of the next product.
  __device__ __forceinline__ void invert_below() const {
    SplitOperand inverse[kBlocks][kBlocks];  // The blocks of I - beta N, transposed.
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      Accumulator identity, n, n_transposed;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int row = Accumulator::row(e);
        const int column = Accumulator::column(e);
        identity[e] = row == column ? 1.0F : 0.0F;
        // Elements 2 and 3 lie below the diagonal in every lane, and 4 and 5 above it.
        if (e / 2 != 2) n[e] = row > column ? diagonals_[i].rows[column][row] : 0.0F;
        if (e / 2 != 1) n_transposed[e] = row < column ? diagonals_[i].rows[row][column] : 0.0F;
      }
      const SplitOperand left_factor =
          split(identity + scale_columns(n * -1.0F, gates_.beta + 16 * i));
      Accumulator sums[kBlocks];
#pragma unroll
      for (int m = 0; m < i; ++m) {
        const SplitOperand l = split(decay_block(i, m, false));
#pragma unroll
        for (int j = 0; j <= m; ++j) multiply_split(sums[j], inverse[m][j], l);
      }
#pragma unroll
      for (int j = 0; j < i; ++j) {
        Accumulator below;
        multiply_split(below, split(sums[j]), left_factor);
        inverse[i][j] = store_solvers(i, j, below, {});
      }
      inverse[i][i] = store_solvers(i, i, n_transposed, identity);
    }
  }

 private:
  __device__ static Triangle<T>* address(const PerChunk<Triangle<T>>& scratch, const Chunk& chunk,
                                         int32_t head) {
    return scratch ? &scratch(chunk.number, head) : nullptr;
  }

  // Stores a block of P, and gives that of L.
  __device__ __forceinline__ Accumulator decay_block(int i, int j, bool is_diagonal) const {
    Accumulator qk = shared_.sums.qk[Triangle<T>::index(i, j)].get();
    Accumulator kk = shared_.sums.kk[Triangle<T>::index(i, j)].get();
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool is_above =
          is_diagonal && (e / 2 == 2 || Accumulator::column(e) > Accumulator::row(e));
      const float decay =
          gates_.decay(16 * j + Accumulator::column(e), 16 * i + Accumulator::row(e));
      qk[e] = is_above ? 0.0F : qk[e] * decay;
      kk[e] *= decay;  // Only what is below the diagonal is read.
    }
    if (scores_ != nullptr) store_block(scores_->at(i, j), to_operand<T>(qk));
    return kk;
  }

  // Gives the block of I - beta N, transposed like `n`.
  __device__ __forceinline__ SplitOperand store_solvers(int i, int j, const Accumulator& n,
                                                        const Accumulator& identity) const {
    const Accumulator forward = identity + scale_rows(n * -1.0F, gates_.beta + 16 * j);
    const Accumulator backward = identity + scale_columns(n * -1.0F, gates_.beta + 16 * i);
    if (solvers_[kForward] != nullptr)
      store_block(solvers_[kForward]->at(i, j), to_operand<T>(forward));
    if (solvers_[kBackward] != nullptr)
      store_block(solvers_[kBackward]->at(i, j), to_operand<T>(backward));
    return split(backward);
  }

  const Shared<T>& shared_;
  const Gates& gates_;
  DiagonalBlock* diagonals_;
  Triangle<T>* scores_;
  Triangle<T>* solvers_[2];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 4) prepare(const __grid_constant__ Job<T> job) {
  auto& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
  const int32_t key_head = blockIdx.x % job.key_heads;
  const Chunk chunk = job.chunk(blockIdx.x / job.key_heads);
  if (chunk.rows() <= 0) return;

  // The blocks start at different warps, so that a small group does not idle the same scheduler.
  int32_t head = key_head * job.group + (warp_index() + blockIdx.x) % kWarps;
  const int32_t end = (key_head + 1) * job.group;
  Gates& gates = shared.gates[warp_index()];
  const auto next_gates = [&] {
    if (head >= end) return;
    float g[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = 2 * lane_index() + i;
      g[i] = row < chunk.rows() ? *chunk.at<float>(job.g, row, head) : 0.0F;
      gates.beta[row] = row < chunk.rows() ? *chunk.at<float>(job.beta, row, head) : 0.0F;
    }
    sum_gates(g, 2 * lane_index(), gates);
  };
  multiply_pairs(job, chunk, key_head, shared, next_gates);
  while (head < end) {
    auto* to = reinterpret_cast<float4*>(&job.gates(chunk.number, head));
    for (int i = lane_index(); i < static_cast<int>(offsetof(Gates, gains) / 16); i += kWarpSize) {
      to[i] = reinterpret_cast<const float4*>(&gates)[i];
    }
    const HeadPreparer<T> preparer(job, chunk, head, shared);
    preparer.invert_diagonal();
    preparer.invert_below();
    __syncwarp();
    head += kWarps;
    next_gates();
    __syncwarp();
  }
}

}  // namespace

template <class T>
void prepare_chunks(const Job<T>& job, Context& context) {
  launch(prepare<T>, {int64_t{job.chunks} * job.key_heads, kThreads, sizeof(Shared<T>)}, context,
         job);
}

template void prepare_chunks(const Job<bf16>&, Context&);
template void prepare_chunks(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
