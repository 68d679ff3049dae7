// Judging a large call by some of its rows.
#pragma once

#include <cstdint>
#include <limits>

#include "harness/judge/measure.hpp"

namespace seamcheck::judge {

// The first and last tokens of sequences and of ranks' runs, thinned evenly to `most_edges`, and
// `others` more rows.
struct Sampling {
  int64_t others = 0;
  int64_t most_edges = std::numeric_limits<int64_t>::max();
  int64_t key_heads = 0;  // As in reference::Sample.
};

// The reference's results for such rows of every output, and for rows that are not finite: all of
// those, or enough of them to fail.
reference::Results evaluate_sample(const Observation& observation, const Geometry& geometry,
                                   const Sampling& sampling);

// Of the output that has the most; 0 if no output was sampled.
int64_t sampled_rows(const reference::Results& results);

}  // namespace seamcheck::judge
