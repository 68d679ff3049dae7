#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/offsets.hpp"

namespace seamcheck::optimized::cuda {

void read_offsets(const ReadOffsets& arguments, Context& context);
void move_rows(const MoveRows& arguments, Context& context);
void sum_rows(const SumRows& arguments, Context& context);

}  // namespace seamcheck::optimized::cuda
