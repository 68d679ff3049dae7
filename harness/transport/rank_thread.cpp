#include "harness/transport/rank_thread.hpp"

#include <utility>

namespace seamcheck::transport {

RankThread::RankThread(Device& device) : streams_(device), thread_([this] { serve(); }) {}

RankThread::~RankThread() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void RankThread::start(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    task_ = std::move(task);
  }
  changed_.notify_one();
}

void RankThread::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return task_ || stopping_; });
    if (!task_) return;
    const std::function<void()> task = std::exchange(task_, nullptr);
    lock.unlock();
    task();
  }
}

}  // namespace seamcheck::transport
