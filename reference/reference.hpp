// The float64 references: what each op should give, and how far off a sound kernel may be.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/observation.hpp"

namespace seamcheck::reference {

struct SelectionVerdict {
  double ratio = 0;    // Of error to limit. Infinite if the row's structure is wrong.
  std::string reason;  // Given when the ratio is above 1.
};

// One output, packed (see placement.hpp).
struct Expected {
  // fp64, but exact outputs and selections have the tensor's own type.
  Tensor value;
  // fp64. For `element` it has the shape of `value`; for `row_rms` that shape without its last
  // axis; for `selection` it holds each row's slack in score; for `exact` it is empty. NaN marks
  // what a sample left out.
  Tensor limit;
  // If given, `value` and `limit` hold only these entries of the first axis, ascending.
  std::optional<std::vector<int64_t>> rows;
  // For `selection`: judges the ids in a packed row. Safe to call from several threads.
  std::function<SelectionVerdict(int64_t row, std::span<const int32_t> ids)> judge_selection;
};

using Results = std::map<std::string, Expected>;

// Asks for part of a large result. An op may always give more.
struct Sample {
  std::vector<int64_t> rows;  // Packed query rows, ascending.
  int64_t key_heads = 0;      // If positive, this many are enough, the first and last among them.
  // Packed key rows, ascending, for attention's dk, dv and dsinks. These need `lse` and `o` of
  // every query that sees them, which are taken from the inputs if they are there, and else
  // computed.
  std::vector<int64_t> key_rows;
};

// Evaluates every output of `problem` but those of `rank_sum`, on packed inputs of any element
// type. Of the layouts it reads the lengths alone (and the padding, for ops that move rows), and it
// ignores the sharding. If `inputs` holds an output that `feeds_reference`, the others are computed
// on that value. The limits allow for the roundings that `promises` declares.
Results evaluate(const Problem& problem, const TensorMap& inputs,
                 const std::optional<Sample>& sample = std::nullopt, const Promises& promises = {});

// How far the latest of the evaluations' loops has come, from 0 to 1. Any thread may ask.
double share_done();

// What the limits of `output` are multiplied by under this sharding and these promises: 1 unless
// ranks merge their partial results in 16 bits.
double limit_factor(const Problem& problem, const Promises& promises, const TensorSpec& output);

}  // namespace seamcheck::reference
