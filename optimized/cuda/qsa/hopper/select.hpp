// Selection for compute capability 9.0, whose scores never leave the chip.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda::hopper {

// Looks at the current card and the sizes, so a sizing call gets the same answer.
bool serves(const SelectBlocks& arguments);

// Takes no workspace. Each row's ids ascend.
void select_blocks(const SelectBlocks& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda::hopper
