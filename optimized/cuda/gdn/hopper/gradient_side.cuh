// A warpgroup's half of the gradients of a chunk and key head. The formulas are those of
// ../pair_gradients.cu and ../key_gradients.cu.
//
// Side 0 finds the gradient of Q K^T and side 1 that of K K^T, and each takes one slice of the
// columns of dq and dk. A thread holds two tokens of every result.
#pragma once

#include "optimized/cuda/gdn/hopper/gradient_memory.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

template <class T>
class GradientSide {
 public:
  __device__ __forceinline__ GradientSide(const Job<T>& job, GradientMemory& memory, int side)
      : job_(job), memory_(memory), side_(side) {}

  // `iteration` counts the block's assignments.
  __device__ __forceinline__ void run(uint32_t iteration) {
    Sums overlaps;
    start_row_products<T>(overlaps, memory_.keys[side_], 0, k());
    wait_for_products<0>(overlaps);
    round_to_fragments<T>(overlaps_, overlaps);
    pin(overlaps_);
#pragma unroll 1
    for (int32_t i = 0; i < job_.group; ++i) {
      add_head(memory_.assignment.key_head * job_.group + i, iteration * job_.group + i);
    }
    add_pairs();
    if (job_.l2norm) project(memory_.paths[((iteration + 1) * job_.group - 1) % 2]);
    const Assignment assignment = memory_.assignment;
    memory_.keys_ready.release(iteration);
    store(job_.dq, assignment, dq_);
    store(job_.dk, assignment, dk_);
  }

 private:
  using Values = GradientMemory::Values;
  static constexpr int kPeakExponent = 12;  // Where fp16 puts the largest gradient of a pair.

  // The thread's parts of one head's Paths.
  struct PathSums {
    float ending[2] = {}, to_end[2] = {};
  };

  __device__ __forceinline__ static void sync_sides() {
    named_barrier_sync(1, kSides * kGroupThreads);
  }
  __device__ __forceinline__ const KeyTile& q() const { return memory_.keys[0]; }
  __device__ __forceinline__ const KeyTile& k() const { return memory_.keys[1]; }
  __device__ __forceinline__ Operand<kOverRows> own_columns(const KeyTile& tile) const {
    return moved(tile.operand<kOverRows>(0, 0), side_ * KeyTile::kPanelBytes);
  }
  __device__ __forceinline__ static Operand<kOverColumns> by_row(const SliceTile& tile) {
    return tile.operand<kOverColumns>(0, 0);
  }

  __device__ __forceinline__ void add_head(int32_t head, uint32_t iteration) {
    Paths& paths = memory_.paths[iteration % 2];
    PathSums sums;
    Sums agreements;  // dO r^T or w r^T.
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const uint32_t step = iteration * kSlices + slice;
      const Values& values = memory_.values[step % GradientMemory::kStages];
      const Gates& gates = memory_.gates[step % GradientMemory::kStages];
      memory_.values_ready.wait_until_full(step);
      start_product<T>(agreements, by_row(values.left[side_]), by_row(values.r), slice > 0);
      add_slice(values, gates, sums);
      pin(agreements);
      if (slice == kSlices - 1) weigh_pairs(agreements, gates, sums, paths);
      memory_.values_ready.release(step);
    }
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const float ending = sum_over_lanes<4>(sums.ending[slot]);
      const float to_end = sum_over_lanes<4>(sums.to_end[slot]);
      if (lane_index() % 4 != 0) continue;
      paths.ending[side_][row_in_group(slot)] = ending;
      paths.to_end[side_][row_in_group(slot)] = to_end;
    }
    sync_after_head();
    if (side_ == 0 && warp_ == 0) store_gate_gradients(job_, memory_.assignment.chunk, head, paths);
  }

  // The products with the states.
  __device__ __forceinline__ void add_slice(const Values& values, const Gates& gates,
                                            PathSums& sums) {
    const float undo_both = undo_gain<T>(gates, kForward) * undo_gain<T>(gates, kBackward);
    const auto state = own_columns(values.states[kForward]);
    Sums product;
    start_product<T>(product, by_row(values.left[0]), state, false);
    add_product(dq_, product, q(), sums.ending,
                [&](int i) { return gates.entry[i] * job_.scale * undo_gain<T>(gates, kForward); });

    start_product<T>(product, by_row(values.left[1]), state, false);
    add_product(dk_, product, k(), sums.ending,
                [&](int i) { return -gates.entry[i] * gates.beta[i] * undo_both; });

    start_product<T>(product, by_row(values.r), own_columns(values.states[kBackward]), false);
    add_product(dk_, product, k(), sums.to_end,
                [&](int i) { return gates.exit[i] * gates.beta[i] * undo_both; });
  }

  // Calls body(i, element) for the thread's part of the side's columns of Q or K.
  template <class Body>
  __device__ __forceinline__ void for_each_element(const KeyTile& x, Body body) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t pairs[4];
      load_matrices(pairs, x.bytes + side_ * KeyTile::kPanelBytes + block_offset(block));
