// The library's front: any op's forward or backward pass, on one rank, over a device's kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/backend.hpp"
#include "optimized/kernels.hpp"

namespace seamcheck::optimized {

// `forward` reads the op's inputs and writes its outputs. `backward` needs `problem.gradients`; it
// reads the inputs, the outputs' gradients and, for attention, `o`, `lse` and `blocks`, and writes
// the inputs' gradients. A call need not hold the tensors that its pass leaves alone.
enum class Pass { forward, backward };

// Throws InvalidInput for a bad problem or tensor, and Unsupported for one that the kernels or the
// scheme do not serve. It reads no data, and ranks with like tensors get the same answer.
void check_call(const Kernels& kernels, const Call& call);

// The workspace that run_pass() needs on this rank. It reads no data and sends nothing.
std::size_t pass_workspace_bytes(const Kernels& kernels, const Call& call, Pass pass);

// Checks the call, and queues the pass on its stream. Every rank must run the same pass. The
// workspace is aligned to 256 bytes, and holds nothing from one pass to the next.
void run_pass(const Kernels& kernels, const Call& call, Pass pass);

// For each token of a rank's shard, its index on the whole token axis (T or S).
std::vector<int64_t> partition_index_map(const Layout& layout, const Sharding& sharding, int rank);

}  // namespace seamcheck::optimized
