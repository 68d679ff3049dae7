#include "core/dtype.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <map>

#include "core/text.hpp"

namespace seamcheck {
namespace {

const std::vector<std::string>& dtype_names() {
  static const std::vector<std::string> names = {"bf16",  "fp16",  "fp32", "fp64",
                                                 "int32", "int64", "uint8"};
  return names;
}

// A 16-bit float with `kFraction` stored bits of significand.
template <int kFraction>
struct Half {
  static constexpr int kBias = (1 << (14 - kFraction)) - 1;
  static constexpr uint64_t kInfinity = uint64_t{2 * kBias + 1} << kFraction;
  static constexpr int kDropped = 52 - kFraction;
  static constexpr uint64_t kRebias = uint64_t{1023 - kBias} << kFraction;
  static constexpr double kSubnormalStep =
      std::bit_cast<double>(uint64_t{1024 - kBias - kFraction} << 52);

  uint16_t bits = 0;

  static Half from(double value) {
    const double size = std::abs(value);
    uint64_t code = 0;
    if (std::isnan(value)) {
      code = kInfinity | (1U << (kFraction - 1));
    } else if (size < kSubnormalStep * (1 << kFraction)) {
      code = static_cast<uint64_t>(std::nearbyint(size / kSubnormalStep));
    } else {
      const auto wide = std::bit_cast<uint64_t>(size);
      const uint64_t tie_to_even = (uint64_t{1} << (kDropped - 1)) - 1 + ((wide >> kDropped) & 1);
      code = std::min(((wide + tie_to_even) >> kDropped) - kRebias, kInfinity);
    }
    return {static_cast<uint16_t>(code | (std::signbit(value) ? 0x8000 : 0))};
  }

  explicit operator double() const {
    const uint64_t code = bits & 0x7FFF;
    double size = std::bit_cast<double>((code + kRebias) << kDropped);
    if (code < (1U << kFraction)) size = static_cast<double>(code) * kSubnormalStep;
    if (code >= kInfinity) size = code == kInfinity ? HUGE_VAL : std::nan("");
    return std::bit_cast<double>(std::bit_cast<uint64_t>(size) | uint64_t{bits} >> 15 << 63);
  }
};

template <class T>
T narrow(double value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else if constexpr (std::is_integral_v<T>) {
    using Range = std::numeric_limits<T>;
    if (value >= static_cast<double>(Range::max())) return Range::max();
    if (!(value > static_cast<double>(Range::min()))) return Range::min();
    return static_cast<T>(std::nearbyint(value));
  } else {
    return T::from(value);
  }
}

template <class Function>
void with_type(DType dtype, Function function) {
  switch (dtype) {
    case DType::bf16:
      return function(Half<7>{});
    case DType::fp16:
      return function(Half<10>{});
    case DType::fp32:
      return function(0.0F);
    case DType::fp64:
      return function(0.0);
    case DType::int32:
      return function(int32_t{0});
    case DType::int64:
      return function(int64_t{0});
    case DType::uint8:
      return function(uint8_t{0});
  }
}

struct Range {
  double unit_roundoff;
  double smallest;
  double largest;
};

Range range_of(DType dtype) {
  using Double = std::numeric_limits<double>;
  constexpr Range kRanges[] = {{0x1p-8, 0x1p-133, 0x1.fep127},
                               {0x1p-11, 0x1p-24, 65504},
                               {0x1p-24, 0x1p-149, 0x1.fffffep127},
                               {0x1p-53, Double::denorm_min(), Double::max()},
                               {0, 1, 0x1p31 - 1},
                               {0, 1, 0x1p63},
                               {0, 1, 255}};
  return kRanges[static_cast<int>(dtype)];
}

}  // namespace

std::string to_string(DType dtype) { return dtype_names()[static_cast<int>(dtype)]; }

DType parse_dtype(std::string_view text) {
  static const std::map<std::string, std::string> aliases = {
      {"bfloat16", "bf16"}, {"float16", "fp16"}, {"half", "fp16"},   {"f16", "fp16"},
      {"float32", "fp32"},  {"float", "fp32"},   {"single", "fp32"}, {"f32", "fp32"},
      {"float64", "fp64"},  {"double", "fp64"},  {"f64", "fp64"},    {"long", "int64"},
      {"bool", "uint8"}};
  std::string word = normalized(text);
  word.erase(0, word.rfind('.') + 1);  // "torch.", "np." and the like.
  if (const auto alias = aliases.find(word); alias != aliases.end()) word = alias->second;
  return static_cast<DType>(parse_choice("dtype", word, dtype_names()));
}

double unit_roundoff(DType dtype) { return range_of(dtype).unit_roundoff; }
double smallest_value(DType dtype) { return range_of(dtype).smallest; }
double largest_value(DType dtype) { return range_of(dtype).largest; }

void load(DType dtype, const void* elements, int64_t count, double* values) {
  with_type(dtype, [&](auto element) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(&element, static_cast<const char*>(elements) + i * sizeof element,
                  sizeof element);
      values[i] = static_cast<double>(element);
    }
  });
}

void store(DType dtype, void* elements, int64_t count, const double* values) {
  with_type(dtype, [&](auto element) {
    for (int64_t i = 0; i < count; ++i) {
      element = narrow<decltype(element)>(values[i]);
      std::memcpy(static_cast<char*>(elements) + i * sizeof element, &element, sizeof element);
    }
  });
}

double load(DType dtype, const void* element) {
  double value = 0;
  load(dtype, element, 1, &value);
  return value;
}

void store(DType dtype, void* element, double value) { store(dtype, element, 1, &value); }

double round_to(DType dtype, double value) {
  uint64_t element = 0;
  store(dtype, &element, value);
  return load(dtype, &element);
}

}  // namespace seamcheck
