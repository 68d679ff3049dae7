// The worker's side of the protocol, with ranks as threads.
#pragma once

#include <functional>

#include "harness/backends/runner/loader.hpp"

namespace seamcheck::backends {

// Answers the judge that started this process until it hangs up. Returns the exit status.
int serve_judge(const std::function<LoadedBackend()>& load);

}  // namespace seamcheck::backends
