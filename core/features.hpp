// A case needs features, and a backend lists those that it knows. It is never asked about a case
// that needs another, so an option that a later release adds cannot be silently ignored.
//
//   attention                  An op.
//   attention.causal           An option away from its default.
//   conv1d.activation=silu     The same for an option that is a word.
//   gdn.h0                     An optional tensor.
//   attention.key_lengths      Keys with lengths of their own.
//   format=thd, dtype=bf16     Of every case; so are partition=zigzag and the like, if cp > 1.
//   cp, sp, padding, tail, gradients
#pragma once

#include <optional>
#include <set>
#include <string>

#include "core/problem.hpp"

namespace seamcheck {

using Features = std::set<std::string>;

// A feature that `problem` needs and that is not `known`, if there is one. The op comes first.
std::optional<std::string> missing_feature(const Problem& problem, const Features& known);

// Every feature that a problem of this op may need.
Features features_of(const Signature& op);

// Those of plug-in ABI 1, which a backend knows if it lists none. This set never grows.
const Features& first_features();

// Throws InvalidInput, suggesting the nearest name, if no op has one of these.
void validate(const Features& features);

// Whether a backend with these features has heard of the parameter. Sizes are always known.
bool knows_parameter(const Features& known, const Signature& op, const ParameterSpec& parameter);

}  // namespace seamcheck
