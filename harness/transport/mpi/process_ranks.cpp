#include "harness/transport/mpi/process_ranks.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <future>

#include "core/error.hpp"
#include "harness/transport/mpi/process_communicator.hpp"
#include "harness/transport/rank_thread.hpp"

namespace seamcheck::transport {
namespace {

constexpr double kStatusSeconds = 5;  // At most, past the deadline, for a silent process.
constexpr double kUnwindSeconds = 1;  // For a rank that the deadline has released.
constexpr double kCardSeconds = 120;  // To connect, disconnect or drain.

// The launcher ends the other processes.
[[noreturn]] void end_job(int rank, const std::string& reason) {
  fmt::print(stderr, "seamcheck: rank {} {}, which ends the job\n", rank, reason);
  _exit(1);
}

// Ends the job if it lives too long. For calls that cannot be interrupted.
class Watchdog {
 public:
  Watchdog(int rank, const char* activity)
      : thread_([rank, activity, done = done_.get_future()] {
          if (done.wait_until(seconds_from_now(kCardSeconds)) == std::future_status::ready) return;
          end_job(rank, fmt::format("has been {} for {} s", activity, kCardSeconds));
        }) {}
  ~Watchdog() {
    done_.set_value();
    thread_.join();
  }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

 private:
  std::promise<void> done_;
  std::thread thread_;
};

}  // namespace

ProcessRanks::ProcessRanks(MpiWorld& world, Device& device, GpuTransport* gpu_transport)
    : world_(world), device_(device), gpu_transport_(gpu_transport) {
  if (gpu_transport_ != nullptr) connect();
}

ProcessRanks::~ProcessRanks() = default;

void ProcessRanks::connect() {
  const Watchdog watchdog(world_.rank(), "connecting to its peers");
  const auto on_every_process = [&](const std::function<void()>& step) {
    const std::vector<std::string> failures = world_.all_gather(outcome_of(step).message);
    for (std::size_t rank = 0; rank < failures.size(); ++rank) {
      if (failures[rank].empty()) continue;
      throw InvalidInput(fmt::format("rank {} cannot connect: {}", rank, failures[rank]));
    }
  };
  std::string unique_id;
  on_every_process([&] { unique_id = world_.rank() == 0 ? gpu_transport_->unique_id() : ""; });
  unique_id = world_.all_gather(unique_id).front();
  on_every_process([&] { gpu_transport_->connect(unique_id, world_.rank(), world_.size()); });
}

void ProcessRanks::disconnect() {
  const Watchdog watchdog(world_.rank(), "disconnecting from its peers");
  const std::lock_guard lock(gpu_mutex_);
  gpu_transport_->disconnect();
}

void ProcessRanks::run(int ranks, Body body, double timeout_seconds) {
  if (const auto& reason = world_.given_up()) throw CommunicationError(*reason);
  if (ranks > world_.size()) throw std::invalid_argument("there are more ranks than processes");
  const auto state = std::make_shared<RunState>(world_.rank(), world_.size());
  if (world_.rank() < ranks) {
    start(state, ranks, std::move(body));
  } else {
    state->finish({});
  }
  supervise(*state, timeout_seconds);

  const std::vector<std::optional<RankStatus>> statuses = state->statuses();
  bool launched = false;
  for (std::size_t rank = 0; rank < statuses.size(); ++rank) {
    launched |= statuses[rank].value_or(RankStatus{}).launched;
    if (!statuses[rank]) world_.give_up(fmt::format("rank {} was lost in an earlier case", rank));
  }
  try {
    throw_on_failure(statuses, ranks, timeout_seconds);
  } catch (const std::exception& error) {
    recover(launched, error.what());
    throw;
  }
}

void ProcessRanks::start(const std::shared_ptr<RunState>& state, int ranks, Body body) {
  device_.bind_thread();
  if (!thread_) thread_ = std::make_unique<RankThread>(device_);
  const RankResources resources{device_, thread_->streams(), gpu_transport_, gpu_mutex_};
  thread_->start([state, resources, rank = world_.rank(), ranks, body = std::move(body)]() mutable {
    const Outcome outcome = outcome_of([&] {
      void* const stream = resources.streams.compute.get();
      resources.device.bind_thread();
      ProcessCommunicator communicator(*state, resources, rank, ranks);
      body(communicator, stream);
      communicator.batch().require_closed();
      resources.device.synchronize(stream);
    });
    body = nullptr;
    state->finish(outcome);
  });
}

void ProcessRanks::supervise(RunState& state, double timeout_seconds) {
  const Clock::time_point deadline = seconds_from_now(timeout_seconds);
  const Clock::time_point last_unwind = seconds_from_now(timeout_seconds + kUnwindSeconds);
  const Clock::time_point last_status = seconds_from_now(
      timeout_seconds + std::clamp(timeout_seconds, 2 * kUnwindSeconds, kStatusSeconds));
  bool aborted = false;
  while (true) {
    state.serve(world_);
    const Clock::time_point now = Clock::now();
    if (now > deadline) state.expire();
    const RunState::Progress progress = state.progress();
    // The rank may be waiting for its card, where a transfer waits for a peer that has failed.
    if (progress.failed && progress.launched && !std::exchange(aborted, true)) {
      state.serve(world_);
      disconnect();
      continue;
    }
    // Peers need our status, and MPI may move nothing until we next call it.
    const bool settled = progress.settled && world_.has_sent_all();
    if (settled && progress.finished) return;
    if ((settled && now > last_unwind) || now > last_status) {
      if (!progress.finished) {
        static auto* const stuck_for_ever = new std::vector<RankThread*>;
        stuck_for_ever->push_back(thread_.release());
      }
      return;
    }
  }
}

void ProcessRanks::recover(bool reconnect, const std::string& failure) {
  if (reconnect) disconnect();
  if (!device_.is_host()) {
    const Watchdog watchdog(world_.rank(), "waiting for its card");
    if (!device_.drain()) end_job(world_.rank(), "lost its card (" + failure + ")");
  }
  if (!reconnect || world_.given_up()) return;
  const Outcome outcome = outcome_of([&] { connect(); });
  if (outcome.kind != Outcome::Kind::ok) world_.give_up(outcome.message);
}

}  // namespace seamcheck::transport
