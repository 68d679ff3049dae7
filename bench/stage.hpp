// One case's shards and workspaces, resident on a platform and ready to run again and again.
#pragma once

#include <vector>

#include "bench/platform.hpp"
#include "cases/case.hpp"
#include "optimized/parallel/passes.hpp"

namespace seamcheck::bench {

class Stage {
 public:
  // `inputs` are packed. Runs each pass once, which warms it up and leaves its outputs in place.
  Stage(Platform& platform, const Case& c, const TensorMap& inputs);

  Timing time(optimized::Pass pass);
  std::size_t workspace_bytes(optimized::Pass pass) const;  // Of the rank that needs most.

  // The last rows of a tensor with token axes, in the memory of rank 0.
  Tensor last_rows(const std::string& name, int64_t count);

 private:
  void* allocate(std::size_t bytes);
  void copy(void* to, const void* from, std::size_t bytes);
  void allocate_call(const Problem& problem, int rank);
  void upload(const Case& c, const TensorSpec& spec, const Tensor& packed);

  Platform& platform_;
  optimized::Kernels kernels_;
  transport::Handle stream_;
  std::vector<transport::Handle> memory_;
  std::vector<Call> calls_;
};

}  // namespace seamcheck::bench
