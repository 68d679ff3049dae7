#include "optimized/transport/subgroup.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "optimized/transport/peers.hpp"

namespace seamcheck::transport {

Subgroup::Subgroup(Communicator& parent, std::vector<int> members)
    : parent_(parent),
      members_(std::move(members)),
      rank_(static_cast<int>(std::find(members_.begin(), members_.end(), parent.rank()) -
                             members_.begin())) {
  if (rank_ == size()) throw std::invalid_argument("a subgroup must hold the rank that makes it");
}

void Subgroup::start(std::span<const Transfer> sends, std::span<const Transfer> receives,
                     void* stream) {
  parent_.start(in_parent(sends), in_parent(receives), stream);
}

std::vector<Transfer> Subgroup::in_parent(std::span<const Transfer> transfers) const {
  check_peers(transfers, size());
  std::vector<Transfer> renumbered(transfers.begin(), transfers.end());
  for (Transfer& transfer : renumbered) transfer.peer = members_[transfer.peer];
  return renumbered;
}

}  // namespace seamcheck::transport
