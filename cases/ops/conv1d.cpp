#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

RowFill fill(const Case& c, const TensorSpec& input) {
  if (c.data == "zeros" && input.has_tokens()) return with_zero_rows(input, normal_fill());
  if (c.data == "large" && input.linear && !input.is_gradient())
    return normal_fill(large_scale(c, 2048));
  if (input.is_gradient()) return gradient_fill(c);
  if (input.axis == Axis::shared) return rounded_fill(c, normal_fill(0.5));
  // Sharp inputs take silu's exponential past its range.
  return normal_fill(c.data == "sharp" ? 64 : 1, c.data == "offset" ? 3 : 0);
}

std::vector<std::string> named_cases(Tier tier) {
  // Every rank's piece is shorter than the halo.
  std::vector<std::string> cases = {"lens=15,3 cp=8 with=bias activation=silu grad=1",
                                    "lens=15,3,1,0 cp=8 with=x0,xt,dxt activation=silu grad=1",
                                    "lens=67,3 with=x0,xt,dxt activation=silu grad=1 probe=split"};
  if (tier != Tier::full) return cases;
  append(cases,
         crossed({"lens=1021,1,515 c=10240 activation=silu grad=1", "lens=3x70000 c=8 grad=1"},
                 {"cp=1", "cp=2", "cp=8 partition=contiguous"}));
  cases.emplace_back("lens=131073,131073 c=8192 activation=silu sample=64");  // Past 2^31 elements.
  return cases;
}

std::vector<std::string> cache_cases() {
  const std::string layer = "activation=silu with=bias,x0,xt,dxt grad=1 ";
  // Sequences and ranks' pieces on either side of the cache's length, which is w - 1.
  std::vector<std::string> cases = crossed({layer}, each_of("lens", 1, 5));
  append(cases, crossed({layer + "lens=0,1,2,3,4,5,6,7,8,9,70"}, each_of("w", 2, 9)));
  append(cases, over_all_shardings({layer + "lens=67,0,1,2,9,33 w=4", layer + "lens=17,5,1 w=7"},
                                   {"auto"}));
  append(cases, crossed({layer}, {"lens=261,37,2 data=large dtype=fp16", "lens=261,37,2 data=zeros",
                                  "lens=1x4100,0,5 c=8", "lens=199,5 c=8 w=33 cp=4",
                                  "lens=9,2 c=10240", "lens=46,22,10 probe=history"}));
  append(cases, crossed(crossed({"probe=split"},
                                {layer + "c=72", "with=x0,xt w=2", "with=x0,xt,dxt w=7 grad=1"}),
                        {"lens=131,2,70", "lens=67,67 format=bshd dtype=fp16",
                         "lens=70,9 format=sbhd sp=2", "lens=70,0,1 cp=2"}));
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
  append(cases, cache_cases());
  return cases;
}

}  // namespace

Rules conv1d_rules() {
  const std::vector<std::string> fills = {"normal", "offset", "sharp", "tiny"};
  const CoveringAxis channels = axis_of("c", {"1", "7", "12", "16", "64", "264"});
  const CoveringAxis activations = axis_of("activation", {"none", "silu"});
  const Variant cache{
      {float_dtypes(), channels, axis_of("w", {"4", "4", "4", "2", "3", "7"}), activations,
       axis_of("with",
               {"x0", "xt", "x0,xt", "bias,x0,xt", "xt,dxt", "x0,xt,dxt", "bias,x0,xt,dxt"})},
      fills,
      36};
  return {.fills = fills,
          .named_fills = {"large", "zeros"},
          .fill = fill,
          .axes = {float_dtypes(), channels, axis_of("w", {"4", "4", "4", "1", "2", "3", "7"}),
                   activations, CoveringAxis{"", "with=bias"}},
          .row_width = [](const Choice& choice) { return choice.number("c"); },
          .allows =
              [](const Choice& choice) {
                return !choice.text("with").ends_with("dxt") || choice.number("grad") == 1;
              },
          .problems = 110,
          .slim = "c=8",
          .sweeps = sweeps,
          .named_cases = named_cases,
          .variants = {cache}};
}

}  // namespace seamcheck::cases
