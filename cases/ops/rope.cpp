#include <cmath>

#include "cases/rules.hpp"

namespace seamcheck::cases {
namespace {

// A geometric table with a base of its own. Under data=scaled its slow half is stretched, as YaRN
// does, so that no base gives it.
RowFill frequency_fill(const Case& c) {
  return [scaled = c.data == "scaled"](Row& row) {
    // Products alone, since pow() differs between libraries: about 1e4 to 1e7 over 64 pairs.
    const auto pairs = static_cast<double>(row.values.size());
    const double ratio = pairs / (pairs + 10 + static_cast<double>(row.own.below(9)));
    double frequency = 1;
    for (std::size_t i = 0; i < row.values.size(); ++i, frequency *= ratio) {
      const bool is_stretched = scaled && 2 * i >= row.values.size();
      row.values[i] = round_to(DType::fp32, frequency / (is_stretched ? 8 : 1));
    }
  };
}

// Each sequence runs on from a start of its own, as after a cache, and restarts now and then, as in
// a pack without offsets. Further columns count the rows and columns of an image.
RowFill position_fill(const Case& c) {
  const int64_t reach = c.data == "far" ? int64_t{1} << 20 : 1000;
  return [reach](Row& row) {
    const Random random = row.root.named("starts")[row.sequence];
    const int64_t run = 23 + random[-1].below(200);
    const int64_t start = reach - run - random[row.position / run].below(reach - run);
    const int64_t step = row.position % run;
    for (int64_t column = 0; column < std::ssize(row.values); ++column) {
      const int64_t offset = column == 0 ? step : (column % 2 == 1 ? step / 5 : step % 5);
      row.values[column] = static_cast<double>(start + offset);
    }
  };
}

// In sections, or in turns.
RowFill axis_fill(const Case& c) {
  return [axes = c.problem.integer("axes")](Row& row) {
    const int64_t pairs = std::ssize(row.values);
    for (int64_t i = 0; i < pairs; ++i) {
      row.values[i] = static_cast<double>(row.own.below(2) == 0 ? i * axes / pairs : i % axes);
    }
  };
}

RowFill fill(const Case& c, const TensorSpec& input) {
  if (input.name == "inv_freq") return frequency_fill(c);
  if (input.name == "positions") return position_fill(c);
  if (input.name == "axis") return axis_fill(c);
  if (c.data == "zeros") return with_zero_rows(input, normal_fill());
  if (input.is_gradient()) return gradient_fill(c);
  return normal_fill(c.data == "large" ? large_scale(c, 2048) : 1);
}

std::vector<std::string> named_cases(Tier tier) {
  std::vector<std::string> cases = {"d=16 r=18 expect=refuse", "d=16 r=7 expect=refuse",
                                    "lens=301,37 cp=2 h=1 d=16 grad=1",
                                    "lens=37,3 with=positions data=far grad=1"};
  if (tier != Tier::full) return cases;
  append(cases, {"lens=1048577 h=1 d=8 cp=8 grad=1", "lens=4099,2 h=64 d=192 r=64 channels=last",
                 "lens=131073,131073 h=64 d=128 sample=64"});  // Past 2^31 elements.
  return cases;
}

std::vector<std::string> sweeps() {
  std::vector<std::string> cases = over_several_tiles(
      crossed({"h=3 d=128 grad=1", "h=1 d=256 r=64 grad=1", "h=2 d=192 r=64 channels=last grad=1"},
              axis_of("pairs", {"half", "adjacent"})));
  append(cases, over_all_shardings({"lens=139,5,42 h=1 d=8 grad=1"}, {"auto"}));
  append(cases, at_each_short_length("d=16 grad=1"));
  append(cases, crossed({"lens=70,9 d=16 grad=1"}, each_of("h", 1, 9)));
  append(cases, crossed({"lens=70,9 h=1 d=40 grad=1"}, each_of("r", 2, 40, 2)));
  append(cases, crossed({"lens=261,37 d=16 grad=1"},
                        {"data=scaled", "data=zeros", "data=large", "data=large dtype=fp16"}));
  // Positions that 16 bits cannot count, and very many heads and sequences.
  append(cases, crossed({"h=1 d=8 grad=1"},
                        {"lens=66051,3", "lens=4099 dtype=fp16 cp=2", "lens=1x4100,0,5"}));
  cases.emplace_back("lens=19,3 h=264 d=8 grad=1");
  return cases;
}

}  // namespace

Rules rope_rules() {
  return {.fills = {"normal", "far", "scaled", "tiny"},
          .named_fills = {"large", "zeros"},
          .fill = fill,
          .axes = {float_dtypes(),
                   axis_of("h", {"1", "2", "3", "8"}),
                   {"d=8", "d=16", "d=64", "d=80", "d=128", "d=256", "d=64 r=16", "d=80 r=20",
                    "d=256 r=64", "d=192 r=64 channels=last", "d=24 r=6 channels=last"},
                   axis_of("pairs", {"half", "adjacent"}),
                   {"", "", "factor=1.25"},
                   {"", "", "with=positions", "with=positions,axis"}},
          .row_width = [](const Choice& choice) { return choice.number("h") * choice.number("d"); },
          .problems = 60,
          .slim = "h=1 d=8",
          .sweeps = sweeps,
          .named_cases = named_cases};
}

}  // namespace seamcheck::cases
