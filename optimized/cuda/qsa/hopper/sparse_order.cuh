// A fixed order for the sums of dk and dv.
//
// Tiles form a chain, from the last to the first. Their lists ascend, so one number says how far a
// tile has come: it and all before it have added to the blocks below that number. A step adds once
// the tile before has passed all of its blocks.
//
// A tile then runs about two steps behind the one before, which leaves one chain too slow for the
// card. So key heads run side by side, and a sequence is cut into several chains, each with a copy
// of the sums. A chain's tiles are neighbours, so that each finds in L2 what the last one added to.
#pragma once

#include <limits>
#include <numeric>

#include "optimized/cuda/common/hopper/semaphore.cuh"
#include "optimized/cuda/common/runtime.hpp"
#include "optimized/cuda/qsa/hopper/sparse_tile.cuh"

namespace seamcheck::optimized::cuda::hopper::sparse {

// A tile, as a block of the backward pass is given it.
struct Job {
  Tile tile;
  Piece keys;
  LinkList list;
  int32_t chain;
  Semaphore* progress;
  const Semaphore* before;  // That of the tile before in the chain, if any.
};

// As it stands, it is no order.
struct SumOrder {
  uint32_t* taken = nullptr;      // Blocks may start in any order, so they take tiles from here.
  Semaphore* progress = nullptr;  // For each key head and turn.
  int32_t heads = 1;              // That run side by side.
  int32_t chains = 1;             // Of each head, at most.

  __device__ __forceinline__ bool fixed() const { return taken != nullptr; }

  // A chain of long lists has room for more tiles at once. With fewer chains they follow more
  // closely, and find more in L2. The shortest of a few lists stands for the sequence's.
  __device__ __forceinline__ int32_t chains_for(const LinkList* lists, int32_t count) const {
    constexpr int32_t kEnoughLinks = 256 * kStepLinks;  // Two steps for each of 128 blocks.
    constexpr int kSamples = 4;
    int32_t shortest = kEnoughLinks;
#pragma unroll
    for (int i = 0; i < kSamples; ++i)
      shortest = min(shortest, lists[min(count / 2 + i, count - 1)].count);
    return min(ceil_div(kEnoughLinks, max(shortest, 1) * heads), chains);
  }

  // One thread of each block calls. Successive turns go to different chains.
  __device__ __forceinline__ void take(const TileLists<LinkList>& links, Job& job) const {
    const Tiling& tiling = links.tiling;
    const Turn turn(fixed() ? atomicAdd(taken, 1) : blockIdx.x, tiling.count(), heads);
    const int32_t entry = tiling.entry_of(turn.number);
    const int32_t first = tiling.start(entry);
    const int32_t count = tiling.busy_tiles(entry);
    const int32_t place = turn.number - first;
    job.tile.queries.count = 0;
    if (place >= count) return;
    job.chain = 0;
    int32_t number = turn.number;
    if (fixed()) {
      const int32_t used = chains_for(links.lists + first, count);
      job.chain = place % used;
      number = first + job.chain * (count / used) + min(job.chain, count % used) + place / used;
      job.progress = progress + int64_t{turn.key_head} * tiling.count() + turn.number;
      job.before = place + used < count ? job.progress + used : nullptr;
    }
    job.tile = Tile(tiling, entry, number, turn.key_head);
    job.keys = links.keys.device[entry];
    job.list = links.lists[number];
  }
};

// Nothing here follows the card, so all cards sum in the same order.
inline SumOrder take_fixed_order(const TileLists<LinkList>& links, Context& context) {
  constexpr int32_t kEnoughChains = 8;
  constexpr int32_t kMostCopies = 4;
  const int64_t tiles = int64_t{links.tiling.count()} * links.key_heads;
  SumOrder order{context.take<uint32_t>(1), context.take<Semaphore>(tiles)};
  fill_bytes(order.taken, 0, sizeof(uint32_t), context);
  fill_bytes(order.progress, 0, tiles * sizeof(Semaphore), context);
  order.heads = std::gcd(links.key_heads, kEnoughChains);
  order.chains = std::min(kEnoughChains / order.heads, kMostCopies);
  return order;
}

// In shared memory, for two loading threads of different warps, so that neither waits for the
// other's trip to L2. One admits each step, and the other reports it once the computing threads
// have arrived at `added`.
class OrderKeeper {
 public:
  static constexpr int32_t kAllBlocks = std::numeric_limits<int32_t>::max();

  __device__ __forceinline__ void initialize() {
    admitted.initialize(2);
    added.initialize(kComputeThreads);
    end_blocks_[1] = 0;
  }

  // For a step whose blocks lie below `end_block`.
  __device__ __forceinline__ void admit(const Job& job, uint32_t parity, int32_t end_block) {
    if (job.before != nullptr) job.before->wait_for_at_least(end_block);
    added.wait(parity ^ 1);
    end_blocks_[parity] = end_block;
    admitted.arrive();
  }

  // Reports the step before that of `parity`.
  __device__ __forceinline__ void report(const Job& job, uint32_t parity) {
    admitted.wait(parity ^ 1);
    added.wait(parity ^ 1);
    const int32_t end_block = end_blocks_[parity ^ 1];
    admitted.arrive();  // Until now, neither barrier could move on.
    if (end_block > 0) job.progress->release(end_block);
  }

  // The reporting thread calls.
  __device__ __forceinline__ void finish(const Job& job, uint32_t parity) {
    if (job.list.count > 0) return report(job, parity);
    if (job.before != nullptr) job.before->wait_for_at_least(kAllBlocks);
    job.progress->release(kAllBlocks);
  }

  Barrier admitted, added;

 private:
  int32_t end_blocks_[2];
};

}  // namespace seamcheck::optimized::cuda::hopper::sparse
