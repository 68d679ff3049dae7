#include "harness/faults/faults.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/faults/family.hpp"
#include "optimized/api/backend.hpp"

namespace seamcheck {
namespace faults {

void Catalogue::add(KnownFault fault, Injection inject) {
  fault.family = family_;
  models_.push_back({std::move(fault), std::move(inject)});
}

void Catalogue::add_backward(KnownFault fault, Injection inject) {
  fault.in_gradients = true;
  add(std::move(fault), [inject = std::move(inject)](Injector& injector) {
    if (injector.problem().gradients) inject(injector);
  });
}

void Catalogue::add_validation(KnownFault fault, Validation validation) {
  add(std::move(fault), nullptr);
  models_.back().validation = std::move(validation);
}

namespace {

const std::vector<FaultModel>& models() {
  static const Catalogue catalogue = [] {
    Catalogue all;
    for (const auto add :
         {add_support_faults, add_layout_faults, add_leak_faults, add_softmax_faults,
          add_padding_faults, add_edge_faults, add_gradient_faults, add_addressing_faults,
          add_recurrence_faults, add_indexer_faults, add_option_faults, add_extreme_faults,
          add_branch_faults, add_rope_faults, add_loss_faults, add_logit_faults, add_range_faults,
          add_cache_faults, add_relative_faults}) {
      add(all);
    }
    return all;
  }();
  return catalogue.models();
}

const FaultModel& model_of(std::string_view name) {
  std::vector<std::string> names;
  for (const FaultModel& model : models()) {
    if (model.fault.name == name) return model;
    names.push_back(model.fault.name);
  }
  throw InvalidInput("there is no known fault '" + std::string(name) + "'. " +
                     suggestion(name, names));
}

class FaultyBackend final : public Backend {
 public:
  explicit FaultyBackend(const FaultModel& model)
      : model_(model), real_(optimized::make_backend("cpu", optimized::cpu_kernels())) {}

  std::string name() const override { return "fault:" + model_.fault.name; }
  uint32_t flags() const override { return real_->flags(); }
  Features features() const override { return real_->features(); }

  void check_support(const Call& call) const override {
    if (!lets_through(call)) real_->check_support(call);
  }

  std::size_t workspace_bytes(const Call& call) const override {
    return lets_through(call) ? 0 : real_->workspace_bytes(call);
  }

  void run(Call& call) const override {
    if (lets_through(call)) return;
    if (!model_.inject || call.problem.op != model_.fault.op) return real_->run(call);
    Injector injector(call);
    model_.inject(injector);
    injector.run();
  }

 private:
  bool lets_through(const Call& call) const {
    return model_.validation && call.problem.op == model_.fault.op &&
           model_.validation(call.problem);
  }

  const FaultModel& model_;
  std::unique_ptr<Backend> real_;
};

}  // namespace
}  // namespace faults

std::vector<KnownFault> known_faults() {
  std::vector<KnownFault> all(faults::models().size());
  std::ranges::transform(faults::models(), all.begin(), &faults::FaultModel::fault);
  return all;
}

const KnownFault& known_fault(std::string_view name) { return faults::model_of(name).fault; }

std::unique_ptr<Backend> make_faulty_backend(std::string_view name) {
  return std::make_unique<faults::FaultyBackend>(faults::model_of(name));
}

}  // namespace seamcheck
