#pragma once

#include "seamcheck/harness/judge/case_runner.hpp"

namespace seamcheck {

// The smallest case found within about `seconds` whose failure is of the same kind as `failure`,
// which is the verdict on `failing`.
Case shrink(const Case& failing, const Verdict& failure, CaseRunner& runner, double seconds);

}  // namespace seamcheck
