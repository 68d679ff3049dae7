// From the type in which a file stores a tensor to the type in which it is judged. Nothing is ever
// rounded: a value that the type cannot hold is refused, or made to fail.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "harness/files/archive.hpp"

namespace seamcheck::files {

// Throws InvalidInput if reading all of `arrays` would pass the memory limit.
void require_memory_for(const std::vector<StoredArray>& arrays);

// Calls `on_loss` with the flat index of each value that `dtype` cannot hold. In the result, such a
// value is one that no op gives.
Tensor convert_exactly(const Tensor& stored, DType dtype,
                       const std::function<void(int64_t index)>& on_loss);

// The least type that holds the values of both.
DType common_dtype(DType a, DType b);

// Whether 16-bit integers look like the bit patterns of 16-bit floats, not like their values.
bool looks_like_bit_patterns(const Tensor& stored);

// Whether the two have the same values, with NaN equal to NaN.
bool same_values(const Tensor& a, const Tensor& b);

}  // namespace seamcheck::files
