#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace seamcheck::transport {

// A thread that sleeps between tasks. Keeping it also keeps its OpenMP team and its caches.
class TaskThread {
 public:
  TaskThread();
  ~TaskThread();  // Waits for the tasks given.
  TaskThread(const TaskThread&) = delete;
  TaskThread& operator=(const TaskThread&) = delete;

  // The last task must have begun. Tasks must not throw.
  void start(std::function<void()> task);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> task_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace seamcheck::transport
