// A warpgroup finds what a chunk needs and that does not depend on the state: P, and the inverse
// X of I - N, where N is -L beta going forward and -beta L going back.
//
// One product gives K K^T and K Q^T, so warp J holds the blocks of N and P in column J, transposed.
// X comes from substitution, since a series in powers of N would cancel badly when keys repeat.
// It is in fp32 within 8 x 8 blocks on the diagonal, and has operands in TF32 elsewhere. Warp J
// finds X_JJ, and then warp I finds row I of the 16 x 16 blocks:
//
//     X_IJ = (sum over J < M <= I of  X_IM N_MJ)  X_JJ
#pragma once

#include "optimized/cuda/gdn/hopper/scan_memory.cuh"
#include "optimized/cuda/gdn/hopper/tf32.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

template <class T, Direction kDirection, bool kOutputs>
class Solver {
 public:
  using Memory = ScanMemory<kOutputs>;

  __device__ __forceinline__ Solver(Memory& memory, int index)
      : memory_(memory), own_(memory.solver(index)), barrier_(1 + index) {}

  __device__ __forceinline__ void solve(uint32_t step) {
    const auto& keys = memory_.keys[step % Memory::kStages];
    const Gates& gates = memory_.gates[step % Memory::kStages];
    auto& solved = memory_.solved[step % Memory::kSolvedStages];
    memory_.inputs.wait_until_full(step);
    Products products;
    const auto tile = keys.template operand<kOverColumns>(0, 0);
    begin_product();
#pragma unroll
    for (int k = 0; k < kDim; k += 16) {
      wgmma<T>(products, moved(tile, keys.offset(0, k)), moved(tile, keys.offset(0, k)), k > 0);
    }
    end_product();
    const Weights weights = find_weights(gates);
    named_barrier_sync(barrier_, kGroupThreads);  // The last chunk's blocks have been read.
    wait_for_products<0>(products);

    Fragments scores;
    as_warp([&](auto warp) { weigh<decltype(warp)::value>(products, weights, gates, scores); });
    invert_diagonal();
    named_barrier_sync(barrier_, kGroupThreads);
    as_warp([&](auto warp) {
      constexpr int kWarp = decltype(warp)::value;
      Fragments inverse;
      invert_row<kWarp>(inverse);
      memory_.inputs.wait_for_room(step + Memory::kStages - Memory::kSolvedStages);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        if (block <= kWarp) store_own_block(solved.inverse, block, inverse);
        if (kScores && block >= kWarp) store_own_block(solved.scores, block, scores);
      }
      if (kWarp == 0) find_shares(gates, memory_.shares[step % Memory::kSolvedStages]);
    });
    memory_.solutions.publish(step);
    memory_.inputs.release(step);
  }

 private:
  static constexpr bool kScores = kOutputs || kDirection == kBackward;
  static constexpr bool kWeightsHoldBeta =
      kDirection == kForward && (!kScores || kScoresHoldBeta<T>);
  using Products = float[kScores ? 2 * kSums : kSums];

  struct alignas(16) Octet {
    float values[8];
  };

  // D^T. Beyond the diagonal block it is `to_edge`, by row, times SolverMemory::onward.
  struct Weights {
    Accumulator diagonal;
    float to_edge[2];
  };

  __device__ static constexpr int index_above(int row, int column) {
    return column * (column - 1) / 2 + row;
  }

  // Each warp has its own number of blocks, and branches between them would hold up its loads.
  template <class Body>
  __device__ __forceinline__ void as_warp(Body body) const {
    if (warp_ == 0) return body(std::integral_constant<int, 0>{});
    if (warp_ == 3) return body(std::integral_constant<int, 3>{});
    if (warp_ == 1) return body(std::integral_constant<int, 1>{});
    body(std::integral_constant<int, 2>{});
  }

  __device__ __forceinline__ Weights find_weights(const Gates& gates) const {
    const float edge_high = gates.log_high[16 * warp_ + 15];
    const float edge_low = gates.log_low[16 * warp_ + 15];
    const float2 high = reinterpret_cast<const float2*>(gates.log_high)[lane_index()];
    const float2 low = reinterpret_cast<const float2*>(gates.log_low)[lane_index()];
    const ByRow row_high(gates.log_high), row_low(gates.log_low), beta(gates.beta);
    const ByColumn<1> column_high(gates.log_high, warp_), column_low(gates.log_low, warp_);
    const auto weight = [&](int e, float to_high, float to_low) {
      const float decay = fast_exp2((to_high - row_high[e]) + (to_low - row_low[e]));
      return kWeightsHoldBeta ? decay * beta[e] : decay;
    };
    Weights weights{{}, {weight(0, edge_high, edge_low), weight(2, edge_high, edge_low)}};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      // Elements 2 and 3 lie below the diagonal in every lane, and 4 and 5 above it.
      if (e / 2 == 1) continue;
      const float value = weight(e, column_high[e], column_low[e]);
      const bool counts = e / 2 == 2 || Accumulator::column(e % 2) >= Accumulator::row(0);
      weights.diagonal[e] = counts ? value : 0.0F;
    }
    reinterpret_cast<float2*>(own_.onward[warp_])[lane_index()] = {
        fast_exp2((high.x - edge_high) + (low.x - edge_low)),
        fast_exp2((high.y - edge_high) + (low.y - edge_low))};
    return weights;
  }

  __device__ __forceinline__ static void find_shares(const Gates& gates, float* shares) {
#pragma unroll
    for (int first = 0; first < kChunk; first += kWarpSize) {
      const int i = first + lane_index();
      shares[i] = gates.beta[i] * (kDirection == kForward ? gates.exit[i] : -gates.entry[i]);
    }
  }

  __device__ __forceinline__ static void round_block(Fragments& to, int block,
                                                     const Accumulator& c) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) to[block][e / 2] = pack<T>(c[e], c[e + 1]);
  }
  __device__ __forceinline__ static void store_own_block(SliceTile& tile, int block,
                                                         const Fragments& from) {
    store_matrices(shared_address(&tile) + block_offset(block), from[block]);
  }

  __device__ __forceinline__ float2& diagonal_pair(int block, int e) const {
    return reinterpret_cast<float2&>(
        own_.diagonals[block][Accumulator::row(e)][Accumulator::column(e)]);
  }

  // Gives the warp's blocks of P^T, and leaves those of N^T in shared memory.
  template <int kWarp>
  __device__ __forceinline__ void weigh(const Products& products, const Weights& weights,
                                        const Gates& gates, Fragments& scores) const {
    const ByColumn onward(own_.onward[kWarp]), column_beta(gates.beta);
    const ByRow row_beta(gates.beta);
#pragma unroll
    for (int block = kWarp; block < kBlocks; ++block) {
      Accumulator n, p;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int i = 8 * block + e;
        const float weight =
            block == kWarp ? weights.diagonal[e] : weights.to_edge[slot_of(e)] * onward[i];
        n[e] = -products[i] * weight;
        if (!kWeightsHoldBeta) n[e] *= kDirection == kForward ? row_beta[e] : column_beta[i];
        if constexpr (kScores) p[e] = products[kSums + i] * weight;
      }
      if constexpr (kScores) round_block(scores, block, p);
      if (block == kWarp) {
#pragma unroll
        for (const int e : {0, 4, 6}) diagonal_pair(block, e) = {n[e], n[e + 1]};
        continue;
      }
      const auto [bits] = round_to_tf32(n);
      auto& parked = own_.above[index_above(kWarp, block)];
      parked[0][lane_index()] = {bits[0], bits[1], bits[2], bits[3]};
      parked[1][lane_index()] = {bits[4], bits[5], bits[6], bits[7]};
    }
  }

  // From U = N_JJ^T to Z = X_JJ^T, in place and by quarters: Z_01 = Z_00 U_01 Z_11. A lane finds a
  // row of Z_00 and a column of Z_11, and keeps the two elements that it has in an operand.
  __device__ __forceinline__ void invert_diagonal() const {
    auto& block = own_.diagonals[warp_];
    const int lane = fresh_lane_index();
    const float2 corner = diagonal_pair(warp_, 4);
    float row[8], column[8];
#pragma unroll
    for (int m = 0; m < 8; ++m) row[m] = column[m] = m == lane / 4 ? 1.0F : 0.0F;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 7; ++i) {
      const auto forth = reinterpret_cast<const Octet&>(block[i][0]);
      const auto back = reinterpret_cast<const Octet&>(block[14 - i][8]);
#pragma unroll
      for (int m = 7; m > 0; --m) {
        if (m > i) row[m] += row[i] * forth.values[m];
        if (m > 6 - i) column[6 - i] += back.values[m] * column[m];
      }
    }
    const auto own_pair = [&](const float(&x)[8]) {
      const bool odd = lane % 2 != 0;
      const float2 low{odd ? x[2] : x[0], odd ? x[3] : x[1]};
      const float2 high{odd ? x[6] : x[4], odd ? x[7] : x[5]};
      return lane % 4 < 2 ? low : high;
    };
    const float2 first = own_pair(row);
    const float2 last = own_pair(column);  // Transposed.
    const float2 between = multiply_quarters(first, multiply_quarters(last, corner));
    __syncwarp();
    diagonal_pair(warp_, 0) = first;
    diagonal_pair(warp_, 4) = between;
    block[Accumulator::column(4)][Accumulator::row(2)] = last.x;
    block[Accumulator::column(5)][Accumulator::row(2)] = last.y;
  }

  template <int kWarp>
  __device__ __forceinline__ void invert_row(Fragments& inverse) const {
    Accumulator sums[kBlocks], x[kBlocks];
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (e / 2 == 2) continue;
      x[kWarp][e] = own_.diagonals[kWarp][Accumulator::column(e)][Accumulator::row(e)];
    }
#pragma unroll
    for (int m = kWarp; m > 0; --m) {
      const Tf32Block left = round_to_tf32(x[m]);
#pragma unroll
      for (int j = m - 1; j >= 0; --j) {
        const auto& parked = own_.above[index_above(j, m)];
        const uint4 halves[2] = {parked[0][lane_index()], parked[1][lane_index()]};
        multiply_tf32(sums[j], left, bits_as<Tf32Block>(halves));
      }
      Accumulator diagonal;
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        if (e == 2) continue;
        const float2 pair = diagonal_pair(m - 1, e);
        diagonal[e] = pair.x;
        diagonal[e + 1] = pair.y;
      }
      multiply_tf32(x[m - 1], round_to_tf32(sums[m - 1]), round_to_tf32(diagonal));
    }
#pragma unroll
    for (int m = 0; m <= kWarp; ++m) round_block(inverse, m, x[m]);
  }

  Memory& memory_;
  SolverMemory& own_;
  const int barrier_;
  const int warp_ = group_warp();
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
