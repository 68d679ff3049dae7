#include "cases/traits.hpp"

#include <algorithm>
#include <numeric>

#include "cases/words.hpp"
#include "core/error.hpp"

namespace seamcheck::cases {
namespace {

// These have the values that a descriptor gives them. The second is the default.
const Traits kPlainKeys = {{"format", ""}, {"dtype", ""},           {"cp", "1"},
                           {"sp", "1"},    {"partition", "zigzag"}, {"scheme", "auto"},
                           {"grad", "0"},  {"memory", "dense"},     {"deterministic", "0"}};

std::string bit(bool value) { return value ? "1" : "0"; }

// Each trait of the lengths gets the strictest value that the case meets.
void add_length_traits(Traits& traits, const Problem& problem) {
  std::vector<int64_t> lengths;
  bool has_tail = false;
  bool has_padding = false;
  bool has_surplus = false;
  for (const Layout* layout : {&problem.layout, &problem.keys()}) {
    lengths.insert(lengths.end(), layout->lengths.begin(), layout->lengths.end());
    has_tail |= layout->tail > 0;
    has_padding |= layout->padded != layout->lengths;
    has_surplus |=
        layout->padded != padded_layout(layout->format, layout->lengths, problem.sharding).padded;
  }
  traits["tail"] = bit(has_tail);
  traits["padded"] = has_surplus ? "own" : has_padding ? "least" : "none";
  traits["lens.empty"] = bit(std::ranges::count(lengths, 0) > 0);
  traits["lens.several"] = bit(problem.layout.sequences() > 1);
  for (const std::string& step : ladder_of("lens.multiple")) {
    const auto divides = [&](int64_t length) { return length % std::stoll(step) == 0; };
    if (std::ranges::all_of(lengths, divides)) traits["lens.multiple"] = step;
  }
  for (const std::string& most : ladder_of("lens.most")) {
    if (std::ranges::max(lengths) <= std::stoll(most)) traits["lens.most"] = most;
  }
}

Layout with_length_traits(const Layout& own, const Problem& from, const Problem& to,
                          const Traits& traits) {
  std::vector<int64_t> lengths = own.lengths;
  if (traits.at("lens.several") == "0") {
    lengths = {
        lengths[std::ranges::max_element(from.layout.lengths) - from.layout.lengths.begin()]};
  }
  const int64_t step = std::stoll(traits.at("lens.multiple"));
  for (int64_t& length : lengths) {
    length = std::clamp<int64_t>(length, traits.at("lens.empty") == "0",
                                 std::stoll(traits.at("lens.most")));
    length = (length + step - 1) / step * step;
  }
  Layout layout = padded_layout(to.layout.format, lengths, to.sharding);
  const bool is_alike =
      lengths == own.lengths && own.format == layout.format && from.sharding == to.sharding;
  if (traits.at("padded") == "own" && is_alike) layout.padded = own.padded;
  if (traits.at("padded") == "none") layout.lengths = layout.padded;
  if (traits.at("tail") == "1" && own.tail > 0 && layout.format == Format::thd) {
    const int64_t unit = std::lcm<int64_t>(to.sharding.length_multiple(), to.sharding.ranks());
    layout.tail = (own.tail + unit - 1) / unit * unit;
  }
  return layout;
}

std::string broken_rule(const Problem& problem) {
  try {
    validate(problem);
  } catch (const InvalidInput& error) {
    return error.what();
  }
  return "";
}

}  // namespace

std::vector<std::string> ladder_of(const std::string& key) {
  if (key == "padded") return {"own", "least", "none"};
  if (key == "lens.multiple") return {"1", "16", "64", "128", "256"};
  if (key == "lens.most") return {std::to_string(kMaxRows), "512", "128", "32"};
  return {};
}

Traits traits_of(const Case& c) {
  const Problem& problem = c.problem;
  const Signature& op = problem.signature();
  const Words words = read_words(describe(c));
  Traits traits = kPlainKeys;
  for (auto& [key, value] : traits) {
    if (words.contains(key)) value = words.at(key);
  }
  // A parameter that follows others, as the scale follows d, goes on following them.
  for (const ParameterSpec& spec : op.parameters) {
    const bool follows = spec.derive != nullptr && !words.contains(spec.name);
    traits[spec.name] = follows ? "" : to_string(problem.value(spec.name));
  }
  for (const auto* tensors : {&op.inputs, &op.outputs}) {
    for (const TensorSpec& spec : *tensors) {
      if (spec.optional) traits["with." + spec.name] = bit(problem.extras.contains(spec.name));
    }
  }
  traits["offsets"] = bit(!problem.ignored_offsets.empty());
  traits["lens_k"] = bit(problem.key_layout.has_value());
  add_length_traits(traits, problem);
  return traits;
}

Case with_traits(const Case& c, const Traits& traits) {
  const Signature& op = c.problem.signature();
  std::string descriptor = op.name;
  for (const auto& [key, value] : kPlainKeys) {
    if (key != "grad" && key != "scheme") descriptor += " " + key + "=" + traits.at(key);
  }
  Case changed = parse_case(descriptor);
  Problem& problem = changed.problem;
  problem.gradients = traits.at("grad") == "1";
  problem.scheme = parse_scheme(traits.at("scheme"));
  // Without the ranks, these would only tell equal cases apart.
  if (problem.sharding.cp == 1 && c.problem.sharding.cp > 1)
    problem.sharding.partition = Partition::zigzag;
  if (problem.sharding.ranks() == 1 && c.problem.sharding.ranks() > 1)
    problem.scheme = Scheme::automatic;
  for (const auto& [key, value] : traits) {
    if (op.parameter(key) != nullptr && !value.empty()) problem.set(key, value);
    if (key.starts_with("with.") && value == "1")
      problem.extras.insert(key.substr(key.find('.') + 1));
  }
  const auto laid_out = [&](const Layout& own) {
    return c.expect_refusal ? own : with_length_traits(own, c.problem, problem, traits);
  };
  if (c.problem.key_layout && traits.at("lens_k") == "1")
    problem.key_layout = laid_out(c.problem.keys());
  Layout queries = c.problem.layout;
  // Very many queries are cheap on a few keys, but not on themselves.
  constexpr int64_t kMostSelfAttending = 2051;
  if (c.problem.key_layout && !problem.key_layout && queries.tokens() > 4 * kMostSelfAttending) {
    for (int64_t& length : queries.lengths) length = std::min(length, kMostSelfAttending);
    queries = padded_layout(queries.format, queries.lengths, c.problem.sharding);
  }
  problem.layout = laid_out(queries);
  if (problem.layout.format != Format::thd && traits.at("offsets") == "1") {
    problem.ignored_offsets = c.problem.ignored_offsets;
    for (int64_t& offset : problem.ignored_offsets)
      offset = std::min(offset, problem.layout.axis_length());
  }
  if (const std::string rule = broken_rule(problem); rule != broken_rule(c.problem))
    throw InvalidInput(rule);
  check_memory(problem);

  Case result = c;
  result.problem = std::move(problem);
  result.memory = changed.memory;
  if (c.probe == Probe::causality && !op.is_causal(result.problem)) result.probe = Probe::none;
  if (c.probe == Probe::split && result.problem.extras != c.problem.extras)
    result.probe = Probe::none;
  return result;
}

}  // namespace seamcheck::cases
