// Chooses combinations of axis values so that every allowed pair of values occurs.
//
// The leading axes make a problem and the others a layout. Each problem is crossed with several
// layouts, because those cases share one reference result.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "cases/random.hpp"

namespace seamcheck::cases {

// Each value is some key=value words, or none.
using CoveringAxis = std::vector<std::string>;

struct Setting {
  std::string key;
  std::string text;
  int64_t number = 0;  // If the text is one.
};

// A value from every axis.
class Choice {
 public:
  explicit Choice(std::vector<const Setting*> settings) : settings_(std::move(settings)) {}

  const std::vector<const Setting*>& settings() const { return settings_; }
  std::string_view text(std::string_view key) const;  // Empty if the key is not set.
  int64_t number(std::string_view key, int64_t fallback = 1) const;

 private:
  std::vector<const Setting*> settings_;
};

struct CoveringPlan {
  std::vector<CoveringAxis> problem_axes;
  std::vector<CoveringAxis> layout_axes;
  std::function<bool(const Choice&)> allows;
  int problems = 0;
  int layouts = 0;          // For each problem.
  bool every_pair = false;  // Adds problems until no allowed pair is left out.
};

// Calls `emit` with the choices of each problem in turn.
void cover(const CoveringPlan& plan, Dice dice,
           const std::function<void(const std::vector<Choice>&)>& emit);

}  // namespace seamcheck::cases
