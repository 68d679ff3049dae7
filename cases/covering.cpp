#include "cases/covering.hpp"

#include <algorithm>
#include <charconv>
#include <optional>

#include "core/text.hpp"

namespace seamcheck::cases {
namespace {

// For each axis, the number of one of its values; or kOpen, where any will do.
using Picks = std::vector<int>;
constexpr int kOpen = -1;

class Coverer {
 public:
  Coverer(const CoveringPlan& plan, Dice dice) : plan_(plan), dice_(dice) {
    for (const CoveringAxis& axis : plan.problem_axes) add_axis(axis);
    for (const CoveringAxis& axis : plan.layout_axes) add_axis(axis);
    covered_.resize(values_.size() * values_.size());
  }

  // The layouts of a problem that agrees with `wanted`. There are none if nothing allowed does.
  std::vector<Choice> next_problem(const Picks& wanted) {
    std::vector<Choice> choices;
    std::optional<Picks> picks = best_completion(wanted);
    while (picks) {
      for (const int a : *picks) {
        for (const int b : *picks) covered_[a * values_.size() + b] = true;
      }
      choices.push_back(choice_of(*picks));
      if (std::ssize(choices) == plan_.layouts) break;
      std::fill(picks->begin() + std::ssize(plan_.problem_axes), picks->end(), kOpen);
      picks = best_completion(*picks);
    }
    return choices;
  }

  Picks anything() const { return Picks(draws_.size(), kOpen); }

  void for_each_missing_pair(const std::function<void(const Picks&)>& visit) const {
    for (std::size_t a = 0; a < values_.size(); ++a) {
      for (std::size_t b = 0; b < a; ++b) {
        if (values_[a].axis == values_[b].axis || covered_[a * values_.size() + b]) continue;
        Picks wanted = anything();
        wanted[values_[a].axis] = static_cast<int>(a);
        wanted[values_[b].axis] = static_cast<int>(b);
        visit(wanted);
      }
    }
  }

 private:
  struct AxisValue {
    std::size_t axis;
    std::vector<Setting> settings;
  };

  void add_axis(const CoveringAxis& axis) {
    std::vector<int>& draws = draws_.emplace_back();
    for (auto fragment = axis.begin(); fragment != axis.end(); ++fragment) {
      const auto first = std::find(axis.begin(), fragment, *fragment);
      draws.push_back(first == fragment ? static_cast<int>(values_.size())
                                        : draws[first - axis.begin()]);
      if (first != fragment) continue;
      AxisValue& value = values_.emplace_back(AxisValue{draws_.size() - 1, {}});
      for (const std::string& word : split(*fragment, " ")) {
        Setting setting{word.substr(0, word.find('=')), word.substr(word.find('=') + 1)};
        std::from_chars(setting.text.data(), setting.text.data() + setting.text.size(),
                        setting.number);
        value.settings.push_back(std::move(setting));
      }
    }
  }

  Choice choice_of(const Picks& picks) const {
    std::vector<const Setting*> settings;
    settings.reserve(2 * picks.size());
    for (const int pick : picks) {
      for (const Setting& setting : values_[pick].settings) settings.push_back(&setting);
    }
    return Choice(std::move(settings));
  }

  int new_pairs(const Picks& picks) const {
    int count = 0;
    for (const int a : picks) {
      for (const int b : picks) count += covered_[a * values_.size() + b] ? 0 : 1;
    }
    return count;
  }

  // Of a few random, allowed completions, the one that covers the most.
  std::optional<Picks> best_completion(const Picks& wanted) {
    constexpr int kCandidates = 3;
    constexpr int kTries = 600;
    std::optional<Picks> best;
    Picks picks = wanted;
    for (int tries = 0, found = 0; tries < kTries && found < kCandidates; ++tries) {
      for (std::size_t axis = 0; axis < picks.size(); ++axis) {
        if (wanted[axis] == kOpen)
          picks[axis] = draws_[axis][dice_.below(std::ssize(draws_[axis]))];
      }
      if (!plan_.allows(choice_of(picks))) continue;
      ++found;
      if (!best || new_pairs(picks) > new_pairs(*best)) best = picks;
    }
    return best;
  }

  const CoveringPlan& plan_;
  Dice dice_;
  std::vector<AxisValue> values_;
  std::vector<std::vector<int>> draws_;  // For each axis its values, the likelier ones repeated.
  std::vector<bool> covered_;
};

}  // namespace

std::string_view Choice::text(std::string_view key) const {
  for (const Setting* setting : settings_) {
    if (setting->key == key) return setting->text;
  }
  return {};
}

int64_t Choice::number(std::string_view key, int64_t fallback) const {
  for (const Setting* setting : settings_) {
    if (setting->key == key) return setting->number;
  }
  return fallback;
}

void cover(const CoveringPlan& plan, Dice dice,
           const std::function<void(const std::vector<Choice>&)>& emit) {
  Coverer coverer(plan, dice);
  const auto add_problem = [&](const Picks& wanted) {
    const std::vector<Choice> choices = coverer.next_problem(wanted);
    if (!choices.empty()) emit(choices);
  };
  for (int i = 0; i < plan.problems; ++i) add_problem(coverer.anything());
  if (plan.every_pair) coverer.for_each_missing_pair(add_problem);
}

}  // namespace seamcheck::cases
