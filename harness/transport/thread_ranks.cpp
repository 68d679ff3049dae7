#include "harness/transport/thread_ranks.hpp"

#include "harness/transport/clock.hpp"
#include "harness/transport/exchange.hpp"
#include "harness/transport/outcome.hpp"
#include "harness/transport/rank_thread.hpp"

namespace seamcheck::transport {
namespace {

// What the ranks of one run share.
struct Run {
  Run(Device& device, int ranks)
      : device(device), exchange(device, ranks), outcomes(ranks), remaining(ranks) {}

  Device& device;
  Exchange exchange;
  std::vector<Outcome> outcomes;
  std::mutex mutex;
  std::condition_variable finished;
  int remaining;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Run& run, int rank, const RankStreams& streams)
      : run_(run), rank_(rank), streams_(streams) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(run_.outcomes.size()); }
  const Batch& batch() const { return batch_; }

  void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
             void* stream) override {
    batch_.open(sends, receives, size());
    run_.device.record(streams_.started.get(), stream);
  }

  void wait(void* stream) override {
    batch_.close();
    run_.exchange.complete(rank_, batch_, streams_, stream);
  }

 private:
  Run& run_;
  int rank_;
  const RankStreams& streams_;
  Batch batch_;
};

void run_body(Run& run, int rank, const RankStreams& streams, const ThreadRanks::Body& body) {
  void* const stream = streams.compute.get();
  const Outcome& outcome = run.outcomes[rank] = outcome_of([&] {
    run.device.bind_thread();
    ThreadCommunicator communicator(run, rank, streams);
    body(communicator, stream);
    communicator.batch().require_closed();
    run.device.synchronize(stream);
  });
  if (outcome.kind != Outcome::Kind::ok) {
    run.exchange.fail(blame(rank, outcome));
    outcome_of([&] { run.device.synchronize(stream); });
  }
  run.exchange.leave(rank);
  const std::lock_guard lock(run.mutex);
  if (--run.remaining == 0) run.finished.notify_one();
}

void await_ranks(Run& run, const Deadline& deadline) {
  const auto all_done = [&] { return run.remaining == 0; };
  std::unique_lock lock(run.mutex);
  if (run.finished.wait_until(lock, seconds_from_now(deadline.seconds), all_done)) return;
  const std::vector<int> late = run.exchange.busy_ranks();
  if (!late.empty()) run.exchange.fail(no_answer(late, deadline.seconds));
  const std::string failure = run.exchange.failure();
  if (deadline.on_miss && !failure.empty()) deadline.on_miss(failure);
  run.finished.wait(lock, all_done);
}

}  // namespace

ThreadRanks::ThreadRanks(Device& device) : device_(device) {}
ThreadRanks::~ThreadRanks() = default;

void ThreadRanks::run(int ranks, const Body& body, const Deadline& deadline) {
  device_.bind_thread();
  while (static_cast<int>(threads_.size()) < ranks) {
    threads_.push_back(std::make_unique<RankThread>(device_));
  }
  Run run(device_, ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    RankThread& own = *threads_[rank];
    own.start([&run, rank, &own, &body] { run_body(run, rank, own.streams(), body); });
  }
  await_ranks(run, deadline);
  throw_if_unanimous(run.outcomes);
  const std::string failure = run.exchange.failure();
  if (!failure.empty()) throw CommunicationError(failure);
}

}  // namespace seamcheck::transport
