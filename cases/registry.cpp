#include "cases/registry.hpp"

#include <map>

#include "core/error.hpp"

namespace seamcheck {
namespace {

std::map<std::string, cases::Rules>& all_rules() {
  static std::map<std::string, cases::Rules> all = {
#define SEAMCHECK_OP(name) {#name, cases::name##_rules()},
#include "core/ops/list.def"
#undef SEAMCHECK_OP
  };
  return all;
}

}  // namespace

const cases::Rules& cases::rules_of(const std::string& op) {
  return all_rules().at(signature_of(op).name);
}

void register_op(Op op) {
  const std::string name = op.signature.name;
  if (op.formula == nullptr) throw InvalidInput(name + " needs a formula");
  add_signature(std::move(op.signature));
  reference::add_formula(name, op.formula);
  all_rules()[name] = std::move(op.cases);
}

}  // namespace seamcheck
