// dq, dk and dg. Summed over the value heads of a key head, in order:
//
//     dQ = d(Q K^T) K + scale entry dO S^T
//     dK = d(Q K^T)^T Q + (d(K K^T) + d(K K^T)^T) K - entry beta w S^T + exit beta r dS^T
//
// A block takes a chunk, a key head and a slice of its columns, and each warp 16 tokens.
//
// dg is summed from the paths that cross each gate. The usual q . dq - k . dk holds every token's
// path to itself twice, and under fast decay those cancel to leave only their rounding.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/token_slices.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kThreads = kBlocks * kWarpSize;
constexpr int kStages = 2;

template <class T>
struct ValueStage {
  Square<T> state, d_state;  // Transposed.
  TokenSlices<T> tokens;
};

template <class T>
struct Shared {
  KeySlices<T> keys;
  union alignas(128) Stage {
    PairGradients<T> pairs;
    ValueStage<T> values;
  } stages[kStages];
};

// A warp's 16 tokens by the slice.
struct Gradients {
  Accumulator q[kBlocks], k[kBlocks];
};

// The products with one value head's states.
struct StateProducts {
  Accumulator do_state[kBlocks], w_state[kBlocks], r_d_state[kBlocks];
  float overlap = 0;  // The lane's part of the sum of S * dS.
};

template <class T>
__device__ __forceinline__ void add_product(Accumulator (&sums)[kBlocks], const FragmentA& left,
                                            Tile<T, kSlice> right, int token_block) {
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    multiply_add<T>(sums[n], left, load_b_kn(right, 16 * token_block, 16 * n));
  }
}

template <class T>
__device__ __forceinline__ Gradients from_pairs(const PairGradients<T>& pairs, KeySlices<T>& keys) {
  Gradients d;
  const int own = warp_index();
#pragma unroll 1
  for (int earlier = 0; earlier <= own; ++earlier) {
    add_product(d.q, load_a_mk(pairs.qk.at(own, earlier)), keys.k(), earlier);
    add_product(d.k, load_a_mk(pairs.kk.at(own, earlier)), keys.k(), earlier);
  }
#pragma unroll 1
  for (int later = own; later < kBlocks; ++later) {
    add_product(d.k, load_a_km(pairs.qk.at(later, own)), keys.q(), later);
    add_product(d.k, load_a_km(pairs.kk.at(later, own)), keys.k(), later);
  }
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    d.q[n] = d.q[n] * pairs.inverse_gain;
    d.k[n] = d.k[n] * pairs.inverse_gain;
  }
  return d;
}

template <class T>
__device__ __forceinline__ void multiply_states(StateProducts& products, ValueStage<T>& stage) {
  const int own = warp_index();
#pragma unroll
  for (int depth = 0; depth < kBlocks; ++depth) {
    const FragmentA d_o = load_a_mk(stage.tokens.d_o(), 16 * own, 16 * depth);
    const FragmentA w = load_a_km(stage.tokens.w.blocks[depth][own]);
    const FragmentA r = load_a_km(stage.tokens.r.blocks[depth][own]);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      const FragmentB state = load_b_kn(stage.state.blocks[depth][n]);
      multiply_add<T>(products.do_state[n], d_o, state);
      multiply_add<T>(products.w_state[n], w, state);
      multiply_add<T>(products.r_d_state[n], r, load_b_kn(stage.d_state.blocks[depth][n]));
    }
    const Accumulator state = to_accumulator<T>(load_a_mk(stage.state.blocks[depth][own]));
    const Accumulator d_state = to_accumulator<T>(load_a_mk(stage.d_state.blocks[depth][own]));
#pragma unroll
    for (int e = 0; e < 8; ++e) products.overlap += state[e] * d_state[e];
  }
}

template <class T>
__device__ __forceinline__ void add_head(Gradients& d, const StateProducts& products,
                                         const TokenSlices<T>& tokens, KeySlices<T>& keys,
                                         float scale, EdgePaths& paths) {
  const Gates& gates = tokens.gates;
  const float undo_both = tokens.undo_forward() * tokens.undo_backward();
  float q_reads[2], k_reads[2], k_writes[2];  // Factors of the lane's two rows.
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int token = 16 * warp_index() + Accumulator::row(2 * slot);
    q_reads[slot] = gates.entry[token] * scale;
    k_reads[slot] = -gates.entry[token] * gates.beta[token];
    k_writes[slot] = gates.exit[token] * gates.beta[token];
  }
  float from_start[2] = {}, to_end[2] = {};
#pragma unroll
  for (int n = 0; n < kBlocks; ++n) {
    const Accumulator q = to_accumulator<T>(load_a_mk(keys.q(), 16 * warp_index(), 16 * n));
    const Accumulator k = to_accumulator<T>(load_a_mk(keys.k(), 16 * warp_index(), 16 * n));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const int slot = Accumulator::row_slot(e);
      const float dq = products.do_state[n][e] * (q_reads[slot] * tokens.undo_forward());
      const float dk_read = products.w_state[n][e] * (k_reads[slot] * undo_both);
      const float dk_write = products.r_d_state[n][e] * (k_writes[slot] * undo_both);
      d.q[n][e] += dq;
      d.k[n][e] += dk_read + dk_write;
      from_start[slot] += q[e] * dq + k[e] * dk_read;
      to_end[slot] += k[e] * dk_write;
    }
  }
