// What the warpgroups of a scan's block hand to each other. scan.cu describes their roles.
#pragma once

#include "optimized/cuda/gdn/hopper/tiles.cuh"
#include "optimized/cuda/gdn/scan_task.cuh"

namespace seamcheck::optimized::cuda::gdn::fused {

// In fp16, P times a small beta would lose its digits.
template <class T>
constexpr bool kScoresHoldBeta = std::is_same_v<T, bf16>;

struct alignas(16) SolverMemory {
  uint4 above[kBlocks * (kBlocks - 1) / 2][2][kWarpSize];  // Operands, as they lie in registers.
  float diagonals[kBlocks][16][20];  // The padding spreads the rows over the banks.
  float onward[kBlocks][kChunk];     // The decay from a block's last token to each later one.
};

struct RecurrenceMemory {
  static constexpr int kStages = 2;
  SliceTile sources[kStages];  // v or dO.
  SliceTile result;            // o, r or w.
};

struct RecurrenceBarriers {
  Handover<RecurrenceMemory::kStages> sources;
  Handover<1> result, state;
};

// One segment and head in one direction. The list of them ends with a mark.
struct alignas(16) ListedTask : ScanTask {
  Direction direction;
  bool is_end;
};

template <bool kOutputs>
struct ScanMemory {
  // The states on their way out take the place of a fourth stage.
  static constexpr int kStages = kOutputs ? 4 : 3;
  static constexpr int kSolvedStages = 2;
  static constexpr int kTaskStages = 4;

  // K above Q, so that one product takes both.
  using Keys = Panels<2 * kChunk, kDim>;
  struct Solved {
    SliceTile inverse;
    SliceTile scores;  // P^T. For the outputs in bf16, (P beta)^T.
  };

  Keys keys[4];
  Solved solved[kSolvedStages];
  RecurrenceMemory recurrences[kSlices];
  SolverMemory first_solver;
  Gates gates[kStages];
  // With `solved`: how much of r or w a token adds to the state.
  alignas(16) float shares[kSolvedStages][kChunk];
  ListedTask tasks[kTaskStages];

  Handover<kTaskStages> queue;
  Handover<kStages> inputs;  // `keys` and `gates`. Releasing them releases `solved` too.
  Handover<kSolvedStages> solutions;
  RecurrenceBarriers barriers[kSlices];

  __device__ KeyTile& leaving_state(int recurrence) {
    return reinterpret_cast<KeyTile*>(&keys[kStages])[recurrence];
  }
  // A block with a second solver has no second recurrence.
  __device__ SolverMemory& solver(int index) {
    static_assert(sizeof(SolverMemory) <= sizeof(RecurrenceMemory));
    return index == 0 ? first_solver : reinterpret_cast<SolverMemory&>(recurrences[1]);
  }
};

}  // namespace seamcheck::optimized::cuda::gdn::fused
