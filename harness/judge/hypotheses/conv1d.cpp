// The mistakes of a convolution's cache.
#include <algorithm>
#include <cmath>

#include "harness/judge/hypothesis.hpp"

namespace seamcheck::judge {
namespace {

// One entry of xt.
struct Entry {
  int64_t sequence, channel;
  int64_t slot;      // From 0, the oldest.
  int64_t position;  // Of the token that belongs there. Negative ones come from x0.
  double got;
};

class Cache {
 public:
  explicit Cache(const Evidence& evidence)
      : evidence_(evidence),
        problem_(evidence.observation.problem),
        channels_(problem_.integer("c")),
        slots_(problem_.integer("w") - 1),
        rows_(problem_.layout.sequences() + 1) {
    const auto& origins = evidence.geometry.placement({}).origins();
    for (int64_t row = 0; row < std::ssize(origins); ++row) {
      rows_[origins[row].sequence].push_back(row);
    }
  }

  bool holds_outputs() const {
    const reference::Expected& y = evidence_.results.at("y");
    return all_entries([&](const Entry& entry) {
      if (entry.position < 0) return entry.got == 0 || is_input(entry, entry.position);
      const int64_t i = origin(entry, entry.position).packed * channels_ + entry.channel;
      return std::abs(entry.got - y.value.get(i)) <= y.limit.get(i);
    });
  }

  bool ends_a_token_early() const {
    return all_entries([&](const Entry& entry) {
      return entry.position == -slots_ || is_input(entry, entry.position - 1);
    });
  }

  bool ends_in_padding() const {
    return all_entries([&](const Entry& entry) {
      return is_input(entry, problem_.layout.padded[entry.sequence] - slots_ + entry.slot);
    });
  }

  // What lies before the call, or on another rank than the last token, is 0 or was left as it was.
  bool holds_last_piece_alone() const {
    return all_entries([&](const Entry& entry) {
      const int64_t last = problem_.layout.lengths[entry.sequence] - 1;
      const bool is_at_hand =
          entry.position >= 0 && origin(entry, entry.position).rank == origin(entry, last).rank;
      return is_input(entry, entry.position) ||
             (!is_at_hand && (entry.got == 0 || is_input(entry, entry.slot - slots_)));
    });
  }

 private:
  bool all_entries(const std::function<bool(const Entry&)>& is_explained) const {
    const auto failed = std::ranges::find_if(evidence_.errors, [](const OutputErrors& errors) {
      return errors.spec->name == "xt" && errors.failed();
    });
    if (failed == evidence_.errors.end()) return false;
    const Tensor& xt = evidence_.observation.outputs.at("xt")[failed->worst.copy];
    for (int64_t i = 0; i < xt.size(); ++i) {
      const int64_t sequence = i / slots_ / channels_;
      const int64_t position = problem_.layout.lengths[sequence] - slots_ + i % slots_;
      if (!is_explained({sequence, i / slots_ % channels_, i % slots_, position, xt.get(i)})) {
        return false;
      }
    }
    return true;
  }

  const RowOrigin& origin(const Entry& entry, int64_t position) const {
    return evidence_.geometry.placement({}).origins()[rows_[entry.sequence][position]];
  }

  bool is_input(const Entry& entry, int64_t position) const {
    const TensorMap& inputs = evidence_.observation.inputs;
    double x = 0;
    if (position >= 0) {
      x = inputs.at("x").get(rows_[entry.sequence][position] * channels_ + entry.channel);
    } else if (inputs.contains("x0")) {
      x = inputs.at("x0").get((entry.sequence * channels_ + entry.channel + 1) * slots_ + position);
    }
    return entry.got == x || (std::isnan(entry.got) && std::isnan(x));
  }

  const Evidence& evidence_;
  const Problem& problem_;
  int64_t channels_;
  int64_t slots_;
  Grouping rows_;  // Of each sequence, with its padding.
};

// The cache that is read and the one that is written may differ in this.
bool passes_reversed(const Evidence& evidence, bool x0, bool xt) {
  return passes(evidence, transformed(evidence.observation, [&](const TensorSpec& spec,
                                                                const Tensor& tensor) {
                  if (spec.axis != Axis::sequence) return tensor;
                  if (!(spec.name == "x0" || spec.gradient_of == "x0" ? x0 : xt)) return tensor;
                  std::vector<int64_t> from;
                  for (int64_t i = tensor.shape()[2] - 1; i >= 0; --i) from.push_back(i);
                  return take_along(tensor, 2, from);
                }));
}

}  // namespace

void add_conv1d_hypotheses(Hypotheses& list, const Evidence& evidence) {
  const std::set<std::string>& extras = evidence.observation.problem.extras;
  if (!extras.contains("x0") && !extras.contains("xt")) return;
  // These read xt alone, so they cannot explain a wrong y.
  if (std::ranges::none_of(evidence.errors, [](const OutputErrors& errors) {
        return errors.spec->name == "y" && errors.failed();
      })) {
    const auto add = [&](const char* id, const char* cause, bool (Cache::*holds)() const) {
      list.push_back({id, cause, [&, holds] { return (Cache(evidence).*holds)(); }});
    };
    add("cache_of_short_piece",
        "the cache is taken from the last piece alone, though that is shorter than the window: the "
        "tokens before it, in x0 or on another rank, are lost",
        &Cache::holds_last_piece_alone);
    add("cache_of_outputs",
        "the cache is taken after the convolution and its activation: it holds y, not the raw x",
        &Cache::holds_outputs);
    add("cache_of_padding", "the cache is taken from the last rows, padding included",
        &Cache::ends_in_padding);
    add("cache_ends_early", "the cache ends one token early, as the oldest W - 1 of W columns do",
        &Cache::ends_a_token_early);
  }
  list.push_back({"cache_reversed", "the cache has the newest token first, not the oldest", [&] {
                    return passes_reversed(evidence, true, true) ||
                           passes_reversed(evidence, false, true) ||
                           passes_reversed(evidence, true, false);
                  }});
  list.push_back(
      states_transposed(evidence, "the cache is laid out as (W - 1) x C, not C x (W - 1)"));
}

}  // namespace seamcheck::judge
