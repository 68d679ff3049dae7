// Ordered messages between the processes of an MPI job. It owns what is in flight, so a failure
// leaves MPI no buffer of a backend's, and it sleeps where MPI's own waits would spin.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/transport/clock.hpp"

namespace seamcheck::transport {

struct Message {
  enum class Kind {
    plain,
    sending,    // A send, with its bytes.
    announced,  // A send, with its size: the GPU transport has the bytes.
    receiving,  // A receive, with its size.
    leaving,    // A rank's last message of a run, with its status.
  };

  Kind kind = Kind::plain;
  std::string body;
};

// Used from one thread at a time.
class MpiWorld {
 public:
  // Every process makes one. It starts and ends MPI, unless the program has started it. Throws
  // InvalidInput if the launcher belongs to another MPI.
  MpiWorld();
  ~MpiWorld();
  MpiWorld(const MpiWorld&) = delete;
  MpiWorld& operator=(const MpiWorld&) = delete;

  int rank() const;
  int size() const;
  int local_rank() const;  // Among the processes on this machine.
  int local_size() const;

  void send(int peer, Message message);
  std::optional<Message> take(int peer);

  // Moves messages in and out. Returns how long the caller may sleep before it calls again.
  Clock::duration progress();

  bool has_sent_all() const;

  // The next plain message, or nothing once the deadline has passed.
  std::optional<std::string> await(int peer, Clock::time_point deadline = Clock::time_point::max());

  // Every process calls it. It has no deadline.
  std::vector<std::string> all_gather(const std::string& own);

  // Records that a process is out of step, so that MPI can no longer be ended in order.
  void give_up(const std::string& reason);
  const std::optional<std::string>& given_up() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace seamcheck::transport
