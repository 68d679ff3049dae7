#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

RowFill fill(const Case& c, const TensorSpec& input) {
  if (c.data == "zeros" && input.has_tokens()) return with_zero_rows(input, normal_fill());
  if (c.data == "large" && input.name == "x") return normal_fill(large_scale(c, 2048));
  if (input.is_gradient()) return gradient_fill(c);
  if (input.axis == Axis::shared) return rounded_fill(c, normal_fill(0.5));
  // Sharp inputs take silu's exponential past its range.
  return normal_fill(c.data == "sharp" ? 64 : 1, c.data == "offset" ? 3 : 0);
}

std::vector<std::string> named_cases(Tier tier) {
  // Every rank's piece is shorter than the halo.
  std::vector<std::string> cases = {"lens=15,3 cp=8 with=bias activation=silu grad=1"};
  if (tier != Tier::full) return cases;
  append(cases,
         crossed({"lens=1021,1,515 c=10240 activation=silu grad=1", "lens=3x70000 c=8 grad=1"},
                 {"cp=1", "cp=2", "cp=8 partition=contiguous"}));
  cases.emplace_back("lens=131073,131073 c=8192 activation=silu sample=64");  // Past 2^31 elements.
  return cases;
}

std::vector<std::string> sweeps() {
  std::vector<std::string> cases = over_several_tiles(
      crossed(axis_of("w", {"1", "2", "3", "4", "7"}),
              crossed({"c=72 grad=1", "c=72 grad=1 activation=silu"}, {"", "with=bias"})));
  const std::string layer = "activation=silu with=bias grad=1 ";
  // Each small size, and each fill with each option.
  append(cases, at_each_short_length(layer + "c=16"));
  append(cases, crossed({layer + "lens=199,5 c=16"}, each_of("w", 1, 9)));
  append(cases, crossed({layer + "lens=139,5"}, each_of("c", 1, 17)));
  append(cases, crossed(crossed(axis_of("data", {"offset", "sharp", "tiny", "large", "zeros"}),
                                {"lens=261,37 c=16 grad=1", layer + "lens=261,37 c=16"}),
                        {"dtype=bf16", "dtype=fp16 cp=2"}));
  // The ends of the ranges.
  append(cases,
         crossed({layer}, {"lens=66051,3 c=8", "lens=131101 c=8 cp=2 format=bshd dtype=fp16",
                           "lens=9,2 c=65544", "lens=1x4100,0,5 c=8", "lens=199,5 c=8 w=33"}));
  return cases;
}

}  // namespace

Rules conv1d_rules() {
  return {.fills = {"normal", "offset", "sharp", "tiny"},
          .named_fills = {"large", "zeros"},
          .fill = fill,
          .axes = {float_dtypes(), axis_of("c", {"1", "7", "12", "16", "64", "264"}),
                   axis_of("w", {"4", "4", "4", "1", "2", "3", "7"}),
                   axis_of("activation", {"none", "silu"}), CoveringAxis{"", "with=bias"}},
          .row_width = [](const Choice& choice) { return choice.number("c"); },
          .problems = 110,
          .slim = "c=8",
          .sweeps = sweeps,
          .named_cases = named_cases};
}

}  // namespace seamcheck::cases
