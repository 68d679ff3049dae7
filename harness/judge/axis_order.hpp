// A file can have valid shapes though its axes were saved in another order. A backend is handed our
// own tensors, so this is asked of files alone.
#pragma once

#include "harness/judge/diagnose.hpp"

namespace seamcheck::judge {

// Names the order as the cause, if the outputs are right under it.
void diagnose_axis_order(const Evidence& evidence, Diagnosis& diagnosis);

}  // namespace seamcheck::judge
