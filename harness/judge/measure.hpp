// Compares outputs with the reference, by the rule that each one's signature names.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "harness/judge/geometry.hpp"
#include "reference/reference.hpp"

namespace seamcheck::judge {

// Whether a whole row of an output is to be judged.
using RowFilter = std::function<bool(const TensorSpec&, int64_t whole_row)>;

struct OutputErrors {
  struct Worst {
    double ratio = 0;
    int64_t row = 0;      // Of the whole tensor.
    int64_t element = 0;  // In that row.
    std::size_t copy = 0;
    double got = 0;
    double expected = 0;
    double limit = 0;
    std::string detail;  // Stands in for the three numbers where they say too little.
  };

  const TensorSpec* spec = nullptr;
  RowShape shape;
  std::vector<float> ratios;  // Of error to limit, [row][head]. NaN where nothing was judged.
  Worst worst;
  int64_t judged_rows = 0;
  std::vector<int64_t> wrong_rows;  // Ascending.
  bool zeros_would_pass = true;
  bool flipped_infinity = false;  // +inf stands for the -inf of a row without keys.

  bool failed() const { return !wrong_rows.empty(); }
};

// One entry for each output that the observation has.
std::vector<OutputErrors> measure(const Observation& observation, const Geometry& geometry,
                                  const reference::Results& results, const RowFilter& filter = {});

// The reference's results for an observation: on its inputs, and on those of its outputs that
// others are judged on.
reference::Results evaluate(const Observation& observation,
                            const std::optional<reference::Sample>& sample = std::nullopt);

}  // namespace seamcheck::judge
