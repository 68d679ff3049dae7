#include "cases/reach.hpp"

#include <algorithm>

namespace seamcheck::cases {

std::vector<Reach> reaches_of(const Problem& problem) {
  const Signature& op = problem.signature();
  int64_t longest = 0;
  for (int64_t i = 0; i < problem.layout.sequences(); ++i) {
    longest = std::max(longest, std::min(problem.layout.lengths[i], problem.keys().lengths[i]));
  }
  const auto bounded = [&](const char* option) {
    return std::min(problem.integer(option), kMaxRows);
  };
  std::vector<Reach> reaches;
  const auto add = [&](const char* option, int64_t tokens, const char* fill) {
    reaches.push_back({option, tokens, longest > tokens, fill});
  };
  for (const char* window : {"window_left", "window_right"}) {
    if (op.parameter(window) != nullptr && bounded(window) >= 0) {
      add(window, bounded(window) + 1, "edges");
    }
  }
  if (op.input("blocks") != nullptr || op.output("blocks") != nullptr) {
    add("topk", (bounded("topk") + 1) * bounded("block_size") - 1, "");
  }
  return reaches;
}

}  // namespace seamcheck::cases
