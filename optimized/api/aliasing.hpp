#pragma once

#include <cstdint>
#include <limits>

#include "optimized/view.hpp"

namespace seamcheck::optimized {

// The bytes of a view, which must outlive it. A default one has none.
class Footprint {
 public:
  Footprint() = default;
  explicit Footprint(const View& view);

  // Views that only interleave, as slices of one buffer do, share no byte.
  bool shares_byte_with(const Footprint& other) const {
    return first_ <= other.last_ && other.first_ <= last_ && shares_within_bounds(other);
  }

 private:
  bool shares_within_bounds(const Footprint& other) const;

  const View* view_ = nullptr;
  int64_t first_ = std::numeric_limits<int64_t>::max();
  int64_t last_ = std::numeric_limits<int64_t>::min();
};

}  // namespace seamcheck::optimized