#pragma unroll
      for (int e = 0; e < 8; ++e) body(8 * block + e, element_of<T>(pairs, e));
    }
  }

  // Awaits `product` and adds it to the gradient of `x`, with each row times factor(its place). The
  // paths of a row are its dot product with `x`.
  template <class Factor>
  __device__ __forceinline__ void add_product(Sums& gradient, Sums& product, const KeyTile& x,
                                              float (&paths)[2], Factor factor) const {
    const float factors[2] = {factor(place_of_row(0)), factor(place_of_row(1))};
    float dots[2] = {};
    wait_for_products<0>(product);
    for_each_element(x, [&](int i, float element) {
      dots[slot_of(i)] += product[i] * element;
      gradient[i] += product[i] * factors[slot_of(i)];
    });
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) paths[slot] += dots[slot] * factors[slot];
    pin(gradient);
  }

  // Adds a head to the side's gradient of pairs, and finds the paths between the chunk's tokens.
  __device__ __forceinline__ void weigh_pairs(const Sums& agreements, const Gates& gates,
                                              PathSums& sums, Paths& paths) {
    const float undo_gains =
        undo_gain<T>(gates, kForward) * (side_ == 0 ? 1.0F : undo_gain<T>(gates, kBackward));
    const ByRow row_high(gates.log_high), row_low(gates.log_low), row_beta(gates.beta);
    const int lane = fresh_lane_index();
    const int lead = 16 * warp_ + lane / 4 - lane % 4 * 2;
    float starting[kChunk / 4] = {};
    float d_beta[2] = {};
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block > warp_) break;
      const ByColumn<1> high(gates.log_high, block), low(gates.log_low, block),
          beta(gates.beta, block);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int i = 8 * block + e;
        const int lag = lead - (i / 4 * 8 + i % 2 - slot_of(i) * 8);
        const float decay = fast_exp2((row_high[e] - high[e]) + (row_low[e] - low[e]));
        const float agreement = agreements[i] * undo_gains;
        const float gradient =
            agreement * (side_ == 0 ? job_.scale : -row_beta[e]) * (beta[e] * decay);
        // A token reads its own write through q, but not through k.
        if (lag >= side_) d_pairs_[i] += gradient;
        if (slot_of(e) == e / 4 && lag == 0) d_beta[slot_of(e)] = agreement;
        const float path = lag > 0 ? gradient * element_of<T>(overlaps_[block], e) : 0.0F;
        sums.ending[slot_of(i)] += path;
        starting[i / 4 * 2 + i % 2] += path;
      }
    }
    reinterpret_cast<float2*>(paths.starting[side_][warp_])[lane_index()] = sum_columns(starting);
    if (side_ == 1 && lane_index() / 8 == lane_index() % 4) {
      paths.d_beta[row_in_group(0)] = d_beta[0];
      paths.d_beta[row_in_group(1)] = d_beta[1];
    }
  }

  // From the thread's sums of its columns to the warp's. Lane l gets columns 2 l and 2 l + 1.
  __device__ __forceinline__ static float2 sum_columns(float (&sums)[kChunk / 4]) {
#pragma unroll
    for (int round = 0; round < 3; ++round) {
      const int half = 8 >> round;
      const bool upper = (lane_index() & 2 * half) != 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i >= half) continue;
        const float given = upper ? sums[i] : sums[i + half];
        sums[i] = (upper ? sums[i + half] : sums[i]) + __shfl_xor_sync(kAllLanes, given, 2 * half);
      }
    }
    return {sums[0], sums[1]};
  }

  __device__ __forceinline__ float gain_of_pairs() const {
    if constexpr (!std::is_same_v<T, fp16>) return 1;
    float peak = 0;
#pragma unroll
    for (const float gradient : d_pairs_) peak = fmaxf(peak, fabsf(gradient));
    peak = max_over_lanes(peak);
    if (lane_index() == 0) memory_.peaks[side_ * kGroupWarps + warp_] = peak;
    sync_sides();
    return gain_for(max_over_lanes<kSideWarps>(memory_.peaks[lane_index() % kSideWarps]),
                    kPeakExponent);
  }

  // dQ += A K and dK += A^T Q + (B + B^T) K, where the sides hold A and B.
  __device__ __forceinline__ void add_pairs() {
    const float gain = gain_of_pairs();
#pragma unroll
    for (float& gradient : d_pairs_) gradient *= gain;
    Fragments rounded;
    round_to_fragments<T>(rounded, d_pairs_);
    memory_.pairs[side_].store(0, rounded);
    fence_async_proxy();
    sync_sides();
    const SliceTile& a = memory_.pairs[0];
    const SliceTile& b = memory_.pairs[1];
    Sums to_q, to_k;
    start_product<T>(to_q, by_row(a), own_columns(k()), false);
    start_product<T>(to_k, a.operand<kOverRows>(0, 0), own_columns(q()), false);
    start_product<T>(to_k, by_row(b), own_columns(k()), true);
    start_product<T>(to_k, b.operand<kOverRows>(0, 0), own_columns(k()), true);
    wait_for_products<0>(to_q, to_k);
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      dq_[i] += to_q[i] * inverse_of_gain(gain);
      dk_[i] += to_k[i] * inverse_of_gain(gain);
    }
  }

  // With u = x / n, dx = (du - u (u . du)) / n. The sides trade their halves of the dot products in
  // the last head's Paths, which have been read.
  __device__ __forceinline__ void project(Paths& spent) {
    const auto& [chunk, key_head] = memory_.assignment;
    float inverse_norms[2][2];
#pragma unroll
    for (int x = 0; x < 2; ++x) {
      float dots[2] = {};
      for_each_element(memory_.keys[x],
                       [&](int i, float u) { dots[slot_of(i)] += u * (x == 0 ? dq_ : dk_)[i]; });
#pragma unroll
      for (int slot = 0; slot < 2; ++slot) {
        const int row = max(row_in_group(slot) - skipped_rows(chunk), 0);
        inverse_norms[x][slot] = *chunk.template at<float>(job_.inverse_norms[x], row, key_head);
        const float dot = sum_over_lanes<4>(dots[slot]);
        if (lane_index() % 4 == 0) spent.starting[side_][x][row_in_group(slot)] = dot;
      }
    }
    sync_sides();
#pragma unroll
    for (int x = 0; x < 2; ++x) {
      const auto along = [&](int slot) {
        return spent.starting[0][x][row_in_group(slot)] + spent.starting[1][x][row_in_group(slot)];
      };
      const float dots[2] = {along(0), along(1)};
      for_each_element(memory_.keys[x], [&](int i, float u) {
        float& gradient = (x == 0 ? dq_ : dk_)[i];
        gradient = (gradient - u * dots[slot_of(i)]) * inverse_norms[x][slot_of(i)];
      });
    }
  }

  __device__ __forceinline__ void store(const View& view, const Assignment& assignment,
                                        const Sums& gradient) const {
    const auto& [chunk, key_head] = assignment;
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      const int row = row_in_group(slot) - skipped_rows(chunk);
      T* to = chunk.template at<T>(view, row, key_head) + side_ * kSlice + lane_index() % 4 * 8;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int first = 16 * half + 4 * i + 2 * slot;
          words[i] = pack<T>(gradient[first], gradient[first + 1]);
        }
        transpose_in_quads(words);
        if (row >= 0) *reinterpret_cast<uint4*>(to + 32 * half) = bits_as<uint4>(words);
      }
    }
  }

  const Job<T>& job_;
  GradientMemory& memory_;
  const int side_;
  const int warp_ = group_warp();
  Fragments overlaps_;  // Q K^T or K K^T.
  Sums d_pairs_ = {}, dq_ = {}, dk_ = {};
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
