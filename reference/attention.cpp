// Dense attention: query i sees keys i + d - window_left .. i + d + window_right, where d is the
// number of keys less the number of queries, or 0 if they are aligned at the top left.
#include <algorithm>

#include "reference/masked_attention.hpp"

namespace seamcheck::reference {

Results attention(const Request& request) {
  const Problem& problem = request.problem;
  const auto window = [&](const char* name) {
    constexpr int64_t kUnbounded = 2 * kMaxRows;
    return problem.integer(name) < 0 ? kUnbounded : std::min(problem.integer(name), kUnbounded);
  };
  const int64_t left = window("window_left");
  const int64_t right = problem.flag("causal") ? 0 : window("window_right");
  const bool top_left = problem.word("align") == "top_left";
  const std::vector<int64_t>& queries = problem.layout.lengths;
  const std::vector<int64_t>& keys = problem.keys().lengths;
  const auto d = [&](int64_t sequence) {
    return top_left ? 0 : keys[sequence] - queries[sequence];
  };
  const auto between = [](int64_t first, int64_t last, int64_t length) {
    return Range{std::clamp<int64_t>(first, 0, length), std::clamp<int64_t>(last + 1, 0, length)};
  };

  Mask mask;
  mask.keys_seen_by = [&](int64_t sequence, int64_t i) {
    const Range seen = between(i + d(sequence) - left, i + d(sequence) + right, keys[sequence]);
    return seen.size() > 0 ? std::vector{seen} : std::vector<Range>{};
  };
  mask.queries_seeing = [&](int64_t sequence, int64_t j) {
    return between(j - d(sequence) - right, j - d(sequence) + left, queries[sequence]);
  };
  return masked_attention(request, mask);
}

}  // namespace seamcheck::reference
