// How a warpgroup scores 64 candidates against a block's queries, and in what order it takes them.
//
// Keys go from global memory straight into registers, as the left operand. That leaves shared
// memory to the shortlists, and lets any 64 keys make a step.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/cuda/common/hopper/tiles.cuh"
#include "optimized/cuda/common/tables.cuh"

namespace seamcheck::optimized::cuda::hopper {

constexpr int kIndexHeads = 4;  // Fewer are filled up with zeros.
constexpr int kIndexDim = 128;

constexpr int kSelectQueries = 32;
constexpr int kSelectGroups = 4;
constexpr int kSelectThreads = kSelectGroups * kGroupThreads;

// A thread scores two keys against this many queries, numbered j.
constexpr int kLaneQueries = kSelectQueries / 4;
template <class Entry>
__device__ __forceinline__ Entry& for_lane_query(Entry (&entries)[kSelectQueries], int j) {
  return (entries + lane_index() % 4 * 2)[j / 2 * 8 + j % 2];
}

// Row head * kSelectQueries + query.
using QueryPanels = Panels<kIndexHeads * kSelectQueries, kIndexDim>;
using Products = float[kIndexHeads * kLaneQueries * 2];

// Step s takes the ids tooth * steps + s * stride % steps, for 64 teeth. So any number of first
// steps are a fair sample of a row, even if its scores rise or fall with the id.
class Comb {
 public:
  __device__ __forceinline__ explicit Comb(uint32_t candidates) {
    // Rounding gives neighbouring blocks one order, so that they share keys in the cache. An odd
    // distance between teeth does not resonate with periods that are powers of two.
    constexpr int kLeadingBits = 7;
    const uint32_t least = ceil_div(candidates, kGroupRows);
    const uint32_t unit = 1U << max(32 - __clz(least) - kLeadingBits, 0);
    steps_ = ceil_div(least, unit) * unit | 1;
    constexpr float kGoldenSection = 0.618034F;
    stride_ = __float2uint_rn(steps_ * kGoldenSection);
    while (!coprime(steps_, stride_)) ++stride_;
    leap_ = kSelectGroups * stride_ % steps_;
  }

  __device__ __forceinline__ uint32_t steps() const { return steps_; }
  __device__ __forceinline__ uint32_t id(int slot) const { return id_ + slot * 8 * steps_; }

  // A warpgroup takes every kSelectGroups-th step.
  __device__ __forceinline__ void start(int group) {
    offset_ = group * stride_ % steps_;
    id_ = row_in_group(0) * steps_ + offset_;
  }
  __device__ __forceinline__ void advance() {
    const uint32_t move = offset_ + leap_ < steps_ ? leap_ : leap_ - steps_;
    offset_ += move;
    id_ += move;
  }

 private:
  __device__ __forceinline__ static bool coprime(uint32_t a, uint32_t b) {
    while (b != 0) {
      const uint32_t rest = a % b;
      a = b;
      b = rest;
    }
    return a == 1;
  }

  uint32_t steps_;
  uint32_t stride_;
  uint32_t leap_;
  uint32_t offset_ = 0;
  uint32_t id_ = 0;
};

// A lane reads 16 neighbouring bytes of a key, which are not the channels that wgmma expects of it.
// The queries' channels are permuted to match. The whole block calls.
template <class T>
__device__ __forceinline__ void load_queries(QueryPanels& panels, const View& q, const Piece& piece,
                                             int32_t first_row) {
  constexpr int kChunks = kIndexDim / 8;
  static_assert(kSelectThreads == kSelectQueries * kChunks);
  const int query = threadIdx.x / kChunks;
  const int chunk = threadIdx.x % kChunks;
  uint4 heads[kIndexHeads] = {};
#pragma unroll
  for (int head = 0; head < kIndexHeads; ++head) {
    if (first_row + query >= piece.rows || head >= q.heads) continue;
    heads[head] =
        reinterpret_cast<const uint4*>(row_of<T>(q, piece, first_row + query, head))[chunk];
  }
#pragma unroll
  for (int head = 0; head < kIndexHeads; ++head) {
    uint32_t words[4] = {heads[head].x, heads[head].y, heads[head].z, heads[head].w};
    transpose_in_quads(words);
    const uint32_t place = panels.offset(head * kSelectQueries + query, (chunk ^ query % 8) * 8);
    *reinterpret_cast<uint4*>(panels.bytes + place) = {words[0], words[1], words[2], words[3]};
  }
  fence_async_proxy();
}

// A thread's quarter of two keys. Neighbouring keys load their parts in swapped pairs, so that they
// pass through different banks of the cache.
template <class T>
class KeyPair {
 public:
  __device__ __forceinline__ KeyPair(const View& keys, const Piece& piece)
      : first_(reinterpret_cast<const char*>(row_of<T>(keys, piece, 0, 0) + lane_index() % 8 * 8)),
        stride_(keys.token_stride * sizeof(T)) {
    asm("" : "+l"(first_));  // Keeps the compiler from taking the address apart.
  }

  __device__ __forceinline__ void load(int slot, uint32_t id) {
    const auto* from = reinterpret_cast<const uint4*>(first_ + uint64_t{id} * stride_);
    const uint4* pair[2] = {from, from + (swapped() ? -4 : 4)};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      parts_[slot][part] = __ldg(pair[part % 2] + part / 2 * 8);
    }
  }

  __device__ __forceinline__ void multiply(Products& products, const QueryPanels& queries) const {
    // The words must change registers anyway. Without the swap to undo, the compiler would move
    // them right after their loads, and wait for them there.
    uint32_t fragments[2 * kParts][4];
#pragma unroll
    for (int i = 0; i < 2 * kParts * 4; ++i) {
      const auto word = [&](int part) {
        const uint4& four = parts_[i % 2][part];
        const uint32_t words[4] = {four.x, four.y, four.z, four.w};
        return words[i / 2 % 4];
      };
      fragments[i / 4][i % 4] = swapped() ? word(i / 8 ^ 1) : word(i / 8);
    }
    const auto right = queries.operand<false>(0, 0);
    pin(fragments);
    begin_product();
#pragma unroll
    for (int k = 0; k < kIndexDim; k += 16) {
      wgmma<T>(products, fragments[k / 16], moved(right, queries.offset(0, k)), k > 0);
    }
    end_product();
    wait_for_products<0>(products);
  }

 private:
  static constexpr int kParts = kIndexDim / 32;

  __device__ __forceinline__ static bool swapped() { return (lane_index() & 4) != 0; }

  const char* first_;
  uint32_t stride_;
  uint4 parts_[2][kParts];
};

// The bits of a multiple of the score. x + |x| is twice max(x, 0), at twice its rate; the one
// maximum that is left turns NaN into 0.
__device__ __forceinline__ int32_t score_of(const Products& products, int j, int slot) {
  const auto rectified = [&](int head) {
    const float product = products[head * kLaneQueries * 2 + j / 2 * 4 + slot * 2 + j % 2];
    return product + fabsf(product);
  };
  float total = rectified(0);
#pragma unroll
  for (int head = 1; head < kIndexHeads; ++head) total += rectified(head);
  return __float_as_int(fmaxf(total, 0));
}

}  // namespace seamcheck::optimized::cuda::hopper
