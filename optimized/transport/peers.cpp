#include "optimized/transport/peers.hpp"

#include <fmt/core.h>

namespace seamcheck::transport {

void check_peers(std::span<const Transfer> transfers, int ranks) {
  for (const Transfer& transfer : transfers) {
    if (transfer.peer < 0 || transfer.peer >= ranks) {
      throw CommunicationError(
          fmt::format("a transfer names peer {}, but there are {} ranks", transfer.peer, ranks));
    }
  }
}

}  // namespace seamcheck::transport
