// partition and roll.
#include <algorithm>
#include <cmath>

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

RowFill fill(const Case& c, const TensorSpec& input) {
  const DType dtype = c.problem.dtype;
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

}  // namespace

Rules partition_rules() {
  Rules rules = row_rules();
  rules.problems = 80;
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
