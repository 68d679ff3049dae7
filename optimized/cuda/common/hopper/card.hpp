// What the Hopper kernels need from the card and its driver.
#pragma once

#include <cuda.h>

#include "optimized/view.hpp"

namespace seamcheck::optimized::cuda::hopper {

// A tile lies in shared memory as panels of 64 columns, whose rows are swizzled 128-byte lines.
constexpr int kPanelColumns = 64;
constexpr int kLineBytes = 128;

// These ask about the current card.
bool card_is_hopper();
int multiprocessor_count();

bool can_map(const View& view);

// A map for copying panels of `rows` rows, at (column, row, first token, head, batch).
//
// The token axis appears twice: once for where a piece starts, and once for the row within it. The
// copy engine gives zeros for negative rows without reading them. Tiles are therefore counted from
// a piece's end, so that the partial one hangs over its start, and no other memory is ever read.
// Columns past the view's are zeros too. With several `heads`, a panel has `rows` rows of each.
CUtensorMap map_panels(const View& view, int rows, int heads = 1);

}  // namespace seamcheck::optimized::cuda::hopper
