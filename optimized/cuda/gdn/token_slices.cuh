// What both gradient kernels read of one chunk and value head, a slice of columns at a time.
#pragma once

#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {

// The steps that walk all value slices of all value heads of a key head.
struct ValueStep {
  int32_t head, slice;
  bool ends_head;

  template <class T>
  __device__ ValueStep(const Job<T>& job, int32_t key_head, int32_t step)
      : head(key_head * job.group + step / job.value_slices),
        slice(step % job.value_slices),
        ends_head(slice + 1 == job.value_slices) {}
};

template <class T>
struct TokenSlices {
  T d_o_elements[kChunk * kSlice];
  Square<T> r, w;  // Transposed.
  Gates gates;

  __device__ Tile<T, kSlice> d_o() { return {d_o_elements}; }

  // These undo the gains of S and r, and of dS and w.
  __device__ float undo_forward() const { return inverse_of_gain(gates.gain<T>(kForward)); }
  __device__ float undo_backward() const { return inverse_of_gain(gates.gain<T>(kBackward)); }

  template <int kThreads>
  __device__ __forceinline__ void start_copies(const Job<T>& job, const Chunk& chunk,
                                               const ValueStep& step) {
    load_tile_async<kChunk, kThreads>(d_o(),
                                      chunk.rows_of<T>(job.d_o, step.head, step.slice * kSlice));
    copy_async<kThreads>(r, job.scans[kForward].solved(chunk.number, step.head, step.slice));
    copy_async<kThreads>(w, job.scans[kBackward].solved(chunk.number, step.head, step.slice));
    copy_async<kThreads>(gates, job.gates(chunk.number, step.head));
  }
};

template <class T>
struct KeySlices {
  T q_elements[kChunk * kSlice], k_elements[kChunk * kSlice];

  __device__ Tile<T, kSlice> q() { return {q_elements}; }
  __device__ Tile<T, kSlice> k() { return {k_elements}; }

  template <int kThreads>
  __device__ __forceinline__ void start_copies(const Job<T>& job, const Chunk& chunk,
                                               int32_t key_head, int32_t slice) {
    load_tile_async<kChunk, kThreads>(q(), chunk.rows_of<T>(job.q, key_head, slice * kSlice));
    load_tile_async<kChunk, kThreads>(k(), chunk.rows_of<T>(job.k, key_head, slice * kSlice));
  }
};

}  // namespace seamcheck::optimized::cuda::gdn
