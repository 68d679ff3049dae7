#include "harness/transport/batch.hpp"

#include <fmt/core.h>

#include "optimized/transport/peers.hpp"

namespace seamcheck::transport {

void Batch::open(std::span<const Transfer> new_sends, std::span<const Transfer> new_receives,
                 int ranks) {
  if (in_flight) throw CommunicationError("start() was called with a batch still in flight");
  check_peers(new_sends, ranks);
  check_peers(new_receives, ranks);
  sends.assign(new_sends.begin(), new_sends.end());
  receives.assign(new_receives.begin(), new_receives.end());
  in_flight = true;
}

void Batch::close() {
  if (!in_flight) throw CommunicationError("wait() was called with no batch in flight");
  in_flight = false;
}

void Batch::require_closed() const {
  if (in_flight) throw CommunicationError("it returned without waiting for its last batch");
}

std::string size_mismatch(int sender, std::size_t sent, int receiver, std::size_t expected) {
  return fmt::format("rank {} sent {} bytes where rank {} expected {}", sender, sent, receiver,
                     expected);
}

std::string early_return(int returned, int waiting) {
  return fmt::format("rank {} returned early: rank {} still waits for it", returned, waiting);
}

std::string no_answer(const std::vector<int>& ranks, double seconds) {
  std::string names;
  for (const int rank : ranks) names += fmt::format("{}{}", names.empty() ? "" : ", ", rank);
  return fmt::format("rank{} {} did not answer within {:.3g} s", ranks.size() == 1 ? "" : "s",
                     names, seconds);
}

std::string deadlock(int waiting, int peer, bool is_send) {
  return fmt::format("deadlock: rank {} waits to {} rank {}, which waits for something else",
                     waiting, is_send ? "send to" : "receive from", peer);
}

}  // namespace seamcheck::transport
