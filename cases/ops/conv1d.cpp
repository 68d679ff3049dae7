#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

RowFill fill(const Case& c, const TensorSpec& input) {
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
  return over_several_tiles(
      crossed(axis_of("w", {"1", "2", "3", "4", "7"}),
              crossed({"c=72 grad=1", "c=72 grad=1 activation=silu"}, {"", "with=bias"})));
}

}  // namespace

Rules conv1d_rules() {
  return {.fills = {"normal", "offset", "sharp", "tiny"},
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
