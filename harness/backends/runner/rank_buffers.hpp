// One rank's memory, where its backend wants it: the tensors, and a guarded workspace.
#pragma once

#include <cstddef>
#include <vector>

#include "core/backend.hpp"
#include "core/executor.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::backends {

// Whether SEAMCHECK_EXACT_ALLOCATIONS is set. Each tensor, or each group that interleaves, and the
// workspace then get an allocation of their exact size, so that a sanitizer sees any overrun.
bool wants_exact_allocations();

// Buffers are kept from case to case. After a failure they may be in use until the device drains.
class RankBuffers {
 public:
  RankBuffers(transport::Device& device, bool exact) : device_(device), exact_(exact) {}

  // Points the call at its data. `bytes` holds the rank's range, from `begin`; the call says how
  // much workspace it needs, and on which stream it runs.
  void load(Call& call, const RankJob& rank, std::byte* bytes, uint8_t workspace_fill);

  // Brings everything back, and waits for it. Returns whether the workspace's guards are whole.
  bool unload(const Call& call);

 private:
  struct Buffer {
    transport::Handle memory;
    std::size_t capacity = 0;
  };
  struct Mirror {
    std::byte* host;
    std::byte* device;
    std::size_t bytes;
  };

  std::byte* reserve(Buffer& buffer, std::size_t bytes);
  void mirror_each_tensor(Call& call, const RankJob& rank, std::byte* bytes);
  void prepare_workspace(Call& call, uint8_t fill);

  transport::Device& device_;
  bool exact_;
  Buffer tensors_;
  Buffer workspace_;
  std::vector<transport::Handle> exact_allocations_;
  std::vector<Mirror> mirrors_;
  std::vector<uint8_t> guards_;
};

}  // namespace seamcheck::backends
