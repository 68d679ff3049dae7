#include "cases/decoys.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace seamcheck {
namespace {

Value other_value(const ParameterSpec& spec, const Problem& problem) {
  switch (spec.kind) {
    case ParameterSpec::Kind::flag:
      return int64_t{!problem.flag(spec.name)};
    case ParameterSpec::Kind::word:
      return spec.choices[problem.word(spec.name) == spec.choices[0] ? 1 : 0];
    case ParameterSpec::Kind::integer: {
      // An even step keeps a count of channel pairs valid.
      const int64_t value = problem.integer(spec.name);
      return value > 2 ? value - 2 : value + 2;
    }
    case ParameterSpec::Kind::number:
      return int64_t{problem.real(spec.name) == 0 ? 1 : 0};
    default:
      return problem.real(spec.name) == 0 ? 1.0 : problem.real(spec.name) / 4;
  }
}

void rotate(Layout& layout) {
  for (auto* list : {&layout.lengths, &layout.padded})
    std::rotate(list->begin(), list->begin() + 1, list->end());
}

}  // namespace

std::vector<Case> decoys_of(const Case& c) {
  std::vector<Case> decoys;
  for (const ParameterSpec& spec : c.problem.signature().parameters) {
    if (spec.kind == ParameterSpec::Kind::size) continue;
    decoys.emplace_back(c).problem.parameters[spec.name] = other_value(spec, c.problem);
  }
  Problem& reordered = decoys.emplace_back(c).problem;
  rotate(reordered.layout);
  if (reordered.key_layout) rotate(*reordered.key_layout);
  // Each decoy shares with the case what another changes, and only the first fills a cache that
  // keeps its first entry. So a dense case tries the options first, and a strided one the strides.
  const bool is_dense = c.memory == Memory::dense;
  decoys.insert(is_dense ? decoys.end() : decoys.begin(), c)->memory =
      is_dense ? Memory::strided : Memory::dense;
  std::erase_if(decoys, [&](const Case& decoy) {
    try {
      validate(decoy.problem);
    } catch (const InvalidInput&) {
      return true;
    }
    return decoy == c;
  });
  return decoys;
}

}  // namespace seamcheck
