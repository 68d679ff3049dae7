// Turns measured errors into a verdict.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/judge/measure.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck::judge {

// A passing verdict that names the problem's op, format, dtype and cp.
Verdict blank_verdict(const Problem& problem);

void add_finding(Verdict& verdict, Finding finding);

// Where an output is most wrong, in words and numbers.
Finding worst_of(const Observation& observation, const Geometry& geometry,
                 const OutputErrors& errors);

// Adds the findings on values and on output padding, the warnings, the ratios and the heat map.
void assess(const Observation& observation, const Geometry& geometry,
            const std::vector<OutputErrors>& errors, Verdict& verdict);

HeatMap heat_map_of(const Geometry& geometry, const OutputErrors& errors);

}  // namespace seamcheck::judge
