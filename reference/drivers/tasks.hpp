// Threads. How work is cut into tasks never depends on their number, so no result does.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace seamcheck::reference {

// Starts the tasks in order on OpenMP's threads. All run, even if one throws; then that is thrown.
void run_tasks(int64_t count, const std::function<void(int64_t)>& task);

// Lets tasks add to the same rows in the order of the tasks, whichever threads run them. Each goes
// through the rows in ascending order, behind the task before it.
class OrderedSum {
 public:
  using Progress = std::vector<std::atomic<int64_t>>;  // An entry for each task, at first 0.

  // `follows` says that the task before this one adds to the same rows.
  OrderedSum(Progress& progress, int64_t task, bool follows);
  OrderedSum(const OrderedSum&) = delete;
  OrderedSum& operator=(const OrderedSum&) = delete;
  ~OrderedSum();

  // Calls `add` once the earlier tasks are done with the rows below `end`.
  void add_below(int64_t end, const std::function<void()>& add);

 private:
  std::atomic<int64_t>& own_;
  const std::atomic<int64_t>* earlier_;
};

}  // namespace seamcheck::reference
