// An op from outside the tree, in one call. It then has a matrix, case files, goldens, `check` and
// shrinking in the program that registers it. Built-in ops are listed in core/ops/list.def.
#pragma once

#include "cases/rules.hpp"
#include "core/ops/ops.hpp"
#include "reference/ops.hpp"

namespace seamcheck {

struct Op {
  Signature signature;
  reference::Formula formula = nullptr;
  cases::Rules cases;
};

// Call it before any other thread uses Seamcheck. Throws InvalidInput if the name is taken or the
// op is incomplete.
void register_op(Op op);

}  // namespace seamcheck
