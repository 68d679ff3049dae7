// The golden set has rules of its own, so that a change to the matrix leaves its files alone.
#include <algorithm>
#include <array>
#include <map>

#include "core/features.hpp"
#include "golden/goldens.hpp"

namespace seamcheck::golden {
namespace {

constexpr std::array kFormats = {Format::thd, Format::bshd, Format::sbhd};
constexpr std::array kCpSizes = {1, 2, 3, 4, 8};

template <class Values>
auto in_rotation(const Values& values, std::size_t turn) {
  return values[turn % values.size()];
}

// Sizes are the least that kernels take. A parameter that is not here keeps its default.
std::vector<std::string> values_of(const ParameterSpec& spec) {
  static const std::map<std::string, std::vector<std::string>> table = {
      {"hq", {"2", "1", "2", "3", "2"}},
      {"hkv", {"1", "1", "2", "1", "1"}},
      {"d", {"8"}},
      {"dv", {"8", "8", "8", "8", "8", "8", "16"}},
      {"hi", {"2"}},
      {"di", {"8", "16"}},
      {"hk", {"1"}},
      {"hv", {"2", "1"}},
      {"k", {"8"}},
      {"v", {"8", "8", "8", "16"}},
      {"c", {"8", "3"}},
      {"w", {"4", "4", "2"}},
      {"topk", {"2", "1"}},
      {"block_size", {"4", "4", "2"}},
      {"rope_dim", {"4", "8", "4"}},
      {"window_left", {"-1", "-1", "-1", "3"}},
      {"window_right", {"-1", "-1", "-1", "-1", "-1", "-1", "2"}},
      {"shift", {"-1", "2", "-1", "-3"}},
      {"fill", {"0", "0", "-100"}},
      {"h", {"2", "1"}},
      {"r", {"8", "4", "6", "8"}},
      {"factor", {"1", "1", "1.25"}},
      {"softcap", {"2"}},
      {"g_per", {"channel"}},
      {"g_floor", {"-5"}}};
  if (const auto found = table.find(spec.name); found != table.end()) return found->second;
  if (spec.kind == ParameterSpec::Kind::flag) return {"1", "1", "0", "1", "0"};
  return spec.choices;
}

// The options and optional tensors that an op of the first release has gained since.
std::vector<std::string> additions_to(const Signature& op) {
  std::vector<std::string> names;
  if (!first_features().contains(op.name)) return names;
  for (const ParameterSpec& spec : op.parameters) {
    if (!knows_parameter(first_features(), op, spec)) names.push_back(spec.name);
  }
  for (const auto* tensors : {&op.inputs, &op.outputs}) {
    for (const TensorSpec& spec : *tensors) {
      if (spec.optional && !first_features().contains(op.name + "." + spec.name)) {
        names.push_back(spec.name);
      }
    }
  }
  return names;
}

DType dtype_at(const Signature& op, std::size_t turn) {
  if (op.moves_rows) {
    return in_rotation(std::array{DType::int64, DType::bf16, DType::int32, DType::fp32}, turn);
  }
  if (turn % 7 == 6) return DType::fp32;
  return turn % 4 == 1 ? DType::fp16 : DType::bf16;
}

Layout layout_at(Format format, const Sharding& sharding, std::size_t turn) {
  // The first case of each op crosses a chunk of 64 tokens.
  const std::vector<std::vector<int64_t>> packs = {{13, 0, 2}, {1, 14}, {15}, {11, 5}};
  return padded_layout(format, turn == 0 ? std::vector<int64_t>{3, 67} : in_rotation(packs, turn),
                       sharding);
}

// Of the op's additions, it has the one that is named.
Case case_at(const Signature& op, Format format, int cp, std::size_t turn,
             const std::string& addition = "") {
  const auto is_left_out = [&, additions = additions_to(op)](const std::string& name) {
    return name != addition && std::ranges::count(additions, name) > 0;
  };
  Problem problem{.op = op.name, .dtype = dtype_at(op, turn)};
  problem.sharding = {.cp = cp, .sp = turn % 7 == 1 ? 2 : 1};
  if (cp > 1) {
    problem.sharding.partition =
        in_rotation(std::array{Partition::zigzag, Partition::contiguous, Partition::striped},
                    turn % kCpSizes.size() + turn / kCpSizes.size() + 2);
  }
  problem.layout = layout_at(format, problem.sharding, turn);
  if (op.has_key_layout && problem.sharding.ranks() == 1 && turn > 0) {
    problem.key_layout = problem.layout;
    for (int64_t& length : problem.key_layout->lengths) length = (length + 3) / 2;
    problem.key_layout = padded_layout(format, problem.key_layout->lengths, problem.sharding);
  }
  for (const ParameterSpec& spec : op.parameters) {
    const std::vector<std::string> values = values_of(spec);
    if (!values.empty() && !is_left_out(spec.name))
      problem.set(spec.name, in_rotation(values, turn));
  }
  problem.gradients = op.has_gradients() && turn % 2 == 0;
  for (const TensorSpec& input : op.inputs) {
    if (input.optional && turn % 3 == 0 && (problem.gradients || !input.is_gradient()) &&
        !is_left_out(input.name)) {
      problem.extras.insert(input.name);
    }
  }
  if (!addition.empty() && op.parameter(addition) == nullptr) problem.extras.insert(addition);
  // Through the descriptor, so that everything left open takes the op's own default.
  Case c = parse_case(op.name);
  c.problem = std::move(problem);
  return parse_case(describe(c));
}

}  // namespace

std::vector<Case> golden_cases() {
  std::vector<Case> cases;
  for (const Signature& op : signatures()) {
    std::size_t turn = 0;
    for (const Format format : kFormats) {
      for (const int cp : kCpSizes) cases.push_back(case_at(op, format, cp, turn++));
    }
    // Even turns have gradients.
    for (const std::string& name : additions_to(op)) {
      for (int i = 0; i < 3; ++i)
        cases.push_back(case_at(op, kFormats[i], 1 << i, 2 + 2 * i, name));
    }
  }
  return cases;
}

}  // namespace seamcheck::golden
