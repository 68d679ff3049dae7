// Backends that are wrong on purpose, each in the way of a public bug report. They show that the
// matrix and the judge can fail. Each is the real CPU backend until its trigger is met.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/backend.hpp"

namespace seamcheck {

struct KnownFault {
  std::string name;
  std::string op;
  std::string report;     // "owner/repository#number" on GitHub, or where the fault was seen.
  std::string mechanism;  // What goes wrong, and when.
  std::string benign;     // A case of the op that stops short of the trigger, less the op's name.
  std::string family;
  bool in_gradients = false;  // The forward pass is right.
  bool hangs = false;
};

std::vector<KnownFault> known_faults();

// These throw InvalidInput, suggesting the nearest name.
const KnownFault& known_fault(std::string_view name);
std::unique_ptr<Backend> make_faulty_backend(std::string_view name);

}  // namespace seamcheck
