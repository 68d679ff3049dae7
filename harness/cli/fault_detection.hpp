// Puts the standard matrix to known faults, each until its first failure.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/faults/faults.hpp"

namespace seamcheck::cli {

struct Detection {
  std::string check;  // The name of a Check, or "error" for a crash or a hang.
  std::string descriptor;
  std::string reason;
  int64_t case_number = 0;  // From 1.
};

// One entry for each fault, empty if it survived.
using Detections = std::vector<std::optional<Detection>>;

Detections detect_with_judge(const std::vector<KnownFault>& faults);

// The usual test, for comparison: the same valid cases with even lengths, no padding and normal
// data, and every output held to the sound kernel's by allclose(atol = rtol = 1e-2).
Detections detect_with_allclose(const std::vector<KnownFault>& faults);

}  // namespace seamcheck::cli
