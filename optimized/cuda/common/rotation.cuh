#pragma once

#include <cmath>

namespace seamcheck::optimized::cuda {

// The cosine and sine. The angle is reduced in fp64: at a million positions, fp32 would be off by a
// twentieth of a radian.
__device__ __forceinline__ float2 rotation_by(double radians) {
  constexpr double kPi = 3.14159265358979323846;
  const double turns = radians * (0.5 / kPi);
  float2 rotation;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &rotation.y, &rotation.x);
  return rotation;
}

}  // namespace seamcheck::optimized::cuda
