#pragma once

#include <cstdint>

namespace seamcheck::reference {

// From `begin` up to, but not including, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

}  // namespace seamcheck::reference
