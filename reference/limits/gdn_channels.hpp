// The limits of dg where each key channel has a gate of its own.
#pragma once

#include <vector>

#include "reference/limits/gdn.hpp"

namespace seamcheck::reference::limits::gdn {

// The magnitudes of an entry of r and of w at one token. They come from all channels together.
struct Factors {
  double r, w;
};

struct Roundoffs {
  double unit;
  double state_floor, gradient_floor;  // What underflow adds to the scale of an entry.
};

// A row for each token, and a column for each channel. `sizes` must have its channels.
Array channel_dg_limits(const HeadSizes& sizes, const std::vector<Factors>& factors,
                        const Precision& precision, const Roundoffs& roundoffs);

}  // namespace seamcheck::reference::limits::gdn
