// A warp finds what the scans need of a chunk and value head, and that does not depend on the
// state. For each direction that is one tile, with the inverse below the diagonal and P^T on and
// above it.
//
// Both inverses come from N = (I + L beta)^-1 L, as I - N beta and I - beta N. N comes from
// substitution, since a series in powers of L would cancel badly when keys repeat. It is in fp32
// within the 16 x 16 blocks on the diagonal, and has operands in TF32 elsewhere:
//
//     N_IJ = (sum over J < M <= I of  (I - N beta)_IM L_MJ)  (I - beta N)_JJ
#pragma once

#include "optimized/cuda/gdn/hopper/homes.cuh"
#include "optimized/cuda/gdn/hopper/tf32.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// K K^T and K Q^T on and above the diagonal, in blocks as they lie in registers.
struct Overlaps {
  static constexpr int kCount = kBlocks * (kBlocks + 1) / 2;
  float4 blocks[2][kCount][2][kWarpSize];

  __device__ static constexpr int index(int row, int column) {
    return column * (column + 1) / 2 + row;
  }
  __device__ __forceinline__ void put(int which, int row, int column, const Accumulator& c) {
    auto& halves = blocks[which][index(row, column)];
    halves[0][lane_index()] = {c[0], c[1], c[2], c[3]};
    halves[1][lane_index()] = {c[4], c[5], c[6], c[7]};
  }
  __device__ __forceinline__ Accumulator get(int which, int row, int column) const {
    const auto& halves = blocks[which][index(row, column)];
    const float4 a = halves[0][lane_index()];
    const float4 b = halves[1][lane_index()];
    return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
  }
};

// First L^T, and then N. The swizzle and the padding spread it over the banks.
struct alignas(16) DiagonalBlock {
  float elements[16 * 16 + 4];

  // As `Vector`, which has at most four.
  template <class Vector>
  __device__ __forceinline__ Vector& at(int row, int column) {
    const uint32_t bytes = 4 * ((16 * row + column) ^ ((row & 2) * 4 + (row & 4) * 5));
    return *reinterpret_cast<Vector*>(reinterpret_cast<char*>(elements) + bytes);
  }
};

struct alignas(16) SolverMemory {
  DiagonalBlock diagonals[kBlocks];
  // By token: the parts of beta, and the decays from its block's first token and to the next one's.
  float applied[kChunk], remaining[kChunk], from_edge[kChunk], to_edge[kChunk];
  float score_factors[kChunk];  // Of P's columns.
};

using BlockRow = Panels<16, kChunk>;  // Of a tile, on its way out.

template <class T>
class Solver {
 public:
  __device__ __forceinline__ Solver(const Job<T>& job, const HomeMaps& maps, const Chunk& chunk,
                                    int32_t key_head, int32_t member, const Overlaps& overlaps,
                                    const Gates& gates, SolverMemory& memory, BlockRow& leaving)
      : job_(job),
        maps_(maps),
        overlaps_(overlaps),
        gates_(gates),
        memory_(memory),
        leaving_(leaving),
        skipped_(skipped_rows(chunk)) {
#pragma unroll
    for (int direction = kForward; direction <= kBackward; ++direction) {
      const HomeOfHead place(job, static_cast<Direction>(direction), key_head, member);
      has_home_[direction] = __any_sync(kAllLanes, job.homes[place.home].present());
      homes_[direction] = place.home;
      corners_[direction] = place.corner(chunk);
    }
  }

  __device__ __forceinline__ void run() {
    find_factors();
    weigh_diagonal();
    substitute();
    finish_row<0>();
    finish_row<1>();
    finish_row<2>();
    finish_row<3>();
    wait_until_committed_read();
  }

 private:
  // The thread's two rows of a block. The index is that of a sum.
  struct ByOwnRow {
    float values[2];
    __device__ __forceinline__ float operator[](int e) const { return values[slot_of(e)]; }
  };
  __device__ __forceinline__ static ByOwnRow by_row(const float* by_token, int block) {
    const float* first = by_token + 16 * block + place_of(Accumulator::row(0));
    return {{first[0], first[2]}};
  }

  __device__ __forceinline__ ByOwnRow score_factors(int block) const {
    if constexpr (!kFolds<T>) return {{1, 1}};
    return by_row(memory_.score_factors, block);
  }

  __device__ __forceinline__ float2& diagonal_pair(int block, int e) const {
    return memory_.diagonals[block].at<float2>(Accumulator::row(e), Accumulator::column(e));
  }

  // In an Accumulator, elements 2 and 3 lie below the diagonal in every lane, and 4 and 5 above it.
  __device__ __forceinline__ static bool is_below(int e) {
    return e / 2 == 1 || (e / 2 != 2 && Accumulator::column(e % 2) < Accumulator::row(0));
  }

