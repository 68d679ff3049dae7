// Moves a batch's bytes from card to card, once the ranks have agreed on their sizes by MPI.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/communicator.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::transport {

// Used from one thread at a time. Failures throw std::runtime_error.
class Carrier {
 public:
  virtual ~Carrier() = default;

  // Rank 0 invites, and then every rank connects with that invitation.
  virtual std::string invite() = 0;
  virtual void connect(const std::string& invitation, int rank, int ranks) = 0;

  // Queues the transfers without waiting for any peer. None is empty or to this rank.
  virtual void launch(std::span<const Transfer> sends, std::span<const Transfer> receives,
                      void* stream) = 0;

  // Also ends transfers whose peer never came.
  virtual void disconnect() noexcept = 0;
};

// In seamcheck::nccl. The card must outlive it.
std::unique_ptr<Carrier> make_nccl_carrier(Device& card);

}  // namespace seamcheck::transport
