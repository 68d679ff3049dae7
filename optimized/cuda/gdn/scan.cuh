// The serial walk over a segment's chunks, in either direction.
//
// A block takes a slice of one head's value columns, and each warp 16 of them. A warp keeps its
// part of the state transposed, in fp32 accumulators. So every result is the left operand of the
// next product without leaving registers, and the warps share only their inputs.
#pragma once

#include "optimized/cuda/common/runtime.hpp"
#include "optimized/cuda/gdn/scan_task.cuh"

namespace seamcheck::optimized::cuda::gdn {

constexpr int kScanThreads = kBlocks * kWarpSize;

// A warp's 16 columns by a chunk's tokens, or by a slice of keys.
using Strip = Accumulator[kBlocks];
using StripOperand = FragmentA[kBlocks];

template <class T, int kSlices>
struct KeyTiles {
  T elements[kSlices][kChunk * kSlice];

  __device__ Tile<T, kSlice> operator[](int slice) { return {elements[slice]}; }
};

// A chunk's inputs in shared memory.
template <class T, int kSlices>
struct alignas(128) ScanStage {
  KeyTiles<T, kSlices> k, q;
  Triangle<T> solver, scores;
  Gates gates;
};

template <class T, int kSlices>
struct ScanShared {
  static constexpr int kStages = kSlices <= 2 ? 2 : 1;
  ScanStage<T, kSlices> stages[kStages];
  T source[kChunk * kSlice];  // Of v or dO. It moves to registers at once, so one buffer will do.
};

// What a scan has found out about a chunk when it hands it over.
template <class T, int kSlices>
struct ScanStep {
  Chunk chunk;
  ScanStage<T, kSlices>& stage;
  float gain;
  StripOperand source;  // V^T or dO^T.
  Strip to_keys;        // (K S)^T or (K dS)^T.
  Strip to_queries;     // (Q S)^T, if there are outputs.
};

template <class T, int kSlices, Direction kDirection, bool kOutputs>
class Scan {
 public:
  using Shared = ScanShared<T, kSlices>;
  using Step = ScanStep<T, kSlices>;

  __device__ Scan(const Job<T>& job, const ScanTask& task) : job_(job), task_(task) {}

  __device__ int32_t first_column() const { return task_.slice * kSlice + warp_index() * 16; }

  // Calls advance(step) for each chunk, once the state is read and has decayed. It must add the
  // chunk's own part with write_state().
  template <class Advance>
  __device__ __forceinline__ void run(Advance advance) {
    if (task_.is_idle) return;
    auto& shared = *reinterpret_cast<Shared*>(shared_memory());
    start_copies(0, shared);
    const auto for_each = [&](int columns, auto body) { for_each_element(columns, body); };
    load_state(job_, task_, kDirection, for_each);
    float gain = 1;
    float decay_so_far = 1;
    for (int32_t number = 0; number < task_.chunks; ++number) {
      wait_copies<0>();
      __syncthreads();
      Step step{chunk_at(number), shared.stages[number % Shared::kStages], 1};
      const Gates& gates = step.stage.gates;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        step.source[i] = load_a_km(Tile<T, kSlice>{shared.source}, 16 * i, 16 * warp_index());
      }
      if constexpr (std::is_same_v<T, fp16>) {
        step.gain = task_.role == Role::factor ? gain_for(decay_so_far, kForwardExponent)
                                               : gates.gains[kDirection];
        scale_state(step.gain * inverse_of_gain(gain));
        gain = step.gain;
        decay_so_far *= gates.whole_decay();
      }
      const auto copy_next = [&] {
        __syncthreads();
        start_copies(number + 1, shared);
      };
      if constexpr (Shared::kStages == 2) copy_next();
      read_state(step);
      scale_state(gates.whole_decay());
      advance(step);
      if constexpr (Shared::kStages == 1) copy_next();
    }
    store_state(job_, task_, kDirection, inverse_of_gain(gain), for_each);
  }

