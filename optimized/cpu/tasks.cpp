#include "optimized/cpu/tasks.hpp"

#include <exception>

namespace seamcheck::optimized::cpu {

void run_tasks(int64_t count, double work, const std::function<void(int64_t)>& task) {
  constexpr double kLeastSharedWork = 1e7;  // About a third of a millisecond.
  if (count < 2 || work < kLeastSharedWork) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic, 1 + count / 1024)
  for (int64_t index = 0; index < count; ++index) {
    try {
      task(index);
    } catch (...) {
#pragma omp critical(seamcheck_task_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace seamcheck::optimized::cpu
