#include "cases/fitting.hpp"

#include <algorithm>
#include <cctype>
#include <limits>
#include <set>

#include "cases/random.hpp"
#include "cases/reach.hpp"
#include "cases/traits.hpp"
#include "core/error.hpp"

namespace seamcheck {
namespace {

using namespace cases;
using Keys = std::vector<std::string>;
using Values = std::vector<std::string>;

// The backend crashed, hung or raised when it was asked about this case.
struct BackendFailure {
  Case c;
};

// The sizes that are tried beyond those of the matrix.
constexpr int kSizeStep = 8;
constexpr int kSizeSteps = 32;

bool is_size(const ParameterSpec* spec) {
  return spec != nullptr && spec->kind == ParameterSpec::Kind::size;
}

void add_distinct(Values& values, const std::string& value) {
  if (std::ranges::count(values, value) == 0) values.push_back(value);
}

// An unpadded pack needs padding as a batch, so its lengths are wanted, and not its lack of
// padding.
Traits wanted_traits(const Case& c) {
  Traits traits = traits_of(c);
  for (auto& [key, value] : traits) {
    if (const Values ladder = ladder_of(key); !ladder.empty()) value = ladder.front();
  }
  return traits;
}

class Fitter {
 public:
  Fitter(const std::vector<Case>& matrix, const FittingTarget& target)
      : target_(target),
        op_(matrix.front().problem.signature()),
        specimen_(parse_case(op_.name + " lens=70,33")),
        plain_(within_choices(traits_of(specimen_))),
        dice_(Random(0)) {
    for (const Case& c : matrix) {
      const Traits traits = traits_of(c);
      for (const auto& [key, value] : traits) add_distinct(pool_[key], value);
      if (!c.expect_refusal && is_supported(c)) accept(traits);
    }
    for (auto& [key, values] : pool_) {
      for (const std::string& step : ladder_of(key)) add_distinct(values, step);
      if (target.choices.contains(key)) values = target.choices.at(key);
    }
    if (supports(specimen_, plain_)) anchor_ = plain_;
    if (!anchor_) search_for_anchor();
    if (anchor_) try_each_value();
  }

  Case fit(const Case& c) {
    if (is_supported(c) || is_required(c)) return c;
    const Traits own = wanted_traits(c);
    Traits hopeful = own;
    for (auto& [key, value] : hopeful) {
      if (anchor_ && std::ranges::count(accepted_[key], value) == 0) value = replacement(key);
    }
    Traits cautious = anchor_.value_or(plain_);
    if (c.expect_refusal) {
      for (const char* key : {"format", "cp", "sp", "partition", "lens_k"}) {
        cautious[key] = own.at(key);
      }
    }
    for (const Traits& start : {hopeful, latest_.value_or(cautious), cautious}) {
      if (!supports(c, start)) continue;
      latest_ = restored(c, start);
      return marked(c, with_traits(c, *latest_));
    }
    const std::optional<Case> nearest = candidate(c, cautious);
    const bool tells_more = nearest && ask(*nearest).kind == Outcome::Kind::unsupported &&
                            ask(*nearest).message != ask(c).message && !is_required(*nearest);
    return tells_more ? marked(c, *nearest) : c;
  }

  // A case of the matrix that is wrongly refused must stay in it, to fail.
  bool is_supported(const Case& c) { return ask(c).kind != Outcome::Kind::unsupported; }

 private:
  const Outcome& ask(const Case& c) {
    const auto [known, is_new] = answers_.try_emplace(describe(c));
    if (is_new) known->second = target_.supports(c);
    if (known->second.kind == Outcome::Kind::error) throw BackendFailure{c};
    return known->second;
  }

  bool is_required(const Case& c) const { return target_.required && target_.required->matches(c); }

  static std::optional<Case> candidate(const Case& c, const Traits& traits) {
    try {
      return with_traits(c, traits);
    } catch (const InvalidInput&) {
      return std::nullopt;
    }
  }

  bool supports(const Case& c, const Traits& traits) {
    const std::optional<Case> changed = candidate(c, traits);
    return changed && is_supported(*changed);
  }

  void accept(const Traits& traits) {
    for (const auto& [key, value] : traits) add_distinct(accepted_[key], value);
    if (!anchor_) anchor_ = traits;
  }

  Traits within_choices(Traits traits) const {
    for (const auto& [key, values] : target_.choices) {
      if (!traits.contains(key) || values.empty()) {
        throw InvalidInput("the backend's choices for " + key + " are empty, or of no key");
      }
      if (std::ranges::count(values, traits[key]) == 0) traits[key] = values.front();
    }
    return traits;
  }

  const std::string& any_of(const Values& values) {
    return values[dice_.below(std::ssize(values))];
  }

  // Kernels are built for some sizes, types, formats and masks; all else is likeliest to be
  // supported when it is plain. Late draws also take sizes that the matrix does not have.
  std::string draw(const std::string& key, bool is_late) {
    const ParameterSpec* spec = op_.parameter(key);
    const bool is_chosen = target_.choices.contains(key);
    const bool varies = is_chosen || key == "format" || key == "dtype" ||
                        (is_size(spec) && spec->derive == nullptr) ||
                        (spec != nullptr && spec->kind == ParameterSpec::Kind::flag);
    if (dice_.below(10) >= (varies ? 7 : 1)) return plain_.at(key);
    if (!is_size(spec) || !is_late || is_chosen) return any_of(pool_.at(key));
    return std::to_string((spec->counts_heads ? 1 : kSizeStep) * (1 + dice_.below(kSizeSteps)));
  }

