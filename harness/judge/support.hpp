// What a backend supports, asked without running it, and the matrix fitted to that.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cases/matrix.hpp"
#include "core/executor.hpp"

namespace seamcheck {

// Why the case is unsupported, if the backend's own account of itself tells.
std::optional<Outcome> undeclared_need(const BackendInfo& info, const Case& c);

Outcome ask_support(Executor& executor, const Case& c);

// As select_cases(), from the matrix fitted to the backend. Descriptors, and cases that match the
// pattern `required`, stay as they are. Unless ops are named, those that it does not list go.
std::vector<Case> select_fitted(const Selection& selection, Executor& executor,
                                const std::string& required);

}  // namespace seamcheck
