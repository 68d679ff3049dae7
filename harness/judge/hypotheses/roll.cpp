#include <algorithm>
#include <cstring>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// Whether every wrong row of y is a row of x that left by the other end of its sequence.
bool wraps_round(const Evidence& evidence) {
  const Observation& observation = evidence.observation;
  const OutputErrors& errors = evidence.errors[0];
  if (errors.spec->name != "y" || !errors.failed()) return false;
  const reference::Placement& placement = evidence.geometry.placement(*errors.spec);
  const Tensor& x = observation.inputs.at("x");
  const Tensor& y = observation.outputs.at("y")[0];
  const int64_t bytes = errors.shape.row_size() * size_of(x.dtype());
  const int64_t shift = std::clamp(observation.problem.integer("shift"), -kMaxRows, kMaxRows);
  return std::ranges::all_of(errors.wrong_rows, [&](int64_t row) {
    const RowOrigin& origin = placement.origins()[row];
    if (!origin.real) return false;
    const int64_t length = observation.problem.layout.lengths[origin.sequence];
    const int64_t source = origin.position - shift;
    if (source >= 0 && source < length) return false;
    const int64_t wrapped = (source % length + length) % length;
    const int64_t from = placement.packed_rows()[origin.packed - origin.position + wrapped];
    return std::memcmp(y.data() + row * bytes, x.data() + from * bytes, bytes) == 0;
  });
}

}  // namespace

void add_roll_hypotheses(Hypotheses& list, const Evidence& evidence) {
  if (evidence.observation.problem.word("padding") == "fill") {
    list.push_back({"padding_shifted",
                    "padding is shifted into real tokens: the outputs are those of padding=shift, "
                    "which rolls over the padded lengths",
                    [&] {
                      Observation restated = evidence.observation;
                      restated.problem.set("padding", "shift");
                      return passes(evidence, restated);
                    }});
  }
  list.push_back(
      {"wraps_round",
       "tokens that leave one end of a sequence wrap round to the other, in place of the fill",
       [&] { return wraps_round(evidence); }, true});
}

}  // namespace seamcheck::judge
