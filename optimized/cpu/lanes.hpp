// One vector register of floats, through the compiler's vector extensions, so that the same code
// serves AVX2, SSE and NEON.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace seamcheck::optimized::cpu {

#ifdef __AVX__
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));
using LaneBits = uint32_t __attribute__((vector_size(kLanes * sizeof(float))));

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t whole_lanes(int64_t count) { return divide_up(count, kLanes) * kLanes; }

template <class Vector = Lanes>
inline Vector lanes_at(const void* from) {
  Vector lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

inline void put(float* to, Lanes lanes) { std::memcpy(to, &lanes, sizeof lanes); }
inline Lanes splat(float value) { return value - Lanes{}; }
inline Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }

// e^x = 2^n e^r with |r| <= ln(2) / 2, to about one unit in the last place. It is exactly 1 at 0,
// and exactly 0 where the result would be subnormal, -inf included.
inline Lanes exponential(Lanes x) {
  constexpr float kLowest = -87.3F;
  constexpr float kHighest = 88.0F;
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  const Lanes capped = x > kHighest ? splat(kHighest) : x;
  const Lanes shifted = capped * 1.44269504F + kRounder;
  const Lanes n = shifted - kRounder;
  const Lanes r = capped - n * kLn2High - n * kLn2Low;
  Lanes series = r * (1.0F / 5040) + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const auto power = std::bit_cast<Lanes>((std::bit_cast<LaneBits>(shifted) + 127U) << 23U);
  return x < kLowest ? Lanes{} : series * power;
}

// Reads exactly `count` elements of each.
inline float dot(const float* a, const float* b, int64_t count) {
  Lanes sums{};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += lanes_at(a + i) * lanes_at(b + i);
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

// These two touch whole lanes, as the rows of a Matrix allow.
inline void set_scaled(float* to, float factor, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) put(to + i, factor * lanes_at(from + i));
}
inline void add_scaled(float* to, float factor, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    put(to + i, lanes_at(to + i) + factor * lanes_at(from + i));
  }
}

}  // namespace seamcheck::optimized::cpu
