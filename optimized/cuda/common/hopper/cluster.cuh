// Clusters of blocks that read the same tiles. Each block loads some of a tile's rows for all of
// them, so that L2 is read only once. A cluster of one block is an ordinary block.
#pragma once

#include "optimized/cuda/common/hopper/pipeline.cuh"

namespace seamcheck::optimized::cuda::hopper {

template <int kBlocks>
class Cluster {
 public:
  __device__ __forceinline__ static uint32_t rank() {
    uint32_t rank = 0;
    if constexpr (kBlocks > 1) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
  }

  // Of all threads that have not exited. It must come after the barriers are initialised, and again
  // before a block exits, as the others may still arrive at its barriers.
  __device__ __forceinline__ static void sync() {
    if constexpr (kBlocks > 1) {
      asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    }
  }

  // At the barrier in the same place of block `rank`.
  __device__ __forceinline__ static void arrive(Barrier& barrier, uint32_t rank) {
    if constexpr (kBlocks == 1) {
      barrier.arrive();
    } else {
      asm volatile(
          "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier.address(), rank))
          : "memory");
    }
  }

  // Stores in block `rank`, whose barrier counts the bytes.
  __device__ __forceinline__ static void send(uint32_t value, uint32_t& to, Barrier& done,
                                              uint32_t rank) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                     in_block(shared_address(&to), rank)),
                 "r"(value), "r"(in_block(done.address(), rank))
                 : "memory");
  }

  // Every block calls, with a map of kRows / kBlocks rows. Each `done` counts the whole tile.
  template <int kRows, int kColumns>
  __device__ __forceinline__ static void load(Panels<kRows, kColumns>& tile, const CUtensorMap& map,
                                              Corner corner, Barrier& done) {
    if constexpr (kBlocks == 1) {
      tile.load(map, corner, done);
    } else {
      static_assert(kRows / kBlocks % 8 == 0, "a part starts where the swizzle does");
      constexpr uint16_t kAllBlocks = (1 << kBlocks) - 1;
      const int row = rank() * (kRows / kBlocks);
#pragma unroll
      for (int column = 0; column < kColumns; column += kPanelColumns) {
        asm volatile(
            "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(
                shared_address(tile.bytes) + tile.offset(row, column)),
            "l"(&map), "r"(column), "r"(corner.row + row), "r"(corner.first_token),
            "r"(corner.head), "r"(corner.batch), "r"(done.address()), "h"(kAllBlocks)
            : "memory");
      }
    }
  }

  // For a pipeline of such tiles, which is initialised with the warpgroups of all blocks.
  template <int kStages>
  __device__ __forceinline__ static void release(Pipeline<kStages>& pipeline,
                                                 PipelineState<kStages> pipe_state) {
    __syncwarp();
    if (lane_index() < kBlocks) arrive(pipeline.empty[pipe_state.stage], lane_index());
  }

  // The tile as the tensor cores must be given it. The high bits of an address hold the block's
  // rank, and would spill into the next field of a descriptor.
  template <class Tile>
  __device__ __forceinline__ static const Tile& operand(const Tile& tile) {
    constexpr uint32_t kAddressLimit = 1 << 18;
    if constexpr (kBlocks == 1) return tile;
    return *static_cast<Tile*>(__cvta_shared_to_generic(shared_address(&tile) % kAddressLimit));
  }

 private:
  __device__ __forceinline__ static uint32_t in_block(uint32_t address, uint32_t rank) {
    uint32_t mapped = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
    return mapped;
  }
};

}  // namespace seamcheck::optimized::cuda::hopper
