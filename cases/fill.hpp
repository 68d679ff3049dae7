// A case's inputs. Values depend on (seed, tensor, sequence, position, element) alone, so they are
// the same on every machine and in every layout, and shrinking keeps those that survive.
#pragma once

#include <string>
#include <vector>

#include "cases/case.hpp"

namespace seamcheck {

// The values that `data` may take for this op.
std::vector<std::string> fill_names(const std::string& op);

// Packed inputs (see reference/placement.hpp), in the types that a backend receives.
TensorMap make_inputs(const Case& c);

// Whether all tokens of an input, and its padding, are one row in memory.
bool is_broadcast(const Case& c, const TensorSpec& input);

// What the padding rows of an input hold.
double poison_value(const Case& c, const TensorSpec& input);

}  // namespace seamcheck
