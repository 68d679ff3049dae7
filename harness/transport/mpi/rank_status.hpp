// How one process's part of a run ended. Every process gets all the statuses, so all of them reach
// the same verdict.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "harness/transport/outcome.hpp"

namespace seamcheck::transport {

struct RankStatus {
  enum class State {
    returned,
    at_fault,  // `failure` is a first cause.
    released,  // It stopped because another rank had failed.
    waiting,   // At the deadline it waited for a peer, as `failure` says.
    late,      // At the deadline it was busy.
  };

  State state = State::returned;
  bool launched = false;  // It gave the GPU transport work.
  Outcome outcome;
  std::string failure;

  std::string encode() const;
  static RankStatus decode(const std::string& bytes);
};

// Throws what ThreadRanks::run() would. The first `ranks` processes took part; one that gave no
// status counts as late.
void throw_on_failure(std::span<const std::optional<RankStatus>> statuses, int ranks,
                      double seconds);

}  // namespace seamcheck::transport
