// Judges times that were not measured in pairs, and so may differ by the machine's drift.
#pragma once

#include <string>
#include <vector>

#include "harness/perf/gate.hpp"

namespace seamcheck::perf {

// `changes[i]` belongs to `suite[i]`. Fills in each one's `steps`, `before` and `ratio`, and
// decides those that come as unsettled, if it can. Returns what would settle the rest.
std::string judge_levels(const std::vector<const Series*>& suite, std::vector<Change>& changes,
                         const GateOptions& options);

}  // namespace seamcheck::perf