  __device__ __forceinline__ void find_factors() {
    const int token = 2 * lane_index(), place = place_of(token);
    const auto pair = [&](auto& by_token) -> auto& {
      return reinterpret_cast<const float2&>(by_token[place]);
    };
    const float2 beta = pair(gates_.beta), high = pair(gates_.log_high), low = pair(gates_.log_low);
    const auto decays = [&](int edge, float sign) {
      const float edge_high = gates_.log_high[edge], edge_low = gates_.log_low[edge];
      return float2{fast_exp2(sign * ((high.x - edge_high) + (low.x - edge_low))),
                    fast_exp2(sign * ((high.y - edge_high) + (low.y - edge_low)))};
    };
    const float2 from_edge = decays(token / 16 * 16, 1);
    const float2 to_edge = decays(min(token / 16 * 16 + 16, kChunk - 1), -1);
    const float2 applied{applied_part<T>(beta.x), applied_part<T>(beta.y)};
    // Going back, the scan finds w times what it applies of beta.
    const float2 with_scores = job_.scans[kBackward].runs ? applied : beta;
    const auto put = [&](float* by_token, float2 values) {
      reinterpret_cast<float2&>(by_token[place]) = values;
    };
    put(memory_.from_edge, from_edge);
    put(memory_.to_edge, to_edge);
    put(memory_.applied, applied);
    put(memory_.remaining, {remaining_part<T>(beta.x), remaining_part<T>(beta.y)});
    put(memory_.score_factors, {with_scores.x * job_.scale, with_scores.y * job_.scale});
    const bool applies = (scan_applies<T>(beta.x) || token < skipped_) &&
                         (scan_applies<T>(beta.y) || token + 1 < skipped_);
    __syncwarp();
    tiles_agree_ =
        __all_sync(kAllLanes, kFolds<T> && applies && has_home_[kForward] && has_home_[kBackward]);
  }

  __device__ __forceinline__ void weigh_diagonal() {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const ByOwnRow row_high = by_row(gates_.log_high, block),
                     row_low = by_row(gates_.log_low, block);
      const ByOwnRow factors = score_factors(block);
      const ByColumn<1> high(gates_.log_high, block), low(gates_.log_low, block);
      uint32_t scores[4];
      Accumulator l = overlaps_.get(0, block, block), p = overlaps_.get(1, block, block);
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float decay = fast_exp2((high[e] - row_high[e]) + (low[e] - row_low[e]));
        l[e] *= decay;  // Only what is above the diagonal is read.
        const float score = p[e] * decay * factors[e];
        p[e] = is_below(e) ? 0.0F : score;
      }

#pragma unroll
      for (int e = 0; e < 8; e += 2) scores[e / 2] = pack<T>(p[e], p[e + 1]);
      diagonal_scores_[block] = bits_as<uint4>(scores);
#pragma unroll
      for (int e = 0; e < 8; e += 2) {
        if (e != 2) diagonal_pair(block, e) = {l[e], l[e + 1]};
      }
    }
    __syncwarp();
  }

  // Eight lanes take a block, and each finds two rows of N: N_ij is the sum over m > j of
  // (I - N beta)_im L_mj.
  __device__ __forceinline__ void substitute() const {
    auto& block = memory_.diagonals[lane_index() / 8];
    const int row = lane_index() % 8;
    const auto* betas = reinterpret_cast<const float4*>(gates_.beta + lane_index() / 8 * 16);
    float n[2][16] = {}, inverse[2][16];
#pragma unroll
    for (int j = 15; j >= 0; --j) {
      const auto element = [](const float4& quad, int i) {
        return i % 4 < 2 ? (i % 2 == 0 ? quad.x : quad.y) : (i % 2 == 0 ? quad.z : quad.w);
      };
      const float4 l[4] = {block.template at<float4>(j, 0), block.template at<float4>(j, 4),
                           block.template at<float4>(j, 8), block.template at<float4>(j, 12)};
      const float beta = element(betas[place_of(j) / 4], place_of(j));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int m = 15; m > 0; --m) {
          if (m > j && m / 8 <= half) n[half][j] += inverse[half][m] * element(l[m / 4], m);
        }
        inverse[half][j] = j / 8 == half && j % 8 == row ? 1.0F : -n[half][j] * beta;
      }
    }
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < 16; j += 4) {
        if (j / 8 > half) continue;
        block.template at<float4>(8 * half + row, j) = {n[half][j], n[half][j + 1], n[half][j + 2],
                                                        n[half][j + 3]};
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ static float identity(int e) {
    return slot_of(e) == e / 4 && Accumulator::column(e % 2) == Accumulator::row(0) ? 1.0F : 0.0F;
  }

  // (I - beta N)^T for a block on the diagonal.
  __device__ __forceinline__ Tf32Block backward_inverse(int block) const {
    const ByColumn<1> beta(gates_.beta, block);
    Accumulator x;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (e / 2 == 1) continue;
      const float n =
          memory_.diagonals[block].at<float>(Accumulator::column(e), Accumulator::row(e));
      x[e] = identity(e) - n * beta[e];
    }
    return round_to_tf32(x);
  }

  template <int kRow>
  __device__ __forceinline__ void finish_row() {
    Accumulator n[kRow + 1], sums[kRow + 1];
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      if (e == 4) continue;
      const float2 pair = diagonal_pair(kRow, e);
      n[kRow][e] = pair.x;
      n[kRow][e + 1] = pair.y;
    }
