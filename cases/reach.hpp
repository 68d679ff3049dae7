// A window or a selection's budget hides no key until a sequence is long enough. In a shorter one,
// a kernel that ignores the option is right, so the case says nothing about it.
#pragma once

#include <string>
#include <vector>

#include "core/problem.hpp"

namespace seamcheck::cases {

struct Reach {
  std::string option;
  int64_t tokens = 0;  // The longest sequence in which it hides nothing.
  bool is_exceeded = false;
  std::string fill;  // One that shows a single key too many or too few, if the op has one.
};

// For each such option that the problem has switched on.
std::vector<Reach> reaches_of(const Problem& problem);

}  // namespace seamcheck::cases
