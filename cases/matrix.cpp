// Crosses each op's own axes with those of every layout, and adds the cases that must be refused.
#include "cases/matrix.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "cases/packs.hpp"
#include "cases/rules.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

using namespace cases;

std::vector<std::string> tier_names() { return {"smoke", "standard", "full"}; }

struct Effort {
  double problems;   // As a multiple of the op's number in the standard tier.
  int layouts;       // For each problem.
  int64_t elements;  // In the widest tensor.
  int64_t tokens;
};

Effort effort_of(Tier tier) {
  if (tier == Tier::smoke) return {0.1, 3, 12'000, 140};
  if (tier == Tier::standard) return {1, 6, 40'000, 660};
  return {7, 8, 80'000, 1300};
}

std::vector<CoveringAxis> layout_axes(const Signature& op, Tier tier) {
  CoveringAxis cp;
  for (const int size : cp_sizes(tier)) cp.push_back(fmt::format("cp={}", size));
  CoveringAxis probes(9, "");
  probes.emplace_back("probe=repeat deterministic=1");
  std::vector<CoveringAxis> axes = {
      axis_of("format", {"thd", "thd", "bshd", "sbhd"}),
      cp,
      axis_of("sp", {"1", "1", "1", "1", "1", "1", "2", "3"}),
      axis_of("partition", {"zigzag", "zigzag", "contiguous", "striped"}),
      axis_of("@padding", padding_styles()),
      {"", "", "@offsets=ignored"},
      axis_of("memory", {"dense", "dense", "dense", "dense", "dense", "strided", "fused"})};
  // Where every row is exact, values show all that these would.
  if (!op.moves_rows) {
    axes.push_back(axis_of("poison", {"nan", "nan", "large"}));
    probes.emplace_back("probe=isolation");
    if (op.is_causal != nullptr) probes.emplace_back("probe=causality");
  }
  axes.push_back(probes);
  if (op.schemes.size() > 1) {
    CoveringAxis& schemes = axes.emplace_back(CoveringAxis{""});
    for (const Scheme scheme : op.schemes) schemes.push_back("scheme=" + to_string(scheme));
  }
  return axes;
}

bool allows_layout(const Choice& choice) {
  constexpr int64_t kMostRanks = 16;
  const int64_t ranks = choice.number("cp") * choice.number("sp");
  const bool thd = choice.text("format") == "thd";
  const std::string_view padding = choice.text("@padding");
  if (thd ? !choice.text("@offsets").empty() : padding == "tail") return false;
  if (padding == "tiles" && choice.text("@pack") == "many") return false;
  return ranks <= (choice.text("@keys").empty() ? kMostRanks : 1);
}

// Offsets that cut every batch row in three, which a backend must not act on.
std::vector<int64_t> decoy_offsets(const Layout& layout) {
  return {0, layout.axis_length() / 3, layout.axis_length() * 2 / 3, layout.axis_length()};
}

class Generator {
 public:
  Generator(const Signature& op, Tier tier)
      : op_(op),
        rules_(rules_of(op.name)),
        tier_(tier),
        random_(Random(static_cast<int>(tier)).named(op.name)),
        packs_(tier, Dice(random_[0])),
        dice_(random_[1]) {}

  std::vector<Case> generate() && {
    if (rules_.named_cases != nullptr) add_all(rules_.named_cases(tier_));
    add_invalid_layouts();
    if (tier_ != Tier::smoke) add_crowds();
    add_covering({rules_.axes, rules_.fills, rules_.problems}, tier_ != Tier::smoke, random_[2]);
    if (tier_ != Tier::smoke && rules_.sweeps != nullptr) add_all(rules_.sweeps());
    if (tier_ != Tier::smoke && op_.has_gradients()) add_broadcasts();
    if (tier_ != Tier::smoke) add_histories();
    for (int64_t i = 0; i < std::ssize(rules_.variants); ++i) {
      add_covering(rules_.variants[i], tier_ == Tier::full, random_[3 + i]);
    }
    return std::move(cases_);
  }

 private:
  void add_covering(const Variant& variant, bool every_pair, Random random) {
    const Effort effort = effort_of(tier_);
    CoveringPlan plan{.problem_axes = variant.axes,
                      .layout_axes = layout_axes(op_, tier_),
                      .problems = static_cast<int>(variant.problems * effort.problems),
                      .layouts = effort.layouts,
                      .every_pair = every_pair};
    plan.problem_axes.push_back(axis_of("@pack", pack_kinds()));
    plan.problem_axes.push_back(axis_of("data", variant.fills));
    if (op_.has_gradients()) plan.problem_axes.push_back({"grad=0", "grad=1"});
    plan.allows = [this](const Choice& choice) {
      constexpr int64_t kWidestRow = 3072;
      return allows_layout(choice) && rules_.row_width(choice) <= kWidestRow &&
             (rules_.allows == nullptr || rules_.allows(choice));
    };
    cover(plan, Dice(random), [&](const std::vector<Choice>& all) { add_problem(all); });
  }

  void add(Case c) {
    if (seen_.insert(describe(c)).second) cases_.push_back(std::move(c));
  }

  void add_all(const std::vector<std::string>& fragments) {
    for (const std::string& fragment : fragments) add(parse_case(op_.name + " " + fragment));
  }

  void add_problem(const std::vector<Choice>& choices) {
    // Even the widest rows get enough tokens to cross a tile.
    constexpr int64_t kFewestTokens = 67;
    const Effort effort = effort_of(tier_);
    const int64_t budget =
        std::clamp(effort.elements / rules_.row_width(choices[0]), kFewestTokens, effort.tokens);
    const std::vector<int64_t> lengths = packs_.make(choices[0].text("@pack"), budget);
    std::vector<int64_t> key_lengths;
    if (!choices[0].text("@keys").empty()) {
      for (const int64_t length : lengths) {
        key_lengths.push_back(packs_.next_length(2 * length + 5));
      }
    }
    const int64_t seed = dice_.below(1000);
    for (const Choice& choice : choices) {
      Case c = parse_case(descriptor_of(choice));
      Problem& problem = c.problem;
      const auto lay_out = [&](const std::vector<int64_t>& real) {
        return pad_layout(problem.layout.format, real, problem.sharding, choice.text("@padding"),
                          dice_);
      };
      c.seed = seed;
      problem.layout = lay_out(lengths);
      if (!key_lengths.empty()) problem.key_layout = lay_out(key_lengths);
      if (!choice.text("@offsets").empty()) problem.ignored_offsets = decoy_offsets(problem.layout);
      if (c.probe == Probe::causality && !op_.is_causal(problem)) c.probe = Probe::none;
      add(std::move(c));
    }
  }

  // Keys that start with @ are the generator's own.
  std::string descriptor_of(const Choice& choice) const {
    std::string line = op_.name;
    for (const Setting* setting : choice.settings()) {
      if (setting->key[0] != '@') line += fmt::format(" {}={}", setting->key, setting->text);
    }
    return line;
  }

  // More sequences than one block of threads can scan at once.
  void add_crowds() {
    for (const char* layout : {"format=thd", "format=bshd cp=2"}) {
      add(parse_case(fmt::format("{} lens=1x700,0,2x330,9,3 {} {} grad={:d}", op_.name, layout,
                                 rules_.slim, op_.has_gradients())));
    }
  }

  // No other case has these lengths, so whatever a backend keeps for them comes from the decoys.
  void add_histories() {
    for (const char* layout : {"format=thd", "format=bshd", "format=thd cp=2"}) {
      add(parse_case(fmt::format("{} lens=46,22,10 {} {} grad={:d} probe=history", op_.name, layout,
                                 rules_.slim, op_.has_gradients())));
    }
  }

  // Autograd hands the gradient of a sum or a mean over tokens on with a stride of 0.
  void add_broadcasts() {
    std::vector<std::string> layouts = {"format=thd", "format=bshd", "format=sbhd dtype=fp16",
                                        "format=thd cp=2", "format=bshd cp=3 partition=contiguous"};
    for (const Scheme scheme : op_.schemes) {
      std::string layout = "format=thd cp=2 scheme=" + to_string(scheme);
      // All-to-all needs a key head for each rank.
      if (!op_.key_heads.empty()) layout += fmt::format(" {}=2", op_.key_heads);
      layouts.push_back(layout);
    }
    add_all(crossed({"lens=131,0,37 grad=1 memory=broadcast"}, layouts));
  }

  // Lengths that nearly meet a sharding's rule: a multiple of cp where 2cp is needed, a valid
  // total made of invalid sequences, and so on.
  void add_invalid_layouts() {
    std::vector<std::string> fragments = {"format=thd lens=9,11 padded=8,12"};
    for (const int cp : cp_sizes(tier_)) {
      if (cp == 1 || (tier_ == Tier::smoke && cp > 2)) continue;
      const auto add_rule = [&](const char* rest, const std::string& lengths) {
        fragments.push_back(fmt::format("cp={} {} lens={} padded={}", cp, rest, lengths, lengths));
      };
      add_rule("format=bshd", std::to_string(9 * cp));
      add_rule("format=sbhd", std::to_string(4 * cp + 1));
      add_rule("format=thd", fmt::format("{},{}", 3 * cp, 5 * cp));
      add_rule("format=thd tail=1", std::to_string(2 * cp));
      add_rule("format=thd partition=striped", fmt::format("{},{}", cp + 1, 3 * cp - 1));
      add_rule("format=thd partition=contiguous", fmt::format("{},{}", cp, cp + 1));
      add_rule("format=bshd sp=4", std::to_string(6 * cp));
    }
    for (const std::string& fragment : fragments) {
      add(parse_case(fmt::format("{} {} expect=refuse", op_.name, fragment)));
    }
  }

  const Signature& op_;
  const Rules& rules_;
  Tier tier_;
  Random random_;
  PackMaker packs_;
  Dice dice_;
  std::set<std::string> seen_;
  std::vector<Case> cases_;
};

}  // namespace

std::string to_string(Tier tier) { return tier_names()[static_cast<int>(tier)]; }

Tier parse_tier(std::string_view text) {
  return static_cast<Tier>(parse_choice("tier", text, tier_names()));
}

std::vector<Case> generate_matrix(const std::string& op, Tier tier) {
  return Generator(signature_of(op), tier).generate();
}

}  // namespace seamcheck
