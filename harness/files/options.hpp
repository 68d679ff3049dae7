// The part of a problem that a file states in its attributes and in the names of its tensors.
#pragma once

#include "harness/files/contents.hpp"

namespace seamcheck::files {

// The op, its type, format, sharding and options. Refuses names that look like a misspelling or
// like an option that would change the result, and notes the other unknown ones.
Problem read_options(Contents& contents);

Promises read_promises(const Settings& settings, DType data);

// Sets `gradients` and `extras`, and drops the inputs that the given outputs have no use for.
// Refuses unknown and missing tensors. An input that is absent afterwards stands for zeros.
void choose_tensors(Contents& contents, Problem& problem);

}  // namespace seamcheck::files
