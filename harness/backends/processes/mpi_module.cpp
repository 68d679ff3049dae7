#include <unistd.h>

#include <cstdio>
#include <mutex>

#include "core/error.hpp"
#include "harness/backends/process_modules.hpp"
#include "harness/backends/processes/process_group.hpp"
#include "harness/backends/protocol/descriptors.hpp"

namespace seamcheck::backends {
namespace {

// The job, as process 0 holds it. The other processes exit when this is destroyed.
struct Root {
  Root(std::unique_ptr<transport::MpiWorld> joined, const BackendOptions& options)
      : world(std::move(joined)),
        group(*world, options),
        timeout_seconds(options.timeout_seconds.value_or(BackendInfo{}.timeout_seconds)) {}
  ~Root() { group.shut_down(); }
  Root(const Root&) = delete;
  Root& operator=(const Root&) = delete;

  std::unique_ptr<transport::MpiWorld> world;
  ProcessGroup group;
  double timeout_seconds;
  std::mutex mutex;  // The processes run one job at a time.
};

class ProcessExecutor final : public Executor {
 public:
  ProcessExecutor(std::shared_ptr<Root> root, int threads)
      : root_(std::move(root)), threads_(threads) {}

  const BackendInfo& info() const override { return root_->group.info(); }
  Outcome supports(const Job& job) override { return ask(job, false); }
  std::span<std::byte> arena(std::size_t bytes) override { return arena_.reserve(bytes); }
  Outcome run(const Job& job) override { return ask(job, true); }

 private:
  Outcome ask(const Job& job, bool run) {
    const Order order{.run = run,
                      .threads = threads_,
                      .timeout_seconds = time_limit(job, root_->timeout_seconds)};
    const std::lock_guard lock(root_->mutex);
    return root_->group.run(order, job, arena_.bytes());
  }

  std::shared_ptr<Root> root_;
  int threads_;
  Arena arena_ = Arena::create();
};

// Its status is 0, since the launcher would otherwise kill process 0 before that has reported.
[[noreturn]] void serve_and_exit(std::unique_ptr<transport::MpiWorld> world,
                                 const BackendOptions& options) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
  std::unique_ptr<ProcessGroup> group;
  try {
    group = std::make_unique<ProcessGroup>(*world, options);
  } catch (const InvalidInput&) {
    // Process 0 has the same error, and reports it.
  }
  if (group) group->serve();
  group.reset();
  world.reset();
  std::fflush(nullptr);
  _exit(0);
}

}  // namespace
}  // namespace seamcheck::backends

void seamcheck_open_processes(const seamcheck::BackendOptions& options,
                              seamcheck::ExecutorFactory& factory) {
  using namespace seamcheck::backends;
  auto world = std::make_unique<seamcheck::transport::MpiWorld>();
  report_crashes(STDERR_FILENO, "seamcheck: rank ", " crashed, which ends the job\n");
  if (world->rank() != 0) serve_and_exit(std::move(world), options);
  factory = [root = std::make_shared<Root>(std::move(world), options)](int threads) {
    return std::make_unique<ProcessExecutor>(root, threads);
  };
}
