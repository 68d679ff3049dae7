#include <unistd.h>

#include <cstdio>
#include <mutex>

#include "core/error.hpp"
#include "harness/backends/process_modules.hpp"
#include "harness/backends/processes/team.hpp"
#include "harness/backends/protocol/descriptors.hpp"

namespace seamcheck::backends {
namespace {

// Process 0's hold on the job. The other processes exit when it goes.
struct Leader {
  Leader(std::unique_ptr<transport::Mailbox> joined, const BackendOptions& options)
      : mailbox(std::move(joined)),
        team(*mailbox, options),
        timeout_seconds(options.timeout_seconds) {}
  ~Leader() { team.dismiss(); }
  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;

  std::unique_ptr<transport::Mailbox> mailbox;
  Team team;
  double timeout_seconds;
  std::mutex turn;  // The processes run one job at a time.
};

class ProcessExecutor final : public Executor {
 public:
  ProcessExecutor(std::shared_ptr<Leader> leader, int threads)
      : leader_(std::move(leader)), threads_(threads) {}

  const BackendInfo& info() const override { return leader_->team.info(); }
  Outcome supports(const Job& job) override { return ask(job, false); }
  std::span<std::byte> arena(std::size_t bytes) override { return arena_.reserve(bytes); }
  Outcome run(const Job& job) override { return ask(job, true); }

 private:
  Outcome ask(const Job& job, bool run) {
    const Order order{.run = run,
                      .threads = threads_,
                      .timeout_seconds = time_limit(job, leader_->timeout_seconds)};
    const std::lock_guard lock(leader_->turn);
    return leader_->team.lead(order, job, arena_.bytes());
  }

  std::shared_ptr<Leader> leader_;
  int threads_;
  Arena arena_ = Arena::create();
};

// Its status is 0, since the launcher would otherwise kill process 0 before that has reported.
[[noreturn]] void follow_and_exit(std::unique_ptr<transport::Mailbox> mailbox,
                                  const BackendOptions& options) {
  dup2(STDERR_FILENO, STDOUT_FILENO);
  std::unique_ptr<Team> team;
  try {
    team = std::make_unique<Team>(*mailbox, options);
  } catch (const InvalidInput&) {
    // Process 0 has the same error, and reports it.
  }
  if (team) team->follow();
  team.reset();
  mailbox.reset();
  std::fflush(nullptr);
  _exit(0);
}

}  // namespace
}  // namespace seamcheck::backends

void seamcheck_open_processes(const seamcheck::BackendOptions& options,
                              seamcheck::ExecutorFactory& factory) {
  using namespace seamcheck::backends;
  auto mailbox = std::make_unique<seamcheck::transport::Mailbox>();
  report_crashes(STDERR_FILENO, "seamcheck: rank ", " crashed, which ends the job\n");
  if (mailbox->rank() != 0) follow_and_exit(std::move(mailbox), options);
  factory = [leader = std::make_shared<Leader>(std::move(mailbox), options)](int threads) {
    return std::make_unique<ProcessExecutor>(leader, threads);
  };
}
