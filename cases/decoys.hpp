#pragma once

#include <vector>

#include "cases/case.hpp"

namespace seamcheck {

// The valid cases that differ from `c` in one option alone, in the order of their sequences, or in
// their strides. A backend that keeps a plan under too short a key takes one of them for `c`.
std::vector<Case> decoys_of(const Case& c);

}  // namespace seamcheck
