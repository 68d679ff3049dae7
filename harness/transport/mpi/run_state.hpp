// What a process's two threads share during one run. The backend's thread queues messages here and
// waits for others; only the other thread calls MPI, so it can speak for a rank that hangs.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "harness/transport/mpi/rank_status.hpp"
#include "harness/transport/mpi/world.hpp"

namespace seamcheck::transport {

class RunState {
 public:
  struct Progress {
    bool failed;    // On any rank.
    bool launched;  // This rank gave the GPU transport work.
    bool finished;  // This rank's thread is free again.
    bool settled;   // Every status is in, and ours is out.
  };

  RunState(int rank, int processes) : rank_(rank), peers_(processes), statuses_(processes) {}

  // For the backend's thread. All but finish() throw CommunicationError once the run has failed.
  void finish(const Outcome& outcome);
  void post(int peer, Message message);
  Message await_match(int peer, bool is_send);  // The peer's end of this rank's next transfer.
  [[noreturn]] void fail(const std::string& message);
  void note_launch();

  // For MPI's thread. serve() moves messages both ways, and then sleeps a little.
  void serve(MpiWorld& world);
  void expire();  // The deadline has passed.
  Progress progress() const;
  std::vector<std::optional<RankStatus>> statuses() const;

 private:
  struct Peer {
    std::deque<Message> sends;
    std::deque<Message> receives;
  };

  // These need the lock.
  void leave(RankStatus status);
  [[noreturn]] void stop(RankStatus::State state, const std::string& message);

  int rank_;
  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable posted_;
  std::vector<std::pair<int, Message>> send_queue_;
  std::vector<Peer> peers_;
  std::vector<std::optional<RankStatus>> statuses_;
  std::optional<std::pair<int, bool>> awaited_;  // The arguments of a blocked await_match().
  std::optional<RankStatus> stopped_;            // Why the communicator threw.
  bool failed_ = false;
  bool launched_ = false;
  bool finished_ = false;
};

}  // namespace seamcheck::transport
