// A rank's exception as plain data, and what the outcomes of all ranks add up to.
#pragma once

#include <functional>
#include <span>
#include <string>

#include "core/executor.hpp"

namespace seamcheck::transport {

// Calls `work`. The result is `ok`, or stands for whatever it throws.
Outcome outcome_of(const std::function<void()>& work);

// The message for an outcome that the other ranks do not share.
std::string blame(int rank, const Outcome& outcome);

// Throws InvalidInput if every rank refused, and Unsupported if every rank declined.
void throw_if_unanimous(std::span<const Outcome> outcomes);

}  // namespace seamcheck::transport
