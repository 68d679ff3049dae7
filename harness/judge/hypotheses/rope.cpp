// The pairs were turned by other angles than were meant.
#include <fmt/core.h>

#include <algorithm>
#include <complex>
#include <map>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

using Complex = std::complex<double>;

// The angle that was used for a whole row, from the position and the frequency that were meant.
using Angle = std::function<double(int64_t row, double position, double frequency)>;

// The pairs of a call, as complex numbers.
struct Pairs {
  explicit Pairs(const Evidence& evidence)
      : problem(evidence.observation.problem),
        inputs(evidence.observation.inputs),
        placement(evidence.geometry.placement({})),
        frequencies(inputs.at("inv_freq").values()),
        count(std::ssize(frequencies)),
        heads(problem.integer("h")),
        columns(inputs.contains("axis") ? problem.integer("axes") : 1),
        width(problem.integer("d")),
        first(problem.word("channels") == "last" ? width - 2 * count : 0),
        adjacent(problem.word("pairs") == "adjacent") {}

  double position(int64_t row, int64_t pair) const {
    if (!inputs.contains("positions"))
      return static_cast<double>(placement.origins()[row].position);
    const auto column = static_cast<int64_t>(columns > 1 ? inputs.at("axis").get(pair) : 0);
    return inputs.at("positions").get(row * columns + column);
  }
  Complex get(const Tensor& x, int64_t row, int64_t head, int64_t pair) const {
    const int64_t at = index(row, head, pair);
    return {x.get(at), x.get(at + (adjacent ? 1 : count))};
  }
  void set(Tensor& x, int64_t row, int64_t head, int64_t pair, Complex value) const {
    const int64_t at = index(row, head, pair);
    x.set(at, value.real());
    x.set(at + (adjacent ? 1 : count), value.imag());
  }

  int64_t index(int64_t row, int64_t head, int64_t pair) const {
    return (row * heads + head) * width + first + (adjacent ? 2 * pair : pair);
  }

  const Problem& problem;
  const TensorMap& inputs;
  const reference::Placement& placement;

  std::vector<double> frequencies;
  int64_t count, heads, columns;

  int64_t width, first;
  bool adjacent;
};

// Turning x by the difference, and dy back by it, makes the meant angles give what those would.
bool passes_with(const Evidence& evidence, const Angle& angle) {
  Observation restated = evidence.observation;
  const Pairs pairs(evidence);
  for (const auto& [name, sign] : {std::pair{"x", 1}, {"dy", -1}}) {
    if (!restated.inputs.contains(name)) continue;
    Tensor& x = restated.inputs[name] = restated.inputs[name].converted(DType::fp64).clone();
    for (const int64_t row : evidence.geometry.placement({}).packed_rows()) {
      for (int64_t i = 0; i < pairs.count; ++i) {
        const double p = pairs.position(row, i);
        const double f = pairs.frequencies[i];
        const Complex turn = std::polar(1.0, sign * (angle(row, p, f) - p * f));
        for (int64_t head = 0; head < pairs.heads; ++head) {
          pairs.set(x, row, head, i, pairs.get(x, row, head, i) * turn);
        }
      }
    }
  }
  return passes(evidence, restated);
}

// The position, within `reach` of the meant one, whose angles best fit a row of y.
double position_used(const Evidence& evidence, const Pairs& pairs, int64_t row, int64_t reach) {
  const double least = pairs.position(row, 0) - static_cast<double>(reach);
  std::vector<double> fits(2 * reach + 1);
  for (int64_t i = 0; i < pairs.count; ++i) {
    Complex turn = 0;
    for (int64_t head = 0; head < pairs.heads; ++head) {
      turn += pairs.get(evidence.observation.outputs.at("y")[0], row, head, i) *
              std::conj(pairs.get(evidence.observation.inputs.at("x"), row, head, i));
    }
    turn *= std::polar(1.0, -least * pairs.frequencies[i]);
    const Complex step = std::polar(1.0, -pairs.frequencies[i]);
    for (double& fit : fits) {
      fit += turn.real();
      turn *= step;
    }
  }
  return least + static_cast<double>(std::ranges::max_element(fits) - fits.begin());
}

// Any other rule for positions shows in the outputs themselves.
void add_position_search(Hypotheses& list, const Evidence& evidence) {
  constexpr int64_t kFewestPairs = 4;  // With fewer, some position would fit by chance.
  constexpr double kMostSteps = 1e8;
  const Pairs pairs(evidence);
  const OutputErrors& y = evidence.errors[0];
  const int64_t reach = evidence.observation.problem.layout.rows();
  const double steps =
      2.0 * static_cast<double>(reach * pairs.count) * static_cast<double>(y.wrong_rows.size());
  if (y.spec->is_gradient() || !y.failed() || pairs.count < kFewestPairs || steps > kMostSteps)
    return;
  std::map<int64_t, double> used;
  for (const int64_t row : y.wrong_rows) used[row] = position_used(evidence, pairs, row, reach);
  const auto [row, position] = *used.begin();
  const RowOrigin origin = evidence.geometry.origin(*y.spec, row);
  list.push_back(
      {"other_positions",
       fmt::format("tokens are turned by other positions: token {} of sequence {}, on rank {}, by "
                   "{} in place of {}",
                   origin.position, origin.sequence, origin.rank, position, pairs.position(row, 0)),
       [&evidence, used] {
         return passes_with(evidence, [&](int64_t at, double p, double frequency) {
           return (used.contains(at) ? used.at(at) : p) * frequency;
         });
       }});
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
  if (const Pairs pairs(evidence); pairs.columns > 1) {
    const auto by_first = [&evidence, columns = pairs.columns](int64_t row, double /*p*/,
                                                               double frequency) {
      return evidence.observation.inputs.at("positions").get(row * columns) * frequency;
    };
    list.push_back({"input_ignored",
                    "the input axis is ignored: every pair reads column 0 of positions",
                    [=, &evidence] { return passes_with(evidence, by_first); }});
  }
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
  add_position_search(list, evidence);
}

}  // namespace seamcheck::judge
