// Selection for compute capability 9.0.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda::hopper {

// Looks at the current card and the sizes, so a sizing call gets the same answer.
bool serves(const SelectBlocks& arguments);

// Each row's ids ascend.
void select_blocks(const SelectBlocks& arguments, Context& context);

// For small indexers. Their scores never leave the chip, so they take no workspace.
bool fits_on_chip(const SelectBlocks& arguments);
void select_on_chip(const SelectBlocks& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda::hopper
