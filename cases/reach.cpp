#include "cases/reach.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "cases/traits.hpp"
#include "core/error.hpp"

namespace seamcheck::cases {
namespace {

// Every tier exceeds a shorter reach anyway, and a plain implementation cannot afford a longer one.
constexpr int64_t kShortestReach = 64;
constexpr int64_t kLongestReach = 8200;
constexpr int kLeastCases = 4;
constexpr int64_t kSampledRows = 32;

bool falls_short(const Case& c, const Reach& reach) {
  const bool was_fitted = c.fitted.contains(reach.option) || c.fitted.contains("block_size");
  return was_fitted && !c.expect_refusal && !reach.is_exceeded && reach.tokens >= kShortestReach &&
         reach.tokens <= kLongestReach;
}

// What most often has a path of its own in a kernel.
std::set<std::string> paths_of(const Problem& problem) {
  return {to_string(problem.dtype), to_string(problem.layout.format),
          problem.sharding.ranks() > 1 ? "sharded" : "whole",
          problem.gradients ? "backward" : "forward"};
}

// The last rows are always sampled, and their windows begin at the keys that `edges` marks.
std::optional<Case> beyond(Case c, const Reach& reach) {
  constexpr int64_t kEdge = 512;
  Traits traits = traits_of(c);
  traits["lens.most"] = ladder_of("lens.most").front();
  if (!c.fitted.contains("lens")) traits["lens.multiple"] = ladder_of("lens.multiple").front();
  Problem& problem = c.problem;
  const int64_t length = reach.tokens + kEdge * (1 + reach.tokens / (4 * kEdge)) + 1;
  problem.layout = padded_layout(problem.layout.format, {7, length}, problem.sharding);
  problem.key_layout.reset();
  problem.ignored_offsets.clear();
  c.probe = Probe::none;
  c.sample = kSampledRows;
  c.fitted.insert("lens");
  try {
    return with_traits(c, traits);
  } catch (const InvalidInput&) {
    return std::nullopt;
  }
}

}  // namespace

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

std::vector<Case> lengthened(const std::vector<Case>& fitted,
                             const std::function<bool(const Case&)>& is_supported) {
  struct Covered {
    int cases = 0;
    std::set<std::string> paths;
  };
  std::map<std::pair<std::string, int64_t>, Covered> by_reach;
  std::vector<Case> added;
  for (const Case& c : fitted) {
    if (c.fitted.empty()) continue;
    for (const Reach& reach : reaches_of(c.problem)) {
      Covered& covered = by_reach[{reach.option, reach.tokens}];
      const std::set<std::string> paths = paths_of(c.problem);
      const bool adds = covered.cases < kLeastCases || !std::ranges::includes(covered.paths, paths);
      if (!adds || !falls_short(c, reach)) continue;
      std::optional<Case> longer = beyond(c, reach);
      if (!longer || !is_supported(*longer)) continue;
      if (covered.cases++ % 2 == 0 && !reach.fill.empty()) longer->data = reach.fill;
      covered.paths.insert(paths.begin(), paths.end());
      added.push_back(*std::move(longer));
    }
  }
  return added;
}

}  // namespace seamcheck::cases
