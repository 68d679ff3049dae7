// How a rank's part ended, as plain data, and what the endings of all ranks add up to.
#pragma once

#include <functional>
#include <span>
#include <string>

namespace seamcheck::transport {

struct Ending {
  enum class Kind { returned, unsupported, refused, failed };

  Kind kind = Kind::returned;
  std::string reason;

  // For an ending that the other ranks do not share.
  std::string blame(int rank) const;
};

// Calls `work`, and catches whatever it throws.
Ending ending_of(const std::function<void()>& work);

// Throws InvalidInput if every rank refused, and Unsupported if every rank declined.
void throw_if_unanimous(std::span<const Ending> endings);

}  // namespace seamcheck::transport
