// The part of a problem that a file implies by its offsets and the shapes of its tensors.
#pragma once

#include "harness/files/contents.hpp"

namespace seamcheck::files {

// Sets the layouts and the sizes. Afterwards the problem is valid and within the memory limit, and
// each stored array has the elements of its tensor or shard, in order.
void infer_shapes(Contents& contents, Problem& problem);

}  // namespace seamcheck::files