#pragma unroll
  for (int slot = 0; slot < 2; ++slot) {
    const int token = 16 * warp_index() + Accumulator::row(2 * slot);
    from_start[slot] = sum_over_lanes<4>(from_start[slot]);
    to_end[slot] = sum_over_lanes<4>(to_end[slot]);
    if (lane_index() % 4 != 0) continue;
    paths.from_start[token] = from_start[slot];
    paths.to_end[token] = to_end[slot];
  }
  const float through = sum_over_lanes(products.overlap) * undo_both * gates.whole_decay();
  if (lane_index() == 0) paths.through[warp_index()] = through;
}

template <class T>
__global__ void __launch_bounds__(kThreads) key_gradients(const __grid_constant__ Job<T> job) {
  auto& shared = *reinterpret_cast<Shared<T>*>(shared_memory());
  const int32_t slice = blockIdx.x % job.key_slices;
  const int32_t key_head = blockIdx.x / job.key_slices % job.key_heads;
  const Chunk chunk = job.chunk(blockIdx.x / job.key_slices / job.key_heads);
  if (chunk.rows() <= 0) return;

  Gradients d;
  StateProducts products;
  run_pipeline<kStages>(
      1 + job.group * job.value_slices,
      [&](int step) {
        auto& stage = shared.stages[step % kStages];
        if (step == 0) {
          shared.keys.template start_copies<kThreads>(job, chunk, key_head, slice);
          return copy_async<kThreads>(stage.pairs, job.pair_gradients(chunk.number, key_head));
        }
        const ValueStep next(job, key_head, step - 1);
        const auto state = [&](Direction direction) -> const Square<T>& {
          return job.scans[direction].states(chunk.number, next.head,
                                             next.slice * job.key_slices + slice);
        };
        stage.values.tokens.template start_copies<kThreads>(job, chunk, next);
        copy_async<kThreads>(stage.values.state, state(kForward));
        copy_async<kThreads>(stage.values.d_state, state(kBackward));
      },
      [&](int step) {
        auto& stage = shared.stages[step % kStages];
        if (step == 0) {
          d = from_pairs(stage.pairs, shared.keys);
          return;
        }
        multiply_states(products, stage.values);
        const ValueStep done(job, key_head, step - 1);
        if (!done.ends_head) return;
        add_head(d, products, stage.values.tokens, shared.keys, job.scale,
                 job.edge_paths(chunk.number, done.head, slice));
        products = {};
      });

  const auto store = [&](auto type, const View& view, const Accumulator(&sums)[kBlocks]) {
    const int first_row = 16 * warp_index();
    auto* corner = chunk.at<decltype(type)>(view, first_row, key_head) + slice * kSlice;
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      store_rows(corner + 16 * n, view.token_stride, chunk.rows() - first_row,
                 job.key_dim - slice * kSlice - 16 * n, sums[n]);
    }
  };
  if (job.dq.dtype == DType::fp32) {
    store(float{}, job.dq, d.q);
    store(float{}, job.dk, d.k);
  } else {
    store(T{}, job.dq, d.q);
    store(T{}, job.dk, d.k);
  }
}

// A thread for each token of a chunk and value head.
template <class T>
__global__ void __launch_bounds__(kChunk) gate_gradients(const __grid_constant__ Job<T> job) {
  auto* paths = reinterpret_cast<float2*>(shared_memory());  // Those that end, and that start.
  const int32_t head = blockIdx.x % job.value_heads;
  const Chunk chunk = job.chunk(blockIdx.x / job.value_heads);
  if (chunk.rows() <= 0) return;
  const int token = threadIdx.x;
  float2 own{job.inner_paths(chunk.number, head, token), 0};
  float sum = 0;
  for (int slice = 0; slice < job.key_slices; ++slice) {
    const EdgePaths& edges = job.edge_paths(chunk.number, head, slice);
    own.x += edges.from_start[token];
    own.y += edges.to_end[token];
    for (const float part : edges.through) sum += part;
  }
  paths[token] = own;
  __syncthreads();
  if (token >= chunk.rows()) return;
#pragma unroll 8
  for (int other = 0; other < kChunk; ++other) {
    const float2 path = paths[other];
    sum += other >= token ? path.x : path.y;
  }
  *chunk.at<float>(job.dg, token, head) = sum;
}

}  // namespace

template <class T>
void differentiate_keys(const Job<T>& job, Context& context) {
  static_assert(sizeof(Shared<T>) <= kMaxSharedBytes);
  const int64_t chunks = job.chunks;
  launch(key_gradients<T>, {chunks * job.key_heads * job.key_slices, kThreads, sizeof(Shared<T>)},
         context, job);
  launch(gate_gradients<T>, {chunks * job.value_heads, kChunk, kChunk * sizeof(float2)}, context,
         job);
}

template void differentiate_keys(const Job<bf16>&, Context&);
template void differentiate_keys(const Job<fp16>&, Context&);

}  // namespace seamcheck::optimized::cuda::gdn
