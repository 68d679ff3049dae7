// partition and roll.
#include <algorithm>
#include <cmath>
#include <limits>

#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

// Where the type is wide enough, 3001204 is sequence 2 (counted from 1), position 12, channel 4.
// Padding is negative, and no value is 0, so a row is never mistaken for the usual fill.
double tag_of(const Row& row, int64_t channel, DType dtype) {
  const double sign = row.real ? 1 : -1;
  if (dtype == DType::uint8) return static_cast<double>(1 + row.own[channel].below(255));
  if (is_float(dtype) && dtype != DType::fp64) {
    return sign * std::ldexp(1 + row.own[channel].uniform(), -row.own[channel].below(12));
  }
  const int64_t tag = (row.sequence + 1) * 1'000'000 + row.position * 100 + channel;
  return sign * static_cast<double>(dtype == DType::int32 ? 1 + (tag - 1) % 2'000'000'000 : tag);
}

// Values that a kernel may take for padding, a mask or a fill.
RowFill special_fill(DType dtype, bool is_gradient) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  std::vector<double> specials = {0, 1, 7};
  if (dtype != DType::uint8) specials.insert(specials.end(), {-1, -100});
  if (is_float(dtype) && !is_gradient)
    specials.insert(specials.end(), {-0.0, kInfinity, -kInfinity});
  return [=](Row& row) {
    const bool is_special = row.own[-1].below(3) == 0;
    const double special = specials[row.own[-2].below(std::ssize(specials))];
    for (std::size_t i = 0; i < row.values.size(); ++i) {
      row.values[i] = is_special ? special : tag_of(row, i, dtype);
    }
  };
}

RowFill fill(const Case& c, const TensorSpec& input) {
  const DType dtype = c.problem.dtype;
  if (c.data == "special") return special_fill(dtype, input.is_gradient());
  if (c.data == "normal" && is_float(dtype)) return normal_fill();
  // Any pattern, NaNs and integers above 2^53 included, must arrive unchanged.
  if (c.data != "tagged" && !(input.is_gradient() && is_float(dtype))) {
    return [](Row& row) {
      for (std::size_t i = 0; i < row.bytes.size(); ++i) {
        row.bytes[i] = static_cast<std::byte>(row.own[i / 8].bits() >> (i % 8 * 8));
      }
      row.is_raw = true;
    };
  }
  return [dtype](Row& row) {
    for (std::size_t i = 0; i < row.values.size(); ++i) row.values[i] = tag_of(row, i, dtype);
  };
}

Rules row_rules() {
  return {.fills = {"tagged", "normal", "bits"},
          .named_fills = {"special"},
          .fill = fill,
          .axes = {axis_of("dtype",
                           {"int64", "int64", "int32", "bf16", "fp16", "fp32", "fp64", "uint8"}),
                   axis_of("c", {"1", "1", "2", "3", "8", "20", "64", "257"})},
          .row_width = [](const Choice& choice) { return choice.number("c"); }};
}

std::vector<std::string> large_cases() {
  std::vector<std::string> cases =
      crossed({"dtype=bf16 c=4096 lens=4093,1,2999 grad=1", "lens=262143,131071", "lens=3x70000"},
              {"cp=1", "cp=2", "cp=8 sp=2"});
  cases.emplace_back("dtype=uint8 c=16384 lens=70001,61101 data=bits");  // Past 2^31 elements.
  return cases;
}

// Each small size, special values, and the ends of the ranges.
std::vector<std::string> row_sweeps() {
  std::vector<std::string> cases = at_each_short_length("c=2 cp=2");
  append(cases, crossed({"lens=139,5 cp=2 dtype=bf16 grad=1"}, each_of("c", 1, 17)));
  append(cases, crossed({"lens=139,5 c=3 data=special dtype=int64",
                         "lens=139,5 c=8 data=special dtype=bf16 grad=1", "lens=66051,3 c=1",
                         "lens=131101 c=1 dtype=fp32 format=bshd grad=1",
                         "lens=9,2 c=65544 dtype=bf16", "lens=1x4100,0,5 c=1"},
                        {"cp=1", "cp=4"}));
  return cases;
}

}  // namespace

Rules partition_rules() {
  Rules rules = row_rules();
  rules.problems = 80;
  rules.sweeps = row_sweeps;
  rules.named_cases = [](Tier tier) {
    // jzhang38/EasyContext#57, and its valid neighbour.
    std::vector<std::string> cases = {"format=bshd lens=18 padded=18 cp=2 grad=1 expect=refuse",
                                      "format=bshd lens=18 padded=20 cp=2 grad=1"};
    if (tier == Tier::full) append(cases, large_cases());
    return cases;
  };
  return rules;
}

Rules roll_rules() {
  Rules rules = row_rules();
  rules.problems = 170;
  rules.axes.insert(
      rules.axes.end(),
      {axis_of("shift", {"-1", "-1", "-1", "-1", "-2", "-3", "-17", "-1000", "0", "1", "2", "9"}),
       axis_of("fill", {"0", "0", "7", "-100"}), axis_of("padding", {"fill", "shift"}),
       CoveringAxis{"", "", "with=sum"}});
  rules.sweeps = [] {
    std::vector<std::string> cases = row_sweeps();
    append(cases, crossed(each_of("shift", -9, 9), {"lens=139,5 c=2 dtype=fp32 grad=1 cp=4"}));
    append(cases, crossed(axis_of("shift", {"-2049", "65537", "-65537", "-2147483647"}),
                          {"lens=66051,3 c=1", "lens=66051,3 c=1 cp=2"}));
    return cases;
  };
  rules.allows = [](const Choice& choice) {
    if (choice.text("dtype") == "uint8" && choice.number("fill") < 0) return false;
    // Arbitrary bits have no sum.
    return choice.text("with").empty() || choice.text("data") == "tagged";
  };
  rules.named_cases = [](Tier tier) {
    // NVIDIA/Megatron-LM#4495.
    std::vector<std::string> cases = crossed({"lens=7,11 padded=8,12 cp=2", "lens=3 padded=4 cp=2"},
                                             {"padding=fill", "padding=shift"});
    if (tier == Tier::full) append(cases, large_cases());
    return cases;
  };
  return rules;
}

}  // namespace seamcheck::cases