#pragma unroll
    for (int m = kRow; m > 0; --m) {
      const ByColumn<1> beta(gates_.beta, m);
      Accumulator inverse;
#pragma unroll
      for (int e = 0; e < 8; ++e) inverse[e] = (m == kRow ? identity(e) : 0.0F) - n[m][e] * beta[e];
      const Tf32Block left = round_to_tf32(inverse);
#pragma unroll
      for (int j = m - 1; j >= 0; --j) {
        if (m == kRow) above_[j][m] = round_to_tf32(weighed(0, j, m, {{1, 1}}));
        multiply_tf32(sums[j], left, above_[j][m]);
      }
      if (m == kRow) backward_inverses_[m - 1] = backward_inverse(m - 1);
      multiply_tf32(n[m - 1], round_to_tf32(sums[m - 1]), backward_inverses_[m - 1]);
    }
    FragmentA blocks[kBlocks];

#pragma unroll
    for (int block = kRow + 1; block < kBlocks; ++block) {
      blocks[block] = to_operand<T>(weighed(1, kRow, block, score_factors(kRow)));
    }
    if (__any_sync(kAllLanes, skipped_ >= 16 * (kRow + 1))) return;
    if (has_home_[kForward]) store_row<kRow, kForward>(n, blocks);
    if (has_home_[kBackward] && !tiles_agree_) store_row<kRow, kBackward>(n, blocks);
  }

  // A block of L^T or P^T above the diagonal, from that of the overlaps. Its rows take `factors`.
  __device__ __forceinline__ Accumulator weighed(int which, int row, int column,
                                                 ByOwnRow factors) const {
    const ByOwnRow to_edge = by_row(memory_.to_edge, row);
    const ByColumn<1> from_edge(memory_.from_edge, column);
#pragma unroll
    for (int slot = 0; slot < 2; ++slot) {
      factors.values[slot] *= to_edge.values[slot];
#pragma unroll
      for (int block = 1; block < kBlocks - 1; ++block) {
        if (block > row && block < column) factors.values[slot] *= memory_.to_edge[16 * block];
      }
    }
    Accumulator c = overlaps_.get(which, row, column);
#pragma unroll
    for (int e = 0; e < 8; ++e) c[e] = c[e] * factors[e] * from_edge[e];
    return c;
  }

  template <int kRow, Direction kDirection>
  __device__ __forceinline__ void store_row(const Accumulator (&n)[kRow + 1],
                                            FragmentA (&blocks)[kBlocks]) {
    const ByOwnRow by_own_row = by_row(memory_.remaining, kRow);
#pragma unroll
    for (int block = 0; block <= kRow; ++block) {
      const ByColumn<1> by_column(kDirection == kForward ? gates_.beta : memory_.applied, block);
      Accumulator inverse;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (block == kRow && e / 2 == 2) continue;
        inverse[e] = -n[block][e] * by_column[e];
        if (kDirection == kBackward) inverse[e] *= by_own_row[e];
        if (block == kRow) inverse[e] = is_below(e) ? inverse[e] : 0.0F;
      }
      blocks[block] = to_operand<T>(inverse);
    }
    // Its other quarter lies below the diagonal.
    blocks[kRow].bits[0] |= diagonal_scores_[kRow].x;
    blocks[kRow].bits[2] = diagonal_scores_[kRow].z;
    blocks[kRow].bits[3] |= diagonal_scores_[kRow].w;

    wait_until_committed_read();
    __syncwarp();
    const uint32_t own_row = shared_address(&leaving_) + block_offset(0, lane_index());
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      store_matrices(own_row ^ block * 32, blocks[block].bits);
    }
    fence_async_proxy();
    __syncwarp();
    send_row(kRow, kDirection);
    if (kFolds<T> && kDirection == kForward && tiles_agree_) send_row(kRow, kBackward);
  }

  __device__ __forceinline__ void send_row(int row, Direction direction) const {
    Corner corner = corners_[direction];
    corner.row += 16 * row;
    if (__any_sync(kAllLanes, corner.row < 0)) {
      store_last_rows<T, 1>(job_.homes[homes_[direction]], 0, corner, leaving_);
    } else if (elect_one_lane()) {
      store_tile(maps_.maps[homes_[direction]], 0, corner, leaving_);
      commit_bulk_stores();
    }
  }

  const Job<T>& job_;
  const HomeMaps& maps_;
  const Overlaps& overlaps_;
  const Gates& gates_;
  SolverMemory& memory_;
  BlockRow& leaving_;
  const int skipped_;
  bool tiles_agree_;  // As they do if the backward scan applies all of beta.
  bool has_home_[2];  // By Direction, as are the next two.
  Home homes_[2];
  Corner corners_[2];
  uint4 diagonal_scores_[kBlocks];
  Tf32Block backward_inverses_[kBlocks - 1];
  Tf32Block above_[kBlocks][kBlocks];  // L^T.
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
