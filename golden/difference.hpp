#pragma once

#include <string>
#include <vector>

#include "harness/files/archive.hpp"

namespace seamcheck::golden {

// One line for each attribute and array that moved. Computed arrays, under /expected and /limits,
// may differ by the rounding of another processor or compiler; all else must be equal.
std::vector<std::string> differences(const files::Archive& before, const files::Archive& after);

}  // namespace seamcheck::golden
