// From a backend's name to executors that run it in a worker process.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/executor.hpp"

// The installed CMake package defines this, so that a user's program finds our worker and modules.
#ifdef SEAMCHECK_INSTALL_PREFIX
#include "core/module.hpp"
namespace seamcheck::backends {
inline const bool kPrefixIsKnown = (add_install_prefix(SEAMCHECK_INSTALL_PREFIX), true);
}
#endif

namespace seamcheck {

struct BackendOptions {
  // "" (cuda where usable, else cpu), "cpu", "cuda", "PATH.so", "fault:NAME" or "FILE.py:FUNCTION".
  std::string backend;
  std::string transport = "threads";  // Or "mpi", "nccl".
  // For one small case; large ones get more. The default is the backend's own, or 60.
  std::optional<double> timeout_seconds;

  // The matrix is made for these, so it is not fitted to them.
  bool is_built_in() const;
};

// Throws InvalidInput if the backend is missing. When the default falls back to cpu,
// BackendInfo::device also says why cuda was unusable.
//
// With a transport other than threads, every process of the job calls this. It returns on process 0
// alone, whose executors take turns; the others serve it and then exit.
ExecutorFactory open_backend(const BackendOptions& options);

// The same for any program that speaks the worker protocol of docs/reference/worker-protocol.md.
ExecutorFactory open_worker(std::vector<std::string> argv, std::optional<double> timeout_seconds);

// The interpreter that has the Python package: SEAMCHECK_PYTHON, or python3.
std::string python_interpreter();

}  // namespace seamcheck