  // A new reason tells that one more of the backend's conditions is met, or broken, so half of the
  // draws stay near the case that gave the latest.
  void search_for_anchor() {
    constexpr int kDraws = 4000;
    std::set<std::string> reasons;
    Traits latest = plain_;
    for (int i = 0; i < kDraws; ++i) {
      const bool stays_near = i % 2 == 0 && reasons.size() > 1;
      Traits traits = latest;
      for (auto& [key, value] : traits) {
        if (!stays_near || dice_.below(4) == 0) value = draw(key, 2 * i > kDraws);
      }
      const std::optional<Case> c = candidate(specimen_, traits);
      if (!c) continue;
      if (ask(*c).kind == Outcome::Kind::ok) return accept(traits);
      std::string reason = ask(*c).message;
      std::erase_if(reason, [](unsigned char letter) { return std::isdigit(letter) != 0; });
      if (reasons.insert(reason).second) latest = traits;
    }
  }

  bool try_value(const std::string& key, const std::string& value) {
    Traits traits = *anchor_;
    traits[key] = value;
    if (!supports(specimen_, traits)) return false;
    add_distinct(accepted_[key], value);
    return true;
  }

  void try_each_value() {
    accept(*anchor_);
    for (const auto& [key, values] : pool_) {
      const auto served = std::ranges::count_if(
          values, [&, &name = key](const std::string& value) { return try_value(name, value); });
      // A backend that serves few of the matrix's head sizes may have others of its own.
      const ParameterSpec* spec = op_.parameter(key);
      if (!is_size(spec) || spec->counts_heads || served > 2) continue;
      for (int size = kSizeStep; size <= kSizeStep * kSizeSteps; size += kSizeStep) {
        try_value(key, std::to_string(size));
      }
    }
  }

  // Lengths change as little as they can. Other traits take the supported values by turns.
  std::string replacement(const std::string& key) {
    for (const std::string& step : ladder_of(key)) {
      if (std::ranges::count(accepted_[key], step) > 0) return step;
    }
    const ParameterSpec* spec = op_.parameter(key);
    const bool can_follow = spec != nullptr && std::ranges::count(accepted_[key], "") > 0;
    return can_follow ? "" : any_of(accepted_[key]);
  }

  // Gives the case back its own traits, as far as the backend goes on supporting it. Sizes are
  // first tried together, since a backend may tie one to another.
  Traits restored(const Case& c, Traits traits) {
    const Traits own = wanted_traits(c);
    std::vector<Keys> groups(2);
    for (const ParameterSpec& spec : op_.parameters) {
      if (is_size(&spec)) groups[spec.counts_heads].push_back(spec.name);
    }
    for (const auto& [key, value] : own) groups.push_back({key});
    const auto adopt = [&](const Keys& keys, const Traits& source) {
      Traits tried = traits;
      for (const std::string& key : keys) tried[key] = source.at(key);
      if (tried == traits) return true;
      // Asking is slow, so a change that has always been declined is given up.
      constexpr int kPatience = 24;
      std::string change;
      for (const std::string& key : keys) change += key + "=" + tried[key] + " ";
      int& declines = declines_[change];
      if (declines >= kPatience || !supports(c, tried)) {
        ++declines;
        return false;
      }
      declines = std::numeric_limits<int>::min();
      traits = tried;
      return true;
    };
    for (Traits before; before != traits;) {
      before = traits;
      for (const Keys& keys : groups) {
        if (adopt(keys, own) || keys.size() != 1) continue;
        for (const std::string& step : ladder_of(keys[0])) {
          if (adopt(keys, {{keys[0], step}})) break;
        }
      }
    }
    return traits;
  }

  static Case marked(const Case& original, Case changed) {
    const Traits before = traits_of(original);
    for (const auto& [key, value] : traits_of(changed)) {
      const bool is_of_lengths = key.starts_with("lens.") || key == "padded";
      if (value != before.at(key) && !is_of_lengths)
        changed.fitted.insert(key.substr(0, key.find('.')));
    }
    const Layout& layout = changed.problem.layout;
    if (layout.lengths != original.problem.layout.lengths) changed.fitted.insert("lens");
    if (layout.padded != original.problem.layout.padded) changed.fitted.insert("padded");
    return changed;
  }

  const FittingTarget& target_;
  const Signature& op_;
  Case specimen_;  // Stands for any case while traits are tried.
  Traits plain_;
  Dice dice_;
  std::map<std::string, Outcome> answers_;
  std::map<std::string, Values> pool_;      // The values that are worth trying.
  std::map<std::string, Values> accepted_;  // Those of some supported case.
  std::map<std::string, int> declines_;
  std::optional<Traits> latest_;  // Of the case that was last fitted.
  std::optional<Traits> anchor_;  // Of one supported case.
};

}  // namespace

std::vector<Case> fit_matrix(const std::vector<Case>& matrix, const FittingTarget& target) {
  if (matrix.empty()) return {};
  std::set<std::string> seen;
  std::vector<Case> fitted;
  try {
    Fitter fitter(matrix, target);
    for (const Case& c : matrix) seen.insert(describe(c));
    for (const Case& c : matrix) {
      Case result = fitter.fit(c);
      if (result.fitted.empty() || seen.insert(describe(result)).second)
        fitted.push_back(std::move(result));
    }
    const auto is_supported = [&](const Case& c) { return fitter.is_supported(c); };
    for (Case& c : lengthened(fitted, is_supported)) {
      if (seen.insert(describe(c)).second) fitted.push_back(std::move(c));
    }
  } catch (const BackendFailure& failure) {
    // The run reports it.
    fitted = matrix;
    if (std::ranges::count(matrix, failure.c) == 0) fitted.insert(fitted.begin(), failure.c);
  }
  return fitted;
}

}  // namespace seamcheck
