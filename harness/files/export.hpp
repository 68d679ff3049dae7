// A case as the contents of a file.
#pragma once

#include <string>

#include "harness/files/archive.hpp"
#include "harness/files/case_file.hpp"

namespace seamcheck::files {

// Throws InvalidInput for an invalid case. A sampled case is too large to evaluate whole, and so
// has no /expected and no /limits.
Archive export_case(const Case& c, const Observation* observed = nullptr);

// The /expected and /limits of a call.
Archive export_expected(const Observation& call);

// A call without its tensors, and without the lengths and options that follow from their shapes.
Archive export_settings(const Observation& call);

// The shape of an output's limits, given that of its values.
Shape limit_shape(const TensorSpec& output, Shape value_shape);

// A name that tells the op, format and cp, and is the same wherever the case is.
std::string file_name_of(const Case& c);

}  // namespace seamcheck::files
