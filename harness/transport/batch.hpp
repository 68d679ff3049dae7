// The rules of a batch, and the words for breaking them, which all transports share.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "core/communicator.hpp"

namespace seamcheck::transport {

// One rank's transfers between start() and wait(). Misuse throws CommunicationError.
struct Batch {
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  bool in_flight = false;

  void open(std::span<const Transfer> new_sends, std::span<const Transfer> new_receives, int ranks);
  void close();
  void require_closed() const;  // For a rank that returns.
};

std::string size_mismatch(int sender, std::size_t sent, int receiver, std::size_t expected);
std::string early_return(int returned, int waiting);
std::string no_answer(const std::vector<int>& ranks, double seconds);
std::string deadlock(int waiting, int peer, bool is_send);

}  // namespace seamcheck::transport
