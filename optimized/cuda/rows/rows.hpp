#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"

namespace seamcheck::optimized::cuda {

// Reads `runs.host` if `runs.device` is null.
void move_rows(const MoveRows& arguments, Context& context);
void sum_rows(const SumRows& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
