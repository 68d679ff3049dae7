// A fixed order for the sums of dk and dv.
//
// A sequence's tiles form a chain, from the last to the first. Their lists ascend, so one number
// says how far a tile has come: it and all before it have added to the blocks below that number. A
// step adds once the tile before has passed all of its blocks.
//
// A tile then runs about two steps behind the one before, which leaves one chain too slow for the
// card. So key heads run side by side, and neighbouring tiles go to separate chains, each with a
// copy of the sums.
#pragma once

#include <numeric>

#include "optimized/cuda/common/hopper/semaphore.cuh"
#include "optimized/cuda/common/runtime.hpp"
#include "optimized/cuda/qsa/hopper/sparse_tile.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {

// As it stands, it is no order.
struct SumOrder {
  uint32_t* taken = nullptr;      // Blocks may start in any order, so they take tiles from here.
  Semaphore* progress = nullptr;  // For each tile and key head.
  int32_t key_heads = 0;
  int32_t members = 0;
  int32_t heads = 1;   // That run side by side.
  int32_t chains = 1;  // Of each head.

  __device__ __forceinline__ bool fixed() const { return taken != nullptr; }
};

// Nothing here follows the card, so all cards sum in the same order.
inline SumOrder take_fixed_order(const Links& links, Context& context) {
  constexpr int32_t kEnoughChains = 8;
  constexpr int32_t kMostCopies = 4;
  const int64_t tiles = Tile::count(links);
  SumOrder order{context.take<uint32_t>(1), context.take<Semaphore>(tiles), links.key_heads,
                 links.members};
  fill_bytes(order.taken, 0, sizeof(uint32_t), context);
  fill_bytes(order.progress, 0, tiles * sizeof(Semaphore), context);
  order.heads = std::gcd(links.key_heads, kEnoughChains);
  order.chains = std::min(kEnoughChains / order.heads, kMostCopies);
  return order;
}

// In shared memory, for the one loading thread that talks to other blocks. It admits each step at
// `admitted`, and the computing threads then arrive at `added`.
class OrderKeeper {
 public:
  static constexpr int32_t kAllBlocks = std::numeric_limits<int32_t>::max();

  __device__ __forceinline__ void initialize(const SumOrder& order) {
    index = order.fixed() ? atomicAdd(order.taken, 1) : blockIdx.x;
    admitted.initialize(1);
    added.initialize(kComputeThreads);
  }

  __device__ __forceinline__ void start(const SumOrder& order, const Tile& tile) {
    own_ = order.progress + int64_t{tile.number} * order.key_heads + tile.key_head;
    const bool follows = tile.queries.rows - tile.first_query > order.chains * order.members;
    before_ = follows ? own_ + order.chains * order.key_heads : nullptr;
    end_block_ = 0;
    parity_ = 0;
  }

  // For a step whose blocks lie below `end_block`.
  __device__ __forceinline__ void admit_step(int32_t end_block) {
    if (end_block_ > 0) report_step();
    if (before_ != nullptr) before_->wait_for_at_least(end_block);
    end_block_ = end_block;
    admitted.arrive();
  }

  __device__ __forceinline__ void finish() {
    if (end_block_ > 0) return report_step();
    if (before_ != nullptr) before_->wait_for_at_least(kAllBlocks);  // The tile has no steps.
    own_->release(kAllBlocks);
  }

  Barrier admitted, added;
  uint32_t index;  // Of the block's tile.

 private:
  __device__ __forceinline__ void report_step() {
    added.wait(parity_);
    parity_ ^= 1;
    own_->release(end_block_);
  }

  Semaphore* own_;
  const Semaphore* before_;
  int32_t end_block_;  // Of the step that was admitted last.
  uint32_t parity_;
};

}  // namespace seamcheck::optimized::cuda::hopper::sparse
