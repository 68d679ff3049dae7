#pragma once

#include <span>

#include "core/communicator.hpp"

namespace seamcheck::transport {

// Throws CommunicationError unless every peer is one of `ranks` ranks.
void check_peers(std::span<const Transfer> transfers, int ranks);

}  // namespace seamcheck::transport
