// A layout from a file's offsets and the token axes of its tensors.
#pragma once

#include <string>

#include "harness/files/contents.hpp"

namespace seamcheck::files {

// The whole token axes, as one tensor shows them.
struct TokenAxes {
  int64_t batch = 1;
  int64_t length = 0;
  std::string witness;  // Names the tensor and its shape, for messages.
};

// The rows that the offsets of queries or keys address under thd.
int64_t addressed_rows(const Settings& settings, Axis axis);

// For Axis::key, `problem` must already have its layout.
Layout read_layout(Contents& contents, const Problem& problem, Axis axis, const TokenAxes& axes);

}  // namespace seamcheck::files
