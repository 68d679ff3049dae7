#include "harness/files/archive.hpp"

#include <fmt/core.h>

#include <cmath>
#include <utility>

#include "harness/files/values.hpp"

namespace seamcheck::files {

Attribute text_attribute(std::string text) { return {.text = std::move(text)}; }

Attribute integer_attribute(int64_t value) {
  Tensor number(DType::int64, {});
  number.as<int64_t>()[0] = value;
  return {.numbers = number};
}

Attribute real_attribute(double value) { return {.numbers = Tensor(DType::fp64, {}, {value})}; }

std::string text_of(const Attribute& attribute) {
  if (attribute.text) return *attribute.text;
  const Tensor& numbers = attribute.numbers;
  std::string text;
  for (int64_t i = 0; i < numbers.size(); ++i) {
    if (i > 0) text += ',';
    if (numbers.dtype() == DType::int64) {
      text += std::to_string(numbers.as<int64_t>()[i]);
      continue;
    }
    const double value = numbers.get(i);
    // MATLAB stores every number as a double.
    const bool is_whole = value == std::trunc(value) && std::abs(value) < 0x1p63;
    text += is_whole ? fmt::format("{:.0f}", value) : fmt::format("{}", value);
  }
  return text;
}

Archive read_archive(const std::filesystem::path& file) {
  Listing listing = list_archive(file);
  require_memory_for(listing.arrays);
  Archive archive{.attributes = std::move(listing.attributes)};
  for (const StoredArray& array : listing.arrays) {
    if (array.obstacle.empty()) archive.arrays[array.path] = read_array(array);
  }
  return archive;
}

}  // namespace seamcheck::files
