#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace seamcheck {

enum class DType : int32_t { bf16, fp16, fp32, fp64, int32, int64, uint8 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::uint8:
      return 1;
    case DType::bf16:
    case DType::fp16:
      return 2;
    case DType::fp32:
    case DType::int32:
      return 4;
    default:
      return 8;
  }
}

constexpr bool is_float(DType dtype) { return dtype <= DType::fp64; }

std::string to_string(DType dtype);

// Also takes "bfloat16", "torch.bfloat16", "half" and the like.
DType parse_dtype(std::string_view text);

// Half the spacing of numbers in [1, 2): 2^-8 for bf16. It is 0 for integers.
double unit_roundoff(DType dtype);

// The least positive value, subnormals included, and the greatest finite one.
double smallest_value(DType dtype);
double largest_value(DType dtype);

// One element, or `count` neighbours. Stores round to nearest even; integers saturate.
double load(DType dtype, const void* element);
void store(DType dtype, void* element, double value);
void load(DType dtype, const void* elements, int64_t count, double* values);
void store(DType dtype, void* elements, int64_t count, const double* values);

double round_to(DType dtype, double value);

}  // namespace seamcheck
