#include "cases/rules.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace seamcheck::cases {

RowFill normal_fill(double scale, double mean) {
  return [=](Row& row) { row.set_normal(row.own, scale, mean); };
}

RowFill rounded_fill(const Case& c, RowFill fill) {
  return [dtype = c.problem.dtype, fill = std::move(fill)](Row& row) {
    fill(row);
    for (double& value : row.values) value = round_to(dtype, value);
  };
}

RowFill gradient_fill(const Case& c) {
  if (c.data != "tiny") return normal_fill();
  return normal_fill(c.problem.dtype == DType::fp16 ? 0x1p-8 : 0x1p-30);
}

double large_scale(const Case& c, double for_fp16) {
  return c.problem.dtype == DType::fp16 ? for_fp16 : 0x1p20;
}

RowFill with_zero_rows(const TensorSpec& input, RowFill fill) {
  return [name = input.name, fill = std::move(fill)](Row& row) {
    fill(row);
    const Random random = row.root.named("zeros").named(name)[row.sequence];
    // A whole tile, as where a prompt is masked out of the loss.
    const bool in_tile = row.position / 64 == 1 + random.below(3);
    if (in_tile || random[1][row.position / 4].below(12) == 0 ||
        random[0][row.position][row.head].below(12) == 0) {
      std::ranges::fill(row.values, 0);
    }
  };
}

CoveringAxis each_of(const std::string& key, int first, int last, int step) {
  CoveringAxis axis;
  for (int value = first; value <= last; value += step)
    axis.push_back(fmt::format("{}={}", key, value));
  return axis;
}

CoveringAxis axis_of(const std::string& key, const std::vector<std::string>& values) {
  CoveringAxis axis;
  for (const std::string& value : values) axis.push_back(fmt::format("{}={}", key, value));
  return axis;
}

CoveringAxis float_dtypes() {
  return axis_of("dtype", {"bf16", "bf16", "bf16", "bf16", "fp16", "fp16", "fp32"});
}

CoveringAxis head_groups(const std::string& heads, const std::string& key_heads) {
  CoveringAxis axis;
  const auto add = [&](int count, int ratio) {
    axis.push_back(fmt::format("{}={} {}={}", heads, count * ratio, key_heads, count));
  };
  for (const int ratio : {1, 2, 3, 12}) add(1, ratio);
  for (const int ratio : {1, 2, 3}) add(2, ratio);
  add(3, 1);
  add(4, 2);
  add(8, 1);
  return axis;
}

std::vector<std::string> crossed(const std::vector<std::string>& a,
                                 const std::vector<std::string>& b) {
  std::vector<std::string> both;
  for (const std::string& first : a) {
    for (const std::string& second : b) both.push_back(fmt::format("{} {}", first, second));
  }
  return both;
}

std::vector<std::string> over_several_tiles(const std::vector<std::string>& variants) {
  std::vector<std::string> distinct = variants;
  distinct.erase(std::unique(distinct.begin(), distinct.end()), distinct.end());
  return crossed(distinct,
                 {"lens=293,128 dtype=bf16 format=thd", "lens=293,128 dtype=bf16 format=bshd",
                  "lens=3,199 dtype=fp16 format=thd"});
}

std::vector<std::string> over_all_shardings(const std::vector<std::string>& problems,
                                            const std::vector<std::string>& schemes) {
  return crossed(
      crossed(problems, axis_of("scheme", schemes)),
      crossed(axis_of("partition", {"zigzag", "contiguous", "striped"}),
              {"format=thd cp=2", "format=thd cp=4", "format=bshd cp=4", "format=sbhd cp=2 sp=2"}));
}

std::vector<std::string> at_each_short_length(const std::string& problem) {
  return crossed({problem}, each_of("lens", 1, 17));
}

void append(std::vector<std::string>& list, const std::vector<std::string>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

}  // namespace seamcheck::cases
