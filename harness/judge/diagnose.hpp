// Says what is wrong from the outputs alone, so that it also works on a stranger's dump.
#pragma once

#include <string>
#include <vector>

#include "harness/judge/measure.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck::judge {

// A failed call, measured.
struct Evidence {
  const Observation& observation;
  const Geometry& geometry;
  const reference::Results& results;
  const std::vector<OutputErrors>& errors;
};

Diagnosis diagnose(const Observation& observation, const Geometry& geometry,
                   const reference::Results& results, const std::vector<OutputErrors>& errors);

// The pattern of the wrong values.
std::vector<std::string> locate(const Evidence& evidence);

// For ops that move rows: where the first few misplaced ones came from.
std::vector<std::string> trace_moves(const Evidence& evidence);

}  // namespace seamcheck::judge
