// A device's local kernels, made into a backend for every op, layout and parallel scheme.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/backend.hpp"
#include "optimized/kernels.hpp"

namespace seamcheck::optimized {

// The backend's flags are `extra_flags`, STRIDED_TENSORS, ZERO_PADDING, DETERMINISTIC and SCHEMES.
//
// A call runs the forward pass and then, if the problem asks for gradients, the backward pass.
std::unique_ptr<Backend> make_backend(std::string name, Kernels kernels, uint32_t extra_flags = 0);

}  // namespace seamcheck::optimized
