// A dump may pass because it cannot fail. These throw InvalidInput for such a one, with the cure.
#pragma once

#include "harness/judge/diagnose.hpp"

namespace seamcheck::judge {

// For a call that has passed: would zeros have passed too, or a kernel that ignores the boundaries?
void require_evidence(const Evidence& passed);

// Offsets that were divided by cp turn real tokens into padding, which is not judged.
void refuse_local_offsets(const Observation& observation);

}  // namespace seamcheck::judge
