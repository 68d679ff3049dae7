#include "harness/backends/backends.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <mutex>

#include "core/error.hpp"
#include "core/module.hpp"
#include "core/text.hpp"
#include "harness/backends/process_modules.hpp"
#include "harness/backends/worker_executor.hpp"

namespace seamcheck {
namespace {

using backends::WorkerExecutor;

void check_timeout(double seconds) {
  if (seconds > 0) return;
  throw InvalidInput(fmt::format("the time limit must be positive, not {} s", seconds));
}

// The worker that showed that the backend can start becomes the first executor.
ExecutorFactory factory_after(std::unique_ptr<WorkerExecutor> first) {
  struct Shared {
    WorkerExecutor::Settings settings;
    std::mutex mutex;
    std::unique_ptr<WorkerExecutor> unused;
  };
  const auto shared = std::make_shared<Shared>();
  shared->settings = first->settings();
  shared->settings.info = first->info();
  shared->unused = std::move(first);
  return [shared](int threads) -> std::unique_ptr<Executor> {
    std::unique_lock lock(shared->mutex);
    std::unique_ptr<WorkerExecutor> executor = std::move(shared->unused);
    lock.unlock();
    if (!executor) executor = std::make_unique<WorkerExecutor>(shared->settings);
    executor->settings().threads = std::max(threads, 1);
    return executor;
  };
}

bool is_python(const std::string& backend) {
  return backend.find(".py:") != std::string::npos || backend.ends_with(".py");
}

ExecutorFactory open_python(const BackendOptions& options) {
  if (options.backend.ends_with(".py")) {
    throw InvalidInput(fmt::format("name the function too, as in {}:FUNCTION", options.backend));
  }
  const char* python = std::getenv("SEAMCHECK_PYTHON");
  try {
    return open_worker({python != nullptr && *python != '\0' ? python : "python3", "-m",
                        "seamcheck._worker", options.backend},
                       options.timeout_seconds);
  } catch (const InvalidInput& error) {
    if (!std::string_view(error.what()).ends_with("as it started")) throw;
    throw InvalidInput(fmt::format(
        "{}. A Python backend needs the package: `pip install .`, or name an interpreter that has "
        "it in SEAMCHECK_PYTHON",
        error.what()));
  }
}

ExecutorFactory open_processes(const BackendOptions& options) {
  if (is_python(options.backend)) {
    throw InvalidInput("a Python backend starts its own ranks, so it takes no other transport");
  }
  const auto path = find_own_file("libseamcheck_mpi_transport.so");
  if (!path) throw InvalidInput("Seamcheck was built without MPI, which this transport needs");
  ExecutorFactory factory;
  Module(*path).function<decltype(seamcheck_open_processes)>("seamcheck_open_processes")(options,
                                                                                         factory);
  return factory;
}

}  // namespace

ExecutorFactory open_backend(const BackendOptions& options) {
  check_timeout(options.timeout_seconds);
  if (parse_choice("transport", options.transport, {"threads", "mpi", "nccl"}) > 0) {
    return open_processes(options);
  }
  if (is_python(options.backend)) return open_python(options);
  auto first = std::make_unique<WorkerExecutor>(WorkerExecutor::Settings{
      {own_file("seamcheck_worker").string(), options.backend}, options.timeout_seconds});
  // The default is chosen once: a card that fails later must not turn into the processor.
  if (options.backend.empty()) first->settings().argv.back() = first->info().name;
  return factory_after(std::move(first));
}

ExecutorFactory open_worker(std::vector<std::string> argv, double timeout_seconds) {
  check_timeout(timeout_seconds);
  if (argv.empty()) throw InvalidInput("a worker needs a program to run");
  return factory_after(
      std::make_unique<WorkerExecutor>(WorkerExecutor::Settings{std::move(argv), timeout_seconds}));
}

}  // namespace seamcheck
