#pragma once

#include "harness/judge/case_runner.hpp"

namespace seamcheck {

// The smallest case found within about `seconds` whose failure is of the same kind as `failure`,
// which is the verdict on `failing`.
Case shrink(const Case& failing, const Verdict& failure, CaseRunner& runner, double seconds);

// Judges and diagnoses a shrunk case. On a few tokens different mistakes give the same outputs, so
// its cause is dropped if it does not also explain a longer case with the same settings.
Verdict explain_shrunk(const Case& smallest, CaseRunner& runner);

}  // namespace seamcheck
