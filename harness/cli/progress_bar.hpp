#pragma once

#include "harness/judge/judge.hpp"

namespace seamcheck::cli {

// Draws on standard error, and wipes itself at the end. It is empty unless that is a terminal.
Progress progress_bar();

}  // namespace seamcheck::cli
