// How faults are written down. Each file in families/ adds some.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "harness/faults/elements.hpp"
#include "harness/faults/faults.hpp"
#include "harness/faults/injector.hpp"

namespace seamcheck::faults {

// For a fault that stands for a kind of mistake, and for no public report.
inline constexpr const char* kNoReport = "no report";

// Tampers with one rank's call. The call then runs, unless this has run or skipped it.
using Injection = std::function<void(Injector&)>;

// Replaces a kernel, as Injector::replace() does, in the problems that `applies` picks.
template <class Arguments>
Injection replacing(bool (*applies)(const Problem&), std::function<void(Arguments&)> replacement) {
  return [=](Injector& injector) {
    if (applies(injector.problem())) injector.replace(replacement);
  };
}

template <class Arguments>
Injection replacing(std::function<void(Arguments&)> replacement) {
  return [=](Injector& injector) { injector.replace(replacement); };
}

// Alters the arguments, and then runs the real kernel.
template <class Arguments>
Injection altering(std::function<void(Arguments&)> change) {
  return replacing<Arguments>([change](Arguments& args) {
    change(args);
    compute(args);
  });
}

inline bool is_thd(const Problem& problem) { return problem.layout.format == Format::thd; }
inline bool is_unsharded(const Problem& problem) { return problem.sharding.ranks() == 1; }
inline bool is_fp16(const Problem& problem) { return problem.dtype == DType::fp16; }
inline bool is_bf16(const Problem& problem) { return problem.dtype == DType::bf16; }

// Replaces the validation of a problem. It may throw to refuse a valid one, or return true to let
// an invalid one through, which then succeeds without a word.
using Validation = std::function<bool(const Problem&)>;

struct FaultModel {
  KnownFault fault;
  Injection inject;
  Validation validation;
};

class Catalogue {
 public:
  // Of the faults added from now on.
  void family(std::string title) { family_ = std::move(title); }

  void add(KnownFault fault, Injection inject);
  void add_backward(KnownFault fault, Injection inject);
  void add_validation(KnownFault fault, Validation validation);

  const std::vector<FaultModel>& models() const { return models_; }

 private:
  std::string family_;
  std::vector<FaultModel> models_;
};

void add_support_faults(Catalogue& faults);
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
void add_extreme_faults(Catalogue& faults);
void add_branch_faults(Catalogue& faults);
void add_rope_faults(Catalogue& faults);
void add_loss_faults(Catalogue& faults);
void add_logit_faults(Catalogue& faults);
void add_range_faults(Catalogue& faults);
void add_cache_faults(Catalogue& faults);
void add_relative_faults(Catalogue& faults);

}  // namespace seamcheck::faults
