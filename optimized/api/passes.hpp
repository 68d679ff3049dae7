// Plans for callers that name ops, options and tensors by strings, as the judge does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/backend.hpp"
#include "optimized/api/plan.hpp"

namespace seamcheck::optimized {

// The plan for a call: with a capacity that it just fits on one rank, and with its shard otherwise.
// Later calls may differ from it only in their data, workspace, stream and communicator. A call
// need not hold the tensors that its pass leaves alone.
class CallPlan {
 public:
  // Throws InvalidInput for a bad problem or tensor, and Unsupported for one that the kernels or
  // the scheme do not serve. It reads no data, and ranks with like tensors get the same answer.
  CallPlan(const Kernels& kernels, const Call& call);

  std::size_t workspace_bytes(const Call& call, Pass pass) const;
  // Puts the offsets or the tables at the start of the workspace, where run() reads and keeps them.
  void upload(const Call& call) const;
  void run(const Call& call, Pass pass) const;

 private:
  void queue(const Call& call, Pass pass, Context& context) const;
  std::vector<View> views_of(const Call& call) const;
  std::span<const std::byte> constants() const;

  Kernels kernels_;
  UntypedPlan plan_;
  std::vector<int32_t> offsets_;  // Of each layout: running sums and padded ones, or lengths.
  struct Stored {
    std::size_t start = 0;
    bool is_padded = false;
  };
  std::vector<Stored> stored_;
};

// Each of these makes a CallPlan. The workspace of run_pass() is aligned to 256 bytes, and holds
// nothing from one pass to the next. Every rank must run the same pass.
void check_call(const Kernels& kernels, const Call& call);
std::size_t pass_workspace_bytes(const Kernels& kernels, const Call& call, Pass pass);
void run_pass(const Kernels& kernels, const Call& call, Pass pass);

// For each token of a rank's shard, its index on the whole token axis (T or S).
std::vector<int64_t> partition_index_map(const Layout& layout, const Sharding& sharding, int rank);

}  // namespace seamcheck::optimized
