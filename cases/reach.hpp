// A window or a selection's budget hides no key until a sequence is long enough. In a shorter one,
// a kernel that ignores the option is right, so the case says nothing about it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cases/case.hpp"

namespace seamcheck::cases {

struct Reach {
  std::string option;
  int64_t tokens = 0;  // The longest sequence in which it hides nothing.
  bool is_exceeded = false;
  std::string fill;  // One that shows a single key too many or too few, if the op has one.
};

// For each such option that the problem has switched on.
std::vector<Reach> reaches_of(const Problem& problem);

// A real model's window or budget is longer than nearly all of the matrix's sequences. This gives
// a few of the cases that were fitted to one again, with a sequence that exceeds it.
std::vector<Case> lengthened(const std::vector<Case>& fitted,
                             const std::function<bool(const Case&)>& is_supported);

}  // namespace seamcheck::cases
