#include "harness/files/values.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "core/error.hpp"
#include "core/problem.hpp"

namespace seamcheck::files {
namespace {

// A NaN with a payload of its own in each float type, and a number near the least in int32 and
// int64.
void store_marker(DType dtype, std::byte* element) {
  const int64_t bytes = size_of(dtype);
  const uint64_t top_bit = uint64_t{1} << (8 * bytes - 1);
  const uint64_t bits = is_float(dtype) ? top_bit - 3 : top_bit + 91;
  std::memcpy(element, &bits, bytes);
}

// A double holds every value but the large ones of int64.
bool is_same_number(const Tensor& tensor, int64_t index, double loaded) {
  if (tensor.dtype() != DType::int64) return true;
  return loaded < 0x1p63 && static_cast<int64_t>(loaded) == tensor.as<int64_t>()[index];
}

bool equal_or_both_nan(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

}  // namespace

void require_memory_for(const std::vector<StoredArray>& arrays) {
  constexpr double gib = 1 << 30;
  double bytes = 0;
  for (const StoredArray& array : arrays) {
    bytes += static_cast<double>(element_count(array.shape)) * size_of(array.dtype);
    if (bytes <= static_cast<double>(memory_limit())) continue;
    throw InvalidInput(fmt::format(
        "with /{} of shape {} the tensors take {:.3g} GiB, over the limit of {:.3g} GiB; "
        "--max-memory raises it",
        array.path, to_string(array.shape), bytes / gib, memory_limit() / gib));
  }
}

Tensor convert_exactly(const Tensor& stored, DType dtype,
                       const std::function<void(int64_t index)>& on_loss) {
  if (stored.dtype() == dtype) return stored;
  constexpr int64_t batch = 1024;
  std::array<double, batch> before{};
  std::array<double, batch> after{};
  Tensor result(dtype, stored.shape());
  for (int64_t first = 0; first < stored.size(); first += batch) {
    const int64_t count = std::min(batch, stored.size() - first);
    std::byte* target = result.data() + first * size_of(dtype);
    load(stored.dtype(), stored.data() + first * size_of(stored.dtype()), count, before.data());
    store(dtype, target, count, before.data());
    load(dtype, target, count, after.data());
    for (int64_t i = 0; i < count; ++i) {
      if (equal_or_both_nan(before[i], after[i]) && is_same_number(stored, first + i, before[i]) &&
          is_same_number(result, first + i, after[i])) {
        continue;
      }
      store_marker(dtype, target + i * size_of(dtype));
      on_loss(first + i);
    }
  }
  return result;
}

DType common_dtype(DType a, DType b) {
  if (a == b) return a;
  const auto fits_fp32 = [](DType dtype) { return is_float(dtype) && dtype != DType::fp64; };
  return fits_fp32(a) && fits_fp32(b) ? DType::fp32 : DType::fp64;
}

bool looks_like_bit_patterns(const Tensor& stored) {
  // The pattern of any float above 2^-13 is larger; fp16 holds no odd number that is.
  return std::ranges::any_of(stored.as<int32_t>(), [](int32_t v) { return std::abs(v) > 2048; });
}

bool same_values(const Tensor& a, const Tensor& b) {
  if (a.size() != b.size()) return false;
  if (a.dtype() == DType::int64 && b.dtype() == DType::int64) {
    return std::ranges::equal(a.as<int64_t>(), b.as<int64_t>());
  }
  for (int64_t i = 0; i < a.size(); ++i) {
    if (!equal_or_both_nan(a.get(i), b.get(i))) return false;
  }
  return true;
}

}  // namespace seamcheck::files
