// Ranks as threads of one process, so that cp 8 runs on a laptop or on one card.
//
//   ThreadRanks ranks;
//   ranks.run(4, [&](Communicator& communicator, void* stream) { ... });
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/communicator.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::transport {

class RankThread;

struct Deadline {
  double seconds = 60;
  // A thread cannot be stopped, so run() outlasts the deadline while a rank is busy. This is told
  // who is late as soon as the deadline passes, and may end the process.
  std::function<void(const std::string& message)> on_miss;
};

// Threads and streams are kept from run to run. Used from one thread at a time.
class ThreadRanks {
 public:
  using Body = std::function<void(Communicator& communicator, void* stream)>;

  explicit ThreadRanks(Device& device = host_device());
  ~ThreadRanks();
  ThreadRanks(const ThreadRanks&) = delete;
  ThreadRanks& operator=(const ThreadRanks&) = delete;

  // Calls `body` on each rank, and returns when all have returned and their streams are idle.
  //
  // If every rank throws InvalidInput, or every rank Unsupported, so does this. Anything else that
  // goes wrong (an exception, a wrong size, an early return, a deadlock, the deadline) releases the
  // ranks that wait, and throws a CommunicationError that names the rank.
  void run(int ranks, const Body& body, const Deadline& deadline = {});

 private:
  Device& device_;
  std::vector<std::unique_ptr<RankThread>> threads_;
};

}  // namespace seamcheck::transport
