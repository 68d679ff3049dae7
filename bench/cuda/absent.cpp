// Takes the place of platform.cpp in a build without CUDA.
#include "bench/platform.hpp"
#include "core/error.hpp"

namespace seamcheck::bench {

std::unique_ptr<Platform> open_cuda_platform() {
  throw InvalidInput("this build has no CUDA backend");
}

}  // namespace seamcheck::bench
