// Runs two benchmark programs in turn, so that the machine's drift falls on both alike.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "harness/perf/gate.hpp"

namespace seamcheck::perf {

// A program started, and failed without naming a benchmark.
struct ProgramFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Measures the named benchmarks, or all if none is named. Gives nothing once time is up.
using Program = std::function<std::optional<Run>(const std::vector<std::string>& names)>;

struct PairedOptions {
  GateOptions gate;
  std::vector<Acceptance> accepted;
  std::string commit;  // of the new program, in place of what it reports
  uint64_t seed = 0;   // for the order within each pair
};

// Measures pairs until every benchmark is settled, or time is up. A ProgramFailure of `after`
// fails the gate. Throws InvalidInput for one of `before`, or if no pair ended in time.
Comparison compare_in_pairs(const Program& before, const Program& after,
                            const PairedOptions& options);

}  // namespace seamcheck::perf
