// The least that any implementation must do, over all ranks together.
#pragma once

#include "bench/suite.hpp"

namespace seamcheck::bench {

struct Work {
  double flops = 0;  // A multiply-add is two. Masked pairs count for nothing.
  double bytes = 0;  // Each input read once, and each output written once.
};

Work work_of(const Problem& problem, Direction direction);

}  // namespace seamcheck::bench
