// How faults are written down. Each file in families/ adds some.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "harness/faults/attempt.hpp"
#include "harness/faults/elements.hpp"
#include "harness/faults/faults.hpp"

namespace seamcheck::faults {

// Tampers with one rank's call. The call then runs, unless this has run or abandoned it.
using Tamper = std::function<void(Attempt&)>;

// Replaces the first look at a problem. It may throw to refuse a valid one, or return true to let
// an invalid one through, which then succeeds without a word.
using Screen = std::function<bool(const Problem&)>;

struct Model {
  KnownFault fault;
  Tamper tamper;
  Screen screen;
};

class Catalogue {
 public:
  // Of the faults added from now on.
  void family(std::string title) { family_ = std::move(title); }

  void add(KnownFault fault, Tamper tamper);
  void add_backward(KnownFault fault, Tamper tamper);
  void add_screen(KnownFault fault, Screen screen);

  const std::vector<Model>& models() const { return models_; }

 private:
  std::string family_;
  std::vector<Model> models_;
};

void add_founding_faults(Catalogue& faults);
void add_layout_faults(Catalogue& faults);
void add_leak_faults(Catalogue& faults);
void add_softmax_faults(Catalogue& faults);
void add_padding_faults(Catalogue& faults);
void add_edge_faults(Catalogue& faults);
void add_gradient_faults(Catalogue& faults);
void add_addressing_faults(Catalogue& faults);
void add_recurrence_faults(Catalogue& faults);
void add_indexer_faults(Catalogue& faults);
void add_option_faults(Catalogue& faults);

}  // namespace seamcheck::faults
