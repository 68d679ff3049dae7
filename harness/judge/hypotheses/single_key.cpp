// Each wrong row of dense attention misses one key, or sees one that its mask hides. A key with
// weight p moves the row to (o -+ p v) / (1 -+ p), so no new reference result is needed.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// Among many keys, one would fit by chance an error that is slight or has few channels.
constexpr double kClearRatio = 3;
constexpr int64_t kFewestChannels = 8;
constexpr double kMostProducts = 2e8;

const OutputErrors* errors_of(const Evidence& evidence, const std::string& name) {
  const auto found = std::ranges::find_if(
      evidence.errors, [&](const OutputErrors& errors) { return errors.spec->name == name; });
  return found == evidence.errors.end() ? nullptr : &*found;
}

// One head of one row. Cells count as in OutputErrors::ratios.
std::vector<double> cell_of(const Tensor& tensor, int64_t cell, int64_t width) {
  std::vector<double> values(width);
  load(tensor.dtype(), tensor.data() + cell * width * size_of(tensor.dtype()), width,
       values.data());
  return values;
}

class KeySearch {
 public:
  KeySearch(const Evidence& evidence, const OutputErrors& o, bool missed)
      : evidence_(evidence),
        problem_(evidence.observation.problem),
        o_(o),
        lse_(errors_of(evidence, "lse")),
        missed_(missed),
        key_starts_(offsets_of(problem_.keys().lengths)) {}

  // The key of the worst cell, if every wrong cell has one.
  std::optional<int64_t> explain() {
    const std::optional<int64_t> key =
        best_key(o_.worst.row * o_.shape.heads + o_.worst.element / o_.shape.width);
    for (int64_t cell = 0; key && cell < std::ssize(o_.ratios); ++cell) {
      if ((o_.ratios[cell] > 1 || lse_is_wrong(cell)) && !best_key(cell)) return std::nullopt;
    }
    return key;
  }

 private:
  struct Reading {
    std::vector<double> got, expected, limit;
  };

  bool lse_is_wrong(int64_t cell) const { return lse_ != nullptr && lse_->ratios[cell] > 1; }

  Reading read(const std::string& name, int64_t cell, int64_t width) const {
    const reference::Expected& result = evidence_.results.at(name);
    int64_t entry = evidence_.geometry.origin(*o_.spec, cell / o_.shape.heads).packed;
    if (result.rows) entry = std::ranges::lower_bound(*result.rows, entry) - result.rows->begin();
    const int64_t packed_cell = entry * o_.shape.heads + cell % o_.shape.heads;
    Reading reading{.expected = cell_of(result.value, packed_cell, width),
                    .limit = cell_of(result.limit, packed_cell, width)};
    const auto& outputs = evidence_.observation.outputs;
    if (outputs.contains(name)) reading.got = cell_of(outputs.at(name)[0], cell, width);
    return reading;
  }

  // The first and the last position that the mask lets through, which need not exist.
  std::pair<int64_t, int64_t> window_of(const RowOrigin& query) const {
    const auto reach = [&](const char* name) {
      return problem_.integer(name) < 0 ? 2 * kMaxRows
                                        : std::min(problem_.integer(name), 2 * kMaxRows);
    };
    int64_t centre = query.position;
    if (problem_.word("align") == "bottom_right") {
      centre += problem_.keys().lengths[query.sequence] - problem_.layout.lengths[query.sequence];
    }
    const int64_t first = centre - reach("window_left");
    const int64_t last = centre + (problem_.flag("causal") ? 0 : reach("window_right"));
    if (!problem_.extras.contains("key_range")) return {first, last};
    const std::vector<double> range =
        cell_of(evidence_.observation.inputs.at("key_range"),
                evidence_.geometry.whole_row(*o_.spec, query.packed), 2);
    return {std::max(first, static_cast<int64_t>(range[0])),
            std::min(last, static_cast<int64_t>(range[1]) - 1)};
  }

  // The worst error over limit once the weight, negative for a missed key, is applied.
  static double misfit(const Reading& o, double weight, const std::vector<double>& v) {
    double worst = 0;
    for (std::size_t i = 0; i < v.size(); ++i) {
      const double error = std::abs(o.got[i] - (o.expected[i] + weight * v[i]) / (1 + weight));
      if (!(error <= o.limit[i])) return HUGE_VAL;
      if (error > 0) worst = std::max(worst, error / o.limit[i]);
    }
    return worst;
  }

  std::optional<int64_t> best_key(int64_t cell) {
    const RowOrigin query = evidence_.geometry.origin(*o_.spec, cell / o_.shape.heads);
    const TensorMap& inputs = evidence_.observation.inputs;
    const TensorSpec& key_spec = *problem_.signature().input("k");
    const int64_t length = problem_.keys().lengths[query.sequence];
    const int64_t key_heads = problem_.integer("hkv");
    const int64_t key_head = cell % o_.shape.heads / (o_.shape.heads / key_heads);
    const double scale = problem_.real("scale");
    const double softcap = problem_.real("softcap");
    const std::vector<double> q = cell_of(inputs.at("q"), cell, problem_.integer("d"));
    products_ += static_cast<double>(length) * static_cast<double>(std::ssize(q) + o_.shape.width);
    if (products_ > kMostProducts) return std::nullopt;

    const Reading o = read("o", cell, o_.shape.width);
    const Reading lse = read("lse", cell, 1);
    const auto [first, last] = window_of(query);
    std::optional<int64_t> best;
    double least = HUGE_VAL;
    for (int64_t key = 0; key < length; ++key) {
      if ((key >= first && key <= last) != missed_) continue;
      const int64_t row = evidence_.geometry.whole_row(key_spec, key_starts_[query.sequence] + key);
      const std::vector<double> k = cell_of(inputs.at("k"), row * key_heads + key_head, q.size());
      double score = scale * std::inner_product(q.begin(), q.end(), k.begin(), 0.0);
      if (softcap > 0) score = softcap * std::tanh(score / softcap);
      const double weight = (missed_ ? -1 : 1) * std::exp(score - lse.expected[0]);
      if (lse_is_wrong(cell) &&
          !(std::abs(lse.got[0] - lse.expected[0] - std::log1p(weight)) <= lse.limit[0])) {
        continue;
      }
      const double ratio =
          misfit(o, weight, cell_of(inputs.at("v"), row * key_heads + key_head, o_.shape.width));
      if (ratio < least) best = key;
      least = std::min(least, ratio);
    }
    return best;
  }

  const Evidence& evidence_;
  const Problem& problem_;
  const OutputErrors& o_;
  const OutputErrors* lse_;
  bool missed_;
  std::vector<int64_t> key_starts_;
  double products_ = 0;
};

}  // namespace

void add_single_key_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const OutputErrors* o = errors_of(evidence, "o");
  if (o == nullptr || o->worst.ratio < kClearRatio || o->shape.width < kFewestChannels) return;
  const RowOrigin worst = evidence.geometry.origin(*o->spec, o->worst.row);
  for (const bool missed : {true, false}) {
    const std::optional<int64_t> key = KeySearch(evidence, *o, missed).explain();
    if (!key) continue;
    list.push_back({missed ? "key_missed" : "key_added",
                    fmt::format("each wrong row of o {}: for position {} of sequence {}, key {} or "
                                "one with the same values",
                                missed ? "misses one key" : "sees one key that its mask hides",
                                worst.position, worst.sequence, *key),
                    [] { return true; }, true});
  }
}

}  // namespace seamcheck::judge
