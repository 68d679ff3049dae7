// The pairs were turned by other angles than were meant.
#include <fmt/core.h>

#include <cmath>
#include <map>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// The angle that was used for a whole row, from the position and the frequency that were meant.
using Angle = std::function<double(int64_t row, double position, double frequency)>;

// Turning x by the difference, and dy back by it, makes the meant angles give what those would.
bool passes_with(const Evidence& evidence, const Angle& angle) {
  Observation restated = evidence.observation;
  const Problem& problem = restated.problem;
  const TensorMap& inputs = evidence.observation.inputs;
  const std::vector<double> frequencies = inputs.at("inv_freq").values();
  const int64_t pairs = std::ssize(frequencies);
  const int64_t heads = problem.integer("h");
  const int64_t width = problem.integer("d");
  const int64_t columns = inputs.contains("axis") ? problem.integer("axes") : 1;
  const bool adjacent = problem.word("pairs") == "adjacent";
  const int64_t first = problem.word("channels") == "last" ? width - 2 * pairs : 0;
  const reference::Placement& placement = evidence.geometry.placement({});
  const auto position = [&](int64_t row, int64_t pair) {
    if (!inputs.contains("positions"))
      return static_cast<double>(placement.origins()[row].position);
    const auto column = static_cast<int64_t>(columns > 1 ? inputs.at("axis").get(pair) : 0);
    return inputs.at("positions").get(row * columns + column);
  };
  for (const auto& [name, sign] : {std::pair{"x", 1}, {"dy", -1}}) {
    if (!inputs.contains(name)) continue;
    Tensor& x = restated.inputs[name] = inputs.at(name).converted(DType::fp64).clone();
    for (const int64_t row : placement.packed_rows()) {
      for (int64_t i = 0; i < pairs; ++i) {
        const double p = position(row, i);
        const double turn = sign * (angle(row, p, frequencies[i]) - p * frequencies[i]);
        for (int64_t head = row * heads; head < (row + 1) * heads; ++head) {
          double& a = x.as<double>()[head * width + first + (adjacent ? 2 * i : i)];
          double& b = (&a)[adjacent ? 1 : pairs];
          const double turned = a * std::cos(turn) - b * std::sin(turn);
          b = b * std::cos(turn) + a * std::sin(turn);
          a = turned;
        }
      }
    }
  }
  return passes(evidence, restated);
}

// Each row's place among those that have the same label.
template <class Label>
bool passes_counting(const Evidence& evidence, bool counts_padding, Label label) {
  std::map<std::pair<int64_t, int64_t>, int64_t> counts;
  std::vector<int64_t> places;
  for (const RowOrigin& origin : evidence.geometry.placement({}).origins()) {
    int64_t& count = counts[label(origin)];
    places.push_back(count);
    if (origin.real || counts_padding) ++count;
  }
  return passes_with(evidence, [&](int64_t row, double /*position*/, double frequency) {
    return static_cast<double>(places[row]) * frequency;
  });
}

void add_position_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const Problem& problem = evidence.observation.problem;
  using Key = std::pair<int64_t, int64_t>;
  const auto holds = [&evidence](auto label) {
    return passes_counting(evidence, true, label) || passes_counting(evidence, false, label);
  };
  if (problem.layout.format == Format::thd && problem.layout.sequences() > 1) {
    list.push_back({"positions_run_on", "positions run on across the pack, and do not restart at 0",
                    [=] { return holds([](const RowOrigin& /*origin*/) { return Key{}; }); }});
  }
  if (problem.sharding.ranks() == 1) return;
  list.push_back({"positions_local",
                  "positions are local to the rank: each counts its own rows from 0",
                  [=, &problem] {
                    return holds([](const RowOrigin& o) {
                             return Key{o.rank, o.sequence};
                           }) ||
                           (problem.layout.format == Format::thd && holds([](const RowOrigin& o) {
                              return Key{o.rank, 0};
                            }));
                  }});
}

}  // namespace

void add_rope_hypotheses(Hypotheses& list, const Evidence& evidence) {
  add_position_hypotheses(list, evidence);
  list.push_back({"turned_back", "the pairs turn the wrong way", [&] {
                    return passes_with(evidence, [](int64_t /*row*/, double p, double frequency) {
                      return -p * frequency;
                    });
                  }});
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    const auto holds = [&evidence, dtype] {
      // The bits say which of the position, the frequency and their product are rounded.
      for (int which = 1; which < 8; ++which) {
        const auto held = [&](int bit, double x) {
          return (which & bit) != 0 ? round_to(dtype, round_to(DType::fp32, x)) : x;
        };
        const auto angle = [&](int64_t /*row*/, double p, double frequency) {
          return held(4, held(1, p) * held(2, frequency));
        };
        if (passes_with(evidence, angle)) return true;
      }
      return false;
    };
    list.push_back(
        {"precision",
         fmt::format("precision: holding the positions, the frequencies or the angles in "
                     "{} explains the error; they need fp32",
                     to_string(dtype)),
         holds});
  }
}

}  // namespace seamcheck::judge
