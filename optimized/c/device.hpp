// What differs between the modules that export the C interface.
#pragma once

#include "optimized/kernels.hpp"

#pragma GCC visibility push(hidden)  // Each module has its own.
namespace seamcheck::optimized::c {

Kernels device_kernels();
// Readies the calling thread for planning or running.
void use_device(int card, int threads);

}  // namespace seamcheck::optimized::c
#pragma GCC visibility pop
