#include "harness/transport/mpi/process_ranks.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <future>

#include "core/error.hpp"
#include "harness/transport/mpi/process_communicator.hpp"
#include "harness/transport/task_thread.hpp"

namespace seamcheck::transport {
namespace {

constexpr double kReportSeconds = 5;  // At most, past the deadline, for a silent process.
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

struct ProcessRanks::Player {
  explicit Player(Device& device) : streams(device) {}

  RankStreams streams;
  TaskThread thread;
};

ProcessRanks::ProcessRanks(Mailbox& mailbox, Device& device, Carrier* carrier)
    : mailbox_(mailbox), device_(device), carrier_(carrier) {
  if (carrier_ != nullptr) connect();
}

ProcessRanks::~ProcessRanks() = default;

void ProcessRanks::connect() {
  const Watchdog watchdog(mailbox_.rank(), "connecting to its peers");
  const auto on_every_process = [&](const std::function<void()>& step) {
    const std::vector<std::string> failures = mailbox_.all_gather(ending_of(step).reason);
    for (std::size_t rank = 0; rank < failures.size(); ++rank) {
      if (failures[rank].empty()) continue;
      throw InvalidInput(fmt::format("rank {} cannot connect: {}", rank, failures[rank]));
    }
  };
  std::string invitation;
  on_every_process([&] { invitation = mailbox_.rank() == 0 ? carrier_->invite() : ""; });
  invitation = mailbox_.all_gather(invitation).front();
  on_every_process([&] { carrier_->connect(invitation, mailbox_.rank(), mailbox_.size()); });
}

void ProcessRanks::disconnect() {
  const Watchdog watchdog(mailbox_.rank(), "disconnecting from its peers");
  const std::lock_guard lock(carrier_mutex_);
  carrier_->disconnect();
}

void ProcessRanks::run(int ranks, Body body, double timeout_seconds) {
  if (const auto& reason = mailbox_.given_up()) throw CommunicationError(*reason);
  if (ranks > mailbox_.size()) throw std::invalid_argument("there are more ranks than processes");
  const auto desk = std::make_shared<Desk>(mailbox_.rank(), mailbox_.size());
  if (mailbox_.rank() < ranks) {
    start(desk, ranks, std::move(body));
  } else {
    desk->finish({});
  }
  supervise(*desk, timeout_seconds);

  const std::vector<std::optional<Report>> reports = desk->reports();
  bool launched = false;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    launched |= reports[rank].value_or(Report{}).launched;
    if (!reports[rank]) mailbox_.give_up(fmt::format("rank {} was lost in an earlier case", rank));
  }
  try {
    throw_on_failure(reports, ranks, timeout_seconds);
  } catch (const std::exception& error) {
    recover(launched, error.what());
    throw;
  }
}

void ProcessRanks::start(const std::shared_ptr<Desk>& desk, int ranks, Body body) {
  device_.bind_thread();
  if (!player_) player_ = std::make_unique<Player>(device_);
  const Wiring wiring{device_, player_->streams, carrier_, carrier_mutex_};
  player_->thread.start(
      [desk, wiring, rank = mailbox_.rank(), ranks, body = std::move(body)]() mutable {
        const Ending ending = ending_of([&] {
          void* const stream = wiring.streams.compute.get();
          wiring.device.bind_thread();
          ProcessCommunicator communicator(*desk, wiring, rank, ranks);
          body(communicator, stream);
          communicator.batch().require_closed();
          wiring.device.synchronize(stream);
        });
        body = nullptr;
        desk->finish(ending);
      });
}

void ProcessRanks::supervise(Desk& desk, double timeout_seconds) {
  const Clock::time_point deadline = seconds_from_now(timeout_seconds);
  const Clock::time_point last_unwind = seconds_from_now(timeout_seconds + kUnwindSeconds);
  const Clock::time_point last_report = seconds_from_now(
      timeout_seconds + std::clamp(timeout_seconds, 2 * kUnwindSeconds, kReportSeconds));
  bool cut_off = false;
  while (true) {
    desk.serve(mailbox_);
    const Clock::time_point now = Clock::now();
    if (now > deadline) desk.expire();
    const Desk::Status status = desk.status();
    // The rank may be waiting for its card, where a transfer waits for a peer that has failed.
    if (status.failed && status.launched && !std::exchange(cut_off, true)) {
      desk.serve(mailbox_);
      disconnect();
      continue;
    }
    // Peers need our report, and MPI may move nothing until we next call it.
    const bool settled = status.settled && mailbox_.has_sent_all();
    if (settled && status.finished) return;
    if ((settled && now > last_unwind) || now > last_report) {
      if (!status.finished) {
        static auto* const stuck_for_ever = new std::vector<Player*>;
        stuck_for_ever->push_back(player_.release());
      }
      return;
    }
  }
}

void ProcessRanks::recover(bool reconnect, const std::string& failure) {
  if (reconnect) disconnect();
  if (!device_.is_host()) {
    const Watchdog watchdog(mailbox_.rank(), "waiting for its card");
    if (!device_.drain()) end_job(mailbox_.rank(), "lost its card (" + failure + ")");
  }
  if (!reconnect || mailbox_.given_up()) return;
  const Ending ending = ending_of([&] { connect(); });
  if (ending.kind != Ending::Kind::returned) mailbox_.give_up(ending.reason);
}

}  // namespace seamcheck::transport
