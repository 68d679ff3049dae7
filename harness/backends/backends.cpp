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

void check_timeout(std::optional<double> seconds) {
  if (!seconds || *seconds > 0) return;
  throw InvalidInput(fmt::format("the time limit must be positive, not {} s", *seconds));
}

// A worker may take many seconds to start. The one that showed that the backend can start is the
// first executor, and one that has only answered questions is used again.
class WorkerPool {
 public:
  explicit WorkerPool(std::unique_ptr<WorkerExecutor> first) : settings_(first->settings()) {
    settings_.info = first->info();
    idle_ = std::move(first);
  }

  std::unique_ptr<WorkerExecutor> take(int threads) {
    std::unique_lock lock(mutex_);
    std::unique_ptr<WorkerExecutor> worker = std::move(idle_);
    lock.unlock();
    if (!worker) worker = std::make_unique<WorkerExecutor>(settings_);
    worker->settings().threads = std::max(threads, 1);
    return worker;
  }

  void give_back(std::unique_ptr<WorkerExecutor> worker) {
    const std::lock_guard lock(mutex_);
    idle_ = std::move(worker);
  }

 private:
  WorkerExecutor::Settings settings_;
  std::mutex mutex_;
  std::unique_ptr<WorkerExecutor> idle_;
};

class PooledExecutor final : public Executor {
 public:
  PooledExecutor(std::shared_ptr<WorkerPool> pool, int threads)
      : pool_(std::move(pool)), worker_(pool_->take(threads)) {}
  // One that has run cases holds their memory, and perhaps the backend's state.
  ~PooledExecutor() override {
    if (!has_run_) pool_->give_back(std::move(worker_));
  }

  const BackendInfo& info() const override { return worker_->info(); }
  Outcome supports(const Job& job) override { return worker_->supports(job); }
  std::span<std::byte> arena(std::size_t bytes) override { return worker_->arena(bytes); }
  Outcome run(const Job& job) override {
    has_run_ = true;
    return worker_->run(job);
  }

 private:
  std::shared_ptr<WorkerPool> pool_;
  std::unique_ptr<WorkerExecutor> worker_;
  bool has_run_ = false;
};

ExecutorFactory factory_after(std::unique_ptr<WorkerExecutor> first) {
  return [pool = std::make_shared<WorkerPool>(std::move(first))](int threads) {
    return std::make_unique<PooledExecutor>(pool, threads);
  };
}

// Any other plain word may name one of the Python package's adapters, such as flash-attn.
bool is_adapter(const BackendOptions& options) {
  return !options.is_built_in() && options.backend.find_first_of("./") == std::string::npos;
}

bool is_python(const BackendOptions& options) {
  const std::string& name = options.backend;
  return name.find(".py:") != std::string::npos || name.ends_with(".py") || is_adapter(options);
}

ExecutorFactory open_python(const BackendOptions& options) {
  if (options.backend.ends_with(".py")) {
    throw InvalidInput(fmt::format("name the function too, as in {}:FUNCTION", options.backend));
  }
  try {
    return open_worker({python_interpreter(), "-m", "seamcheck._worker", options.backend},
                       options.timeout_seconds);
  } catch (const InvalidInput& error) {
    if (!std::string_view(error.what()).ends_with("as it started")) throw;
    if (is_adapter(options)) {
      throw InvalidInput(fmt::format(
          "there is no backend '{}'; give cpu, cuda, cuda:portable, PLUGIN.so, FILE.py:FUNCTION or "
          "fault:NAME. An adapter such as flash-attn needs the Python package",
          options.backend));
    }
    throw InvalidInput(fmt::format(
        "{}. A Python backend needs the package: `pip install .`, or name an interpreter that has "
        "it in SEAMCHECK_PYTHON",
        error.what()));
  }
}

ExecutorFactory open_processes(const BackendOptions& options) {
  if (is_python(options)) {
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

std::string python_interpreter() {
  const char* python = std::getenv("SEAMCHECK_PYTHON");
  return python != nullptr && *python != '\0' ? python : "python3";
}

bool BackendOptions::is_built_in() const {
  return backend.empty() || backend == "cpu" || backend == "cuda" || backend == "cuda:portable" ||
         backend.starts_with("fault:");
}

ExecutorFactory open_backend(const BackendOptions& options) {
  check_timeout(options.timeout_seconds);
  if (parse_choice("transport", options.transport, {"threads", "mpi", "nccl"}) > 0) {
    return open_processes(options);
  }
  if (is_python(options)) return open_python(options);
  auto first = std::make_unique<WorkerExecutor>(WorkerExecutor::Settings{
      {own_file("seamcheck_worker").string(), options.backend}, options.timeout_seconds});
  // The default is chosen once: a card that fails later must not turn into the processor.
  if (options.backend.empty()) first->settings().argv.back() = first->info().name;
  return factory_after(std::move(first));
}

ExecutorFactory open_worker(std::vector<std::string> argv, std::optional<double> timeout_seconds) {
  check_timeout(timeout_seconds);
  if (argv.empty()) throw InvalidInput("a worker needs a program to run");
  return factory_after(
      std::make_unique<WorkerExecutor>(WorkerExecutor::Settings{std::move(argv), timeout_seconds}));
}

}  // namespace seamcheck
