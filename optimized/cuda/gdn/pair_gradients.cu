// The gradients that pass between two tokens of one chunk, and dv and dbeta:
//
//     d(Q K^T)_ij = scale beta_j D_ij (dO_i . r_j), j <= i        dv_i = beta_i w_i
//     d(K K^T)_ij = -beta_i beta_j D_ij (w_i . r_j), j < i        dbeta_i = w_i . r_i
//
// A block takes a chunk and a key head, and each warp one 16 x 16 block of the triangle.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/token_slices.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kWarps = Triangle<bf16>::kCount;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 3;
constexpr int kPeakExponent = 12;  // Where fp16 puts the largest gradient of a pair.

template <class T>
struct Shared {
  union alignas(128) Stage {
    KeySlices<T> keys;
    TokenSlices<T> tokens;
  } stages[kStages];
  float ending[kBlocks][kChunk], starting[kBlocks][kChunk];  // Sums of paths, by the other block.
  float peaks[kWarps];
};

// The warp's block of the triangle.
struct Place {
  int row = Triangle<bf16>::row_of(warp_index());
  int column = Triangle<bf16>::column_of(warp_index());

  __device__ int i(int element) const { return 16 * row + Accumulator::row(element); }
  __device__ int j(int element) const { return 16 * column + Accumulator::column(element); }
};

// paths_ij goes from token j to token i, and so crosses the gates j + 1 .. i. The whole block
// calls.
template <class T>
__device__ __forceinline__ void store_inner_paths(const Accumulator& paths, const Place& place,
                                                  Shared<T>& shared, float* to) {
#pragma unroll
  for (int e = 0; e < 4; e += 2) {
    const float sum = sum_over_lanes<4>(paths[e] + paths[e + 1] + paths[e + 4] + paths[e + 5]);
    if (lane_index() % 4 == 0) shared.ending[place.column][place.i(e)] = sum;
  }
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int e = pair / 2 * 4 + pair % 2;
    float sum = paths[e] + paths[e + 2];
#pragma unroll
    for (int step = 4; step < kWarpSize; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    if (lane_index() < 4) shared.starting[place.row][place.j(e)] = sum;
  }
  __syncthreads();
  const int token = threadIdx.x;
  if (token >= kChunk) return;
  float net = 0;
#pragma unroll
  for (int other = 0; other < kBlocks; ++other) {
    if (other <= token / 16) net += shared.ending[other][token];
    if (other >= token / 16) net -= shared.starting[other][token];
  }
  to[token] = net;
}

template <class T>
__device__ __forceinline__ void store_pair_gradients(const Accumulator& d_qk,
                                                     const Accumulator& d_kk, Shared<T>& shared,
                                                     PairGradients<T>& to) {
  float gain = 1;
  if constexpr (std::is_same_v<T, fp16>) {
    float peak = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) peak = fmaxf(peak, fmaxf(fabsf(d_qk[e]), fabsf(d_kk[e])));
    peak = max_over_lanes(peak);
    if (lane_index() == 0) shared.peaks[warp_index()] = peak;
    __syncthreads();
    gain = gain_for(max_over_lanes(shared.peaks[lane_index() % kWarps]), kPeakExponent);
  }
  store_block(to.qk.blocks[warp_index()], to_operand<T>(d_qk * gain));
  store_block(to.kk.blocks[warp_index()], to_operand<T>(d_kk * gain));
  if (threadIdx.x == 0) to.inverse_gain = inverse_of_gain(gain);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) pair_gradients(const __grid_constant__ Job<T> job) {
  auto& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
  const int32_t key_head = blockIdx.x % job.key_heads;
  const Chunk chunk = job.chunk(blockIdx.x / job.key_heads);
  if (chunk.rows() <= 0) return;
  const Place place;
  Accumulator qk, kk, d_qk, d_kk;
  Accumulator do_r, w_r;  // Of one value head.

  const auto multiply_keys = [&](KeySlices<T>& keys) {
#pragma unroll
    for (int depth = 0; depth < kSlice; depth += 16) {
      const FragmentB right = load_b_nk(keys.k(), 16 * place.column, depth);
      multiply_add<T>(qk, load_a_mk(keys.q(), 16 * place.row, depth), right);
      multiply_add<T>(kk, load_a_mk(keys.k(), 16 * place.row, depth), right);
    }
  };

  const auto multiply_values = [&](TokenSlices<T>& tokens, const ValueStep& step) {
#pragma unroll
    for (int depth = 0; depth < kBlocks; ++depth) {
      const FragmentB r = load_b_kn(tokens.r.blocks[depth][place.column]);
      const FragmentA w = load_a_km(tokens.w.blocks[depth][place.row]);
      multiply_add<T>(do_r, load_a_mk(tokens.d_o(), 16 * place.row, 16 * depth), r);
      multiply_add<T>(w_r, w, r);
      // The warps of a row take turns with dv.
      if (depth % (place.row + 1) != place.column) continue;
      const int first_row = 16 * place.row;
      const int first_column = step.slice * kSlice + 16 * depth;
      store_rows(
          chunk.at<T>(job.dv, first_row, step.head) + first_column, job.dv.token_stride,
          chunk.rows() - first_row, job.value_dim - first_column,
          scale_rows(to_accumulator<T>(w) * tokens.undo_backward(), tokens.gates.beta + first_row));
    }
  };

  const auto finish_head = [&](const TokenSlices<T>& tokens, int32_t head) {
    const Gates& gates = tokens.gates;
    Accumulator paths;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int i = place.i(e);
      const int j = place.j(e);
      const float written = gates.beta[j] * gates.decay(j, i);
      const float through_output = do_r[e] * tokens.undo_forward() * job.scale * written;
      const float agreement = w_r[e] * tokens.undo_forward() * tokens.undo_backward();
      const float through_error = -agreement * gates.beta[i] * written;
      if (j <= i) d_qk[e] += through_output;
      if (j < i) d_kk[e] += through_error;
      if (j < i) paths[e] = through_output * qk[e] + through_error * kk[e];
      if (j == i && i < chunk.rows()) *chunk.at<float>(job.dbeta, i, head) = agreement;
    }
    do_r = w_r = {};
    store_inner_paths(paths, place, shared, &job.inner_paths(chunk.number, head));
  };

  run_pipeline<kStages>(
      job.key_slices + job.group * job.value_slices,
      [&](int step) {
        auto& stage = shared.stages[step % kStages];
        if (step < job.key_slices) {
          stage.keys.template start_copies<kThreads>(job, chunk, key_head, step);
        } else {
          stage.tokens.template start_copies<kThreads>(job, chunk,
                                                       {job, key_head, step - job.key_slices});
        }
      },
      [&](int step) {
        auto& stage = shared.stages[step % kStages];
        if (step < job.key_slices) return multiply_keys(stage.keys);
        const ValueStep value_step(job, key_head, step - job.key_slices);
        multiply_values(stage.tokens, value_step);
        if (value_step.ends_head) finish_head(stage.tokens, value_step.head);
      });
  store_pair_gradients(d_qk, d_kk, shared, job.pair_gradients(chunk.number, key_head));
}

}  // namespace

template <class T>
void differentiate_pairs(const Job<T>& job, Context& context) {
  static_assert(sizeof(Shared<T>) <= kMaxSharedBytes);
  launch(pair_gradients<T>, {int64_t{job.chunks} * job.key_heads, kThreads, sizeof(Shared<T>)},
         context, job);
}

template void differentiate_pairs(const Job<bf16>&, Context&);
template void differentiate_pairs(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
