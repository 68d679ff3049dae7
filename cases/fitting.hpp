// The matrix covers pairs of choices, so a backend with several restrictions supports almost none
// of it. Fitting replaces each unsupported case by a near one that the backend supports, which
// keeps the data and all else that it can. It learns what is supported by asking.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "core/executor.hpp"

namespace seamcheck {

struct FittingTarget {
  std::function<Outcome(const Case&)> supports;
  std::map<std::string, std::vector<std::string>> choices;  // As in BackendInfo.
  std::optional<Pattern> required;                          // These cases are left as they are.
};

// `matrix` holds the cases of one op. One that cannot be fitted stays unsupported, but comes as
// near as it can, so that the backend gives the reason that could not be met.
std::vector<Case> fit_matrix(const std::vector<Case>& matrix, const FittingTarget& target);

}  // namespace seamcheck
