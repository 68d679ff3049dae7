// The serial walk over a piece's chunks, in either direction.
//
// A block takes a slice of one head's value columns, and each warp 16 of them. A warp keeps its
// part of the state transposed, in fp32 accumulators. So every result is the left operand of the
// next product without leaving registers, and the warps share only their inputs.
#pragma once

#include "seamcheck/optimized/cuda/common/dispatch.cuh"
#include "seamcheck/optimized/cuda/common/launch.cuh"
#include "seamcheck/optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {

constexpr int kScanThreads = kBlocks * kWarpSize;

// In one direction.
template <class T>
int64_t scan_blocks(const Job<T>& job) {
  return int64_t{job.pieces.count} * job.value_heads * job.value_slices;
}

// A chunk's inputs in shared memory.
template <class T, int kKeys>
struct alignas(128) ScanStage {
  T k_elements[kChunk * kKeys], q_elements[kChunk * kKeys];
  Triangle<T> solver, scores;
  Gates gates;

  __device__ Tile<T, kKeys> k() { return {k_elements}; }
  __device__ Tile<T, kKeys> q() { return {q_elements}; }
};

template <class T, int kKeys>
struct ScanShared {
  static constexpr int kStages = kKeys <= 128 ? 2 : 1;
  ScanStage<T, kKeys> stages[kStages];
  T source[kChunk * kSlice];  // Of v or dO. It moves to registers at once, so one buffer will do.
};

template <class T, int kKeys, Direction kDirection>
class Scan {
 public:
  static constexpr int kKeyBlocks = kKeys / 16;
  using Shared = ScanShared<T, kKeys>;
  using Stage = ScanStage<T, kKeys>;
  static_assert(sizeof(Shared) <= kMaxSharedBytes);

  __device__ Scan(const Job<T>& job, uint32_t block)
      : job_(job),
        slice_(block % job.value_slices),
        head_(block / job.value_slices % job.value_heads),
        index_(block / job.value_slices / job.value_heads) {}

  __device__ int32_t head() const { return head_; }
  __device__ int32_t first_column() const { return slice_ * kSlice + warp_index() * 16; }

  // Calls advance(chunk, stage, source) for each chunk, where `source` is the warp's part of V^T or
  // dO^T. It must carry the state over the chunk, with read_state() and then write_state().
  template <class Advance>
  __device__ __forceinline__ void run(Advance advance) {
    auto& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Tile<T, kSlice> source_tile{shared.source};
    const Piece piece = job_.pieces.device[index_];
    const int32_t steps = ceil_div(piece.rows, kChunk);
    const auto chunk_at = [&](int32_t step) {
      return job_.chunk_of(piece, index_, kDirection == kForward ? step : steps - 1 - step);
    };
    const auto fetch = [&](int32_t step) {
      if (step < steps)
        start_copies(chunk_at(step), shared.stages[step % Shared::kStages], source_tile);
    };

    fetch(0);
    for_each_element(job_.start(kDirection), [](float& value, float* at) { value = *at; });
    float gain = 1;
    for (int32_t step = 0; step < steps; ++step) {
      Stage& stage = shared.stages[step % Shared::kStages];
      wait_copies<0>();
      __syncthreads();
      FragmentA source[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i)
        source[i] = load_a_km(source_tile, 16 * i, 16 * warp_index());
      if constexpr (Shared::kStages == 2) {
        __syncthreads();
        fetch(step + 1);
      }
      const float next_gain = stage.gates.template gain<T>(kDirection);
      if constexpr (std::is_same_v<T, fp16>) scale_state(next_gain * inverse_of_gain(gain));
      gain = next_gain;
      advance(chunk_at(step), stage, source);
      if constexpr (Shared::kStages == 1) {
        __syncthreads();
        fetch(step + 1);
      }
    }
    for_each_element(job_.end(kDirection),
                     [&](float& value, float* at) { *at = value * inverse_of_gain(gain); });
  }

