#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "harness/transport/device.hpp"

namespace seamcheck::transport {

// A rank's streams, and its thread, which sleeps between tasks. Keeping the thread also keeps its
// OpenMP threads and its caches.
class RankThread {
 public:
  explicit RankThread(Device& device);
  ~RankThread();  // Waits for the tasks given.
  RankThread(const RankThread&) = delete;
  RankThread& operator=(const RankThread&) = delete;

  const RankStreams& streams() const { return streams_; }

  // The last task must have begun. Tasks must not throw.
  void start(std::function<void()> task);

 private:
  void serve();

  RankStreams streams_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> task_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace seamcheck::transport