  // S += keys^T values, where `values` is transposed like the state.
  __device__ __forceinline__ void write_state(KeyTiles<T, kSlices>& keys, StripOperand& values) {
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
#pragma unroll
      for (int key = 0; key < kSlices * kBlocks; ++key) {
        multiply_add<T>(state_[key / kBlocks][key % kBlocks], values[i],
                        load_b_kn(keys[key / kBlocks], 16 * i, 16 * (key % kBlocks)));
      }
    }
  }

  // Leaves r or w for the gradients, if those are wanted.
  __device__ __forceinline__ void keep_solved(const Chunk& chunk, const Strip& solved) const {
    if (!keeps()) return;
    Square<T>& kept = job_.scans[kDirection].solved(chunk.number, task_.head, task_.slice);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      store_block(kept.blocks[warp_index()][i], to_operand<T>(solved[i]));
  }

 private:
  static constexpr bool kQueries = kOutputs || kDirection == kBackward;

  __device__ bool keeps() const {
    return !kOutputs && task_.role == Role::whole && job_.scans[kDirection].states;
  }

  __device__ Chunk chunk_at(int32_t number) const {
    return task_.chunk_at(job_, kDirection, number);
  }

  __device__ Rows<T> source_rows(const Chunk& chunk) const {
    Rows<T> rows = chunk.rows_of<T>(job_.source(kDirection), task_.head, task_.slice * kSlice);
    if (task_.role == Role::factor) rows.columns = 0;
    return rows;
  }

  // Forms the step's products with the rounded state, and leaves that for the gradients.
  __device__ __forceinline__ void read_state(Step& step) const {
    const int kept_slices = keeps() ? job_.key_slices : 0;
    Square<T>* kept = keeps() ? &job_.scans[kDirection].states(step.chunk.number, task_.head,
                                                               task_.slice * kept_slices)
                              : nullptr;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const FragmentA left = to_operand<T>(state_[slice][block]);
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          multiply_add<T>(step.to_keys[i], left,
                          load_b_nk(step.stage.k[slice], 16 * i, 16 * block));
          if (!kOutputs) continue;
          multiply_add<T>(step.to_queries[i], left,
                          load_b_nk(step.stage.q[slice], 16 * i, 16 * block));
        }
        if (slice < kept_slices) store_block(kept[slice].blocks[warp_index()][block], left);
      }
    }
  }

  __device__ __forceinline__ void scale_state(float factor) {
#pragma unroll
    for (Strip& strip : state_) {
#pragma unroll
      for (Accumulator& block : strip) block = block * factor;
    }
  }

  __device__ __forceinline__ void start_copies(int32_t number, Shared& shared) const {
    if (number >= task_.chunks) return;
    const Chunk chunk = chunk_at(number);
    auto& stage = shared.stages[number % Shared::kStages];
    const auto load_keys = [&](KeyTiles<T, kSlices>& tiles, const View& view) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        load_tile_async<kChunk, kScanThreads>(tiles[slice],
                                              chunk.rows_of<T>(view, key_head_, slice * kSlice));
      }
    };
    load_tile_async<kChunk, kScanThreads>(Tile<T, kSlice>{shared.source}, source_rows(chunk));
    load_keys(stage.k, job_.k);
    copy_async<kScanThreads>(stage.gates, job_.gates(chunk.number, task_.head));
    copy_async<kScanThreads>(stage.solver, job_.scans[kDirection].solver(chunk.number, task_.head));
    if constexpr (kQueries) {
      load_keys(stage.q, job_.q);
      copy_async<kScanThreads>(stage.scores, job_.scores(chunk.number, task_.head));
    }
    commit_copies();
  }

  // Calls body(element, key, column) for the lane's elements of a state of `columns` columns.
  template <class Body>
  __device__ __forceinline__ void for_each_element(int columns, Body body) {
#pragma unroll
    for (int block = 0; block < kSlices * kBlocks; ++block) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        // Both sizes are multiples of 8, so the warp decides as one.
        const bool exists = 16 * block + e / 4 * 8 < job_.key_dim &&
                            first_column() + Accumulator::row_slot(e) * 8 < columns;
        if (!exists) continue;
        body(state_[block / kBlocks][block % kBlocks][e], 16 * block + Accumulator::column(e),
             first_column() + Accumulator::row(e));
      }
    }
  }

  const Job<T>& job_;
  const ScanTask& task_;
  const int32_t key_head_ = task_.head / job_.group;
  Strip state_[kSlices];
};

}  // namespace seamcheck::optimized::cuda::gdn
