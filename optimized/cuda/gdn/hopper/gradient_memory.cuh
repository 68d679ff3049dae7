// What the warps of gradients.cu hand to each other.
#pragma once

#include "optimized/cuda/gdn/hopper/gradient_paths.cuh"
#include "optimized/cuda/gdn/hopper/homes.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// A block's work for one iteration: two chunks of a key head, of which the second may be absent.
// A span without rows ends the work.
struct Span {
  int32_t rows, key_head;
  int32_t first_chunk;  // In the scratch.
  int32_t batch, first_token;
  int32_t offset;     // Of its first row, among those of all pieces.
  int32_t states[2];  // By Direction: the place_of_state() at its start and at its end.

  __device__ bool is_end() const { return rows == 0; }
  __device__ int chunks() const { return ceil_div(rows, kChunk); }
  __device__ int skipped_rows(int chunk) const { return max((chunk + 1) * kChunk - rows, 0); }

  // The tile's row, which must not be a skipped one.
  template <class T>
  __device__ T* at(const View& view, int chunk, int row, int32_t head) const {
    return view.at<T>(batch, first_token + chunk * kChunk + row - skipped_rows(chunk), head);
  }
};

// By token, for a chunk and value head. A token writes r through k, and reads the state through q
// with dO and through k with w. These factors take the tiles as they are to the true products.
struct alignas(16) Factors {
  float log_high[kChunk], log_low[kChunk];
  float q_reads[kChunk], k_reads[kChunk], writes[kChunk];
  float q_reads_at_entry[kChunk], writes_at_exit[kChunk];
  // An edge is the first token of a block of 16, but for the first block.
  float writes_at_next_edge[kChunk - 16], k_reads_at_edge[kChunk - 16];
  // From S to the chunk's entry, and from its exit to dS.
  float from_state, to_state;
  float through;  // From S to dS.
  bool finishes_dv;

  __device__ __forceinline__ float log(int to, int from) const {
    return (log_high[to] - log_high[from]) + (log_low[to] - log_low[from]);
  }
};

struct GradientMemory {
  static constexpr int kSpanStages = 4;
  static constexpr int kHeadStages = 2;
  enum Values { kDo, kW, kR, kKinds };

  KeyTile q[kSpanChunks], k[kSpanChunks];
  KeyTile values[kKinds][kSpanChunks];
  KeyTile state[kSlices];  // S^T, and then dS^T.
  SliceTile pairs[kSpanChunks];
  Factors factors[kHeadStages][kSpanChunks];
  Paths paths[kSpanChunks];

  float peaks[kSpanChunks][kGroupWarps];
  float pair_gains[kSpanChunks];  // With `pairs`.

  WorkQueue<Span, kSpanStages> spans;
  Handover<1> keys_ready, state_ready;
  Handover<1> values_ready[kKinds];      // Releasing the first releases all.
  Handover<1> pairs_ready[kSpanChunks];  // By writer. Never released, as the tiles change hands.
  Handover<kHeadStages> factors_ready;   // `paths_ready` releases them.
  Handover<1> paths_ready;
};

template <class T>
__device__ __forceinline__ float undo_gain(const Gates& gates, Direction direction) {
  return inverse_of_gain(gates.gain<T>(direction));
}

}  // namespace seamcheck::optimized::cuda::gdn::fused
