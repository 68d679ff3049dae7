// What a process's two threads share during one run. The backend's thread leaves letters here and
// waits for others; only the other thread calls MPI, so it can speak for a rank that hangs.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "harness/transport/mpi/mailbox.hpp"
#include "harness/transport/mpi/report.hpp"

namespace seamcheck::transport {

class Desk {
 public:
  struct Status {
    bool failed;    // On any rank.
    bool launched;  // This rank gave the carrier work.
    bool finished;  // This rank's thread is free again.
    bool settled;   // Every report is in, and ours is out.
  };

  Desk(int rank, int processes) : rank_(rank), peers_(processes), reports_(processes) {}

  // For the backend's thread. All but finish() throw CommunicationError once the run has failed.
  void finish(const Ending& ending);
  void post(int peer, Letter letter);
  Letter await_match(int peer, bool is_send);  // The peer's end of this rank's next transfer.
  [[noreturn]] void fail(const std::string& message);
  void note_launch();

  // For MPI's thread. serve() carries letters both ways, and then sleeps a little.
  void serve(Mailbox& mailbox);
  void expire();  // The deadline has passed.
  Status status() const;
  std::vector<std::optional<Report>> reports() const;

 private:
  struct Peer {
    std::deque<Letter> sends;
    std::deque<Letter> receives;
  };

  // These need the lock.
  void leave(Report report);
  [[noreturn]] void stop(Report::State state, const std::string& message);

  int rank_;
  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable posted_;
  std::vector<std::pair<int, Letter>> outbox_;
  std::vector<Peer> peers_;
  std::vector<std::optional<Report>> reports_;
  std::optional<std::pair<int, bool>> awaited_;  // The arguments of a blocked await_match().
  std::optional<Report> stopped_;                // Why the communicator threw.
  bool failed_ = false;
  bool launched_ = false;
  bool finished_ = false;
};

}  // namespace seamcheck::transport
