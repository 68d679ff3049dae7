#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

void rope(const Rope& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
