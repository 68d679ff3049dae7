// One case's shards and workspaces, resident on a platform and ready to run again and again.
#pragma once

#include <vector>

#include "bench/platform.hpp"
#include "cases/case.hpp"
#include "optimized/api/passes.hpp"

namespace seamcheck::bench {

// Shapes and dense strides, but no data.
Call dense_call(const Problem& problem, int rank);

// Allocations that live as long as this does, and blocking copies.
class DeviceMemory {
 public:
  explicit DeviceMemory(transport::Device& device) : device_(device) {}

  void* allocate(std::size_t bytes) { return memory_.emplace_back(device_.allocate(bytes)).get(); }
  void copy(void* to, const void* from, std::size_t bytes) {
    device_.copy(to, from, bytes, stream_.get());
    device_.synchronize(stream_.get());
  }

 private:
  transport::Device& device_;
  transport::Handle stream_ = device_.make_stream();
  std::vector<transport::Handle> memory_;
};

class DeviceCase {
 public:
  // `inputs` are packed. Runs each pass once, which warms it up and leaves its outputs in place.
  DeviceCase(Platform& platform, const Case& c, const TensorMap& inputs);

  Timing time(optimized::Pass pass);
  std::size_t workspace_bytes(optimized::Pass pass) const;  // Of the rank that needs most.

  // The last rows of a tensor with token axes, in the memory of rank 0.
  Tensor last_rows(const std::string& name, int64_t count);

 private:
  void allocate_call(const Problem& problem, int rank);
  void upload(const Case& c, const TensorSpec& spec, const Tensor& packed);

  Platform& platform_;
  DeviceMemory memory_;
  std::vector<Call> calls_;
  std::vector<optimized::CallPlan> plans_;
};

}  // namespace seamcheck::bench
