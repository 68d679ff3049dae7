// Moves a batch's bytes from card to card, once the ranks have agreed on their sizes by MPI.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/communicator.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::transport {

// Used from one thread at a time. Failures throw std::runtime_error.
class GpuTransport {
 public:
  virtual ~GpuTransport() = default;

  // Rank 0 makes the id, and then every rank connects with it.
  virtual std::string unique_id() = 0;
  virtual void connect(const std::string& id, int rank, int ranks) = 0;

  // Queues the transfers without waiting for any peer. None is empty or to this rank.
  virtual void launch(std::span<const Transfer> sends, std::span<const Transfer> receives,
                      void* stream) = 0;

  // Also ends transfers whose peer never came.
  virtual void disconnect() noexcept = 0;
};

// In seamcheck::nccl_ranks. The card must outlive it.
std::unique_ptr<GpuTransport> make_nccl_transport(Device& card);

}  // namespace seamcheck::transport
