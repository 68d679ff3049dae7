#include "optimized/cpu/convert.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace seamcheck::optimized::cpu {
namespace {

constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kBiasGap = (127U - 15U) << 23U;  // Between the exponents of fp32 and fp16.

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16U); }

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > kInfinityBits;
  return (is_nan ? bits | 0x400000U : bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
}

float from_fp16(uint16_t bits) {
  const uint32_t size = bits & 0x7FFFU;
  float value = std::bit_cast<float>((size << 13U) + kBiasGap);
  if (size < 0x400U) value = static_cast<float>(size) * 0x1p-24F;
  if (size >= 0x7C00U) value = std::bit_cast<float>(size << 13U | kInfinityBits);
  return bits == size ? value : -value;
}

uint16_t to_fp16(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16U & 0x8000U;
  const float size = std::fabs(value);
  if (std::isnan(size)) return sign | 0x7E00U;
  if (size >= 0x1p16F) return sign | 0x7C00U;
  // Floats near 1/2 are spaced like fp16's subnormals, so the sum does the rounding.
  if (size < 0x1p-14F) return sign | (std::bit_cast<uint32_t>(size + 0.5F) & 0x7FFU);
  const uint32_t bits = std::bit_cast<uint32_t>(size) - kBiasGap;
  return sign | (bits + 0xFFFU + (bits >> 13U & 1U)) >> 13U;
}

void load_fp16(float* to, const uint16_t* from, int64_t count) {
  int64_t i = 0;
#ifdef __F16C__
  for (; i + kLanes <= count; i += kLanes)
    put(to + i, _mm256_cvtph_ps(lanes_at<__m128i>(from + i)));
#endif
  for (; i < count; ++i) to[i] = from_fp16(from[i]);
}

void store_fp16(uint16_t* to, const float* from, int64_t count) {
  int64_t i = 0;
#ifdef __F16C__
  for (; i + kLanes <= count; i += kLanes) {
    const __m128i halves = _mm256_cvtps_ph(lanes_at(from + i), _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(to + i, &halves, sizeof halves);
  }
#endif
  for (; i < count; ++i) to[i] = to_fp16(from[i]);
}

[[noreturn]] void refuse(DType dtype) {
  throw std::invalid_argument("the CPU kernels do no arithmetic on " + to_string(dtype));
}

}  // namespace

void load_row(float* to, const Row& from) {
  const int64_t count = from.size;
  if (count % kLanes != 0) put(to + count / kLanes * kLanes, Lanes{});
  const auto* halves = reinterpret_cast<const uint16_t*>(from.data);
  switch (from.dtype) {
    case DType::bf16:
      std::transform(halves, halves + count, to, from_bf16);
      return;
    case DType::fp16:
      return load_fp16(to, halves, count);
    case DType::fp32:
      std::memcpy(to, from.data, count * sizeof(float));
      return;
    default:
      refuse(from.dtype);
  }
}

void store_row(const Row& to, const float* from) {
  auto* halves = reinterpret_cast<uint16_t*>(to.data);
  switch (to.dtype) {
    case DType::bf16:
      std::transform(from, from + to.size, halves, to_bf16);
      return;
    case DType::fp16:
      return store_fp16(halves, from, to.size);
    case DType::fp32:
      std::memcpy(to.data, from, to.size * sizeof(float));
      return;
    default:
      refuse(to.dtype);
  }
}

void store_row(const Row& to, const float* from, bool add) {
  if (!add) return store_row(to, from);
  if (to.dtype != DType::fp32) throw std::invalid_argument("only fp32 rows can be added to");
  auto* sums = reinterpret_cast<float*>(to.data);
  for (int64_t i = 0; i < to.size; ++i) sums[i] += from[i];
}

void load_rows(const Matrix& to, const View& from, const Piece& piece, int64_t first_row,
               int64_t head) {
  for (int64_t i = 0; i < to.rows; ++i) load_row(to[i], row_at(from, piece, first_row + i, head));
}

void store_rows(const View& to, const Piece& piece, int64_t first_row, int64_t head,
                const Matrix& from) {
  for (int64_t i = 0; i < from.rows; ++i)
    store_row(row_at(to, piece, first_row + i, head), from[i]);
}

}  // namespace seamcheck::optimized::cpu