  // Adds (K S)^T to `products`, and shows each rounded block of the state to visit(block, state).
  template <class Visit>
  __device__ __forceinline__ void read_state(Accumulator (&products)[kBlocks], Stage& stage,
                                             Visit visit) const {
#pragma unroll
    for (int key = 0; key < kKeyBlocks; ++key) {
      const FragmentA state = to_operand<T>(state_[key]);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        multiply_add<T>(products[i], state, load_b_nk(stage.k(), 16 * i, 16 * key));
      }
      visit(key, state);
    }
  }

  __device__ __forceinline__ void scale_state(float factor) {
#pragma unroll
    for (Accumulator& block : state_) block = block * factor;
  }

  // S += keys^T values, for the 16 tokens of one block. `values` is transposed, like the state.
  __device__ __forceinline__ void write_state(Tile<T, kKeys> keys, int block,
                                              const Accumulator& values) {
    const FragmentA left = to_operand<T>(values);
#pragma unroll
    for (int key = 0; key < kKeyBlocks; ++key) {
      multiply_add<T>(state_[key], left, load_b_kn(keys, 16 * block, 16 * key));
    }
  }

  // These two leave the warp's results for the gradients, if those are wanted.
  __device__ __forceinline__ auto state_keeper(const Chunk& chunk) const {
    const auto& states = job_.scans[kDirection].states;
    const int kept_slices = states ? job_.key_slices : 0;
    Square<T>* squares = states ? &states(chunk.number, head_, slice_ * kept_slices) : nullptr;
    return [=](int key, const FragmentA& state) {
      if (key / kBlocks >= kept_slices) return;
      store_block(squares[key / kBlocks].blocks[warp_index()][key % kBlocks], state);
    };
  }
  __device__ __forceinline__ void keep_solved(const Chunk& chunk,
                                              const Accumulator (&solved)[kBlocks]) const {
    const auto& kept = job_.scans[kDirection].solved;
    if (!kept) return;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      store_block(kept(chunk.number, head_, slice_).blocks[warp_index()][i],
                  to_operand<T>(solved[i]));
    }
  }

 private:
  __device__ __forceinline__ void start_copies(const Chunk& chunk, Stage& stage,
                                               Tile<T, kSlice> source) const {
    const int32_t key_head = head_ / job_.group;
    load_tile_async<kChunk, kScanThreads>(
        source, chunk.rows_of<T>(job_.source(kDirection), head_, slice_ * kSlice));
    load_tile_async<kChunk, kScanThreads>(stage.k(), chunk.rows_of<T>(job_.k, key_head, 0));
    copy_async<kScanThreads>(stage.gates, job_.gates(chunk.number, head_));
    copy_async<kScanThreads>(stage.solver, job_.scans[kDirection].solver(chunk.number, head_));
    if (kDirection == kBackward || job_.o.present()) {
      load_tile_async<kChunk, kScanThreads>(stage.q(), chunk.rows_of<T>(job_.q, key_head, 0));
      copy_async<kScanThreads>(stage.scores, job_.scores(chunk.number, head_));
    }
    commit_copies();
  }

  // Pairs the lane's elements of the state with their places in `view`, unless it is absent.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const View& view, Body body) {
    if (!view.present()) return;
    float* corner = view.at<float>(0, index_, head_) + first_column();
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        // Both sizes are multiples of 8, so the warp decides as one.
        if (16 * block + e / 4 * 8 >= job_.key_dim) continue;
        if (first_column() + Accumulator::row_slot(e) * 8 >= job_.value_dim) continue;
        const int key = 16 * block + Accumulator::column(e);
        body(state_[block][e], corner + (key * job_.value_dim + Accumulator::row(e)));
      }
    }
  }

  const Job<T>& job_;
  const int32_t slice_, head_, index_;
  Accumulator state_[kKeyBlocks];
};

}  // namespace seamcheck::optimized::cuda::gdn
