#include "golden/difference.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness/files/values.hpp"

namespace seamcheck::golden {

using namespace files;

namespace {

// Shares of an array's largest value, and of the value itself.
struct Slack {
  double of_largest = 0;
  double of_value = 0;
};

Slack slack_of(const std::string& path, const Tensor& tensor) {
  if (tensor.dtype() != DType::fp64) return {};
  if (path.starts_with("expected/")) return {.of_largest = 1e-12};
  // A limit is an estimate, whose own last digits decide no verdict.
  if (path.starts_with("limits/")) return {.of_largest = 1e-12, .of_value = 1e-5};
  return {};
}

double largest_finite(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

Shape index_of(int64_t flat, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t axis = shape.size(); axis-- > 0; flat /= shape[axis]) {
    index[axis] = flat % shape[axis];
  }
  return index;
}

// Empty if nothing moved.
std::string array_difference(const std::string& path, const Tensor& before, const Tensor& after) {
  if (before.shape() != after.shape()) {
    return fmt::format("shape {} became {}", to_string(before.shape()), to_string(after.shape()));
  }
  if (same_values(before, after)) return "";
  const std::vector<double> old_values = before.values();
  const Slack slack = slack_of(path, after);
  const double floor = slack.of_largest * largest_finite(old_values);
  int64_t moved = 0;
  int64_t worst = 0;
  double worst_change = 0;
  for (int64_t i = 0; i < before.size(); ++i) {
    const double was = old_values[i];
    const double is = after.get(i);
    if (was == is || (std::isnan(was) && std::isnan(is))) continue;
    const bool is_finite = std::isfinite(was) && std::isfinite(is);
    const double change = is_finite ? std::abs(is - was) : std::numeric_limits<double>::infinity();
    if (is_finite && change <= floor + slack.of_value * std::abs(was)) continue;
    ++moved;
    if (change > worst_change) {
      worst = i;
      worst_change = change;
    }
  }
  if (moved == 0) return after.dtype() == DType::int64 ? "integers above 2^53 moved" : "";
  return fmt::format("{} of {} values moved, most at {}: {} became {}", moved, before.size(),
                     to_string(index_of(worst, before.shape())), old_values[worst],
                     after.get(worst));
}

std::string attribute_difference(const std::string& /*name*/, const Attribute& before,
                                 const Attribute& after) {
  if (text_of(before) == text_of(after)) return "";
  return fmt::format("{} became {}", text_of(before), text_of(after));
}

template <class Map, class Compare>
void compare_maps(const Map& before, const Map& after, const char* prefix, Compare compare,
                  std::vector<std::string>& lines) {
  for (const auto& [name, value] : before) {
    const auto found = after.find(name);
    const std::string change = found == after.end() ? "gone" : compare(name, value, found->second);
    if (!change.empty()) lines.push_back(fmt::format("{}{}: {}", prefix, name, change));
  }
  for (const auto& [name, value] : after) {
    if (!before.contains(name)) lines.push_back(fmt::format("{}{}: new", prefix, name));
  }
}

}  // namespace

std::vector<std::string> differences(const Archive& before, const Archive& after) {
  std::vector<std::string> lines;
  compare_maps(before.attributes, after.attributes, "attribute ", attribute_difference, lines);
  compare_maps(before.arrays, after.arrays, "/", array_difference, lines);
  return lines;
}

}  // namespace seamcheck::golden
