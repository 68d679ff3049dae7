// What a call with a valid problem must satisfy before any work. All throw InvalidInput for a
// mistake, and Unsupported for a way of lying in memory that the kernels cannot read.
#pragma once

#include <cstdint>

#include "core/backend.hpp"

namespace seamcheck::optimized::parallel {

// The rank's number, and the names, types, shapes and strides of the tensors that are given.
void check_tensors(const Call& call);

// That none of the problem's tensors is missing.
void check_complete(const Call& call);

// That each row of a head starts at a multiple of `bytes`, in the tensors of the data type.
void check_row_alignment(const Call& call, int64_t bytes);

// The data, the workspace and the communicator.
void check_resources(const Call& call);

}  // namespace seamcheck::optimized::parallel
