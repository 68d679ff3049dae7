// How one process's part of a run ended. Every process gets all the reports, so all of them reach
// the same verdict.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "harness/transport/ending.hpp"

namespace seamcheck::transport {

struct Report {
  enum class State {
    returned,
    at_fault,  // `failure` is a first cause.
    released,  // It stopped because another rank had failed.
    waiting,   // At the deadline it waited for a peer, as `failure` says.
    late,      // At the deadline it was busy.
  };

  State state = State::returned;
  bool launched = false;  // It gave the carrier work.
  Ending ending;
  std::string failure;

  std::string encode() const;
  static Report decode(const std::string& bytes);
};

// Throws what ThreadRanks::run() would. The first `ranks` processes took part; one that gave no
// report counts as late.
void throw_on_failure(std::span<const std::optional<Report>> reports, int ranks, double seconds);

}  // namespace seamcheck::transport
