#include "reference/drivers/tasks.hpp"

#include <exception>
#include <limits>

#include "reference/reference.hpp"

namespace seamcheck::reference {
namespace {

std::atomic<double> latest_share;

}  // namespace

double share_done() { return latest_share; }

void run_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
#pragma omp parallel if (count > 1)
  for (int64_t index = next++; index < count; index = next++) {
    latest_share = static_cast<double>(index) / static_cast<double>(count);
    try {
      task(index);
    } catch (...) {
#pragma omp critical(seamcheck_reference_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

OrderedSum::OrderedSum(Progress& progress, int64_t task, bool follows)
    : own_(progress[task]), earlier_(follows ? &progress[task - 1] : nullptr) {}

OrderedSum::~OrderedSum() {
  add_below(std::numeric_limits<int64_t>::max(), [] {});
}

void OrderedSum::add_below(int64_t end, const std::function<void()>& add) {
  if (earlier_) {
    for (int64_t done = *earlier_; done < end; done = *earlier_) earlier_->wait(done);
  }
  add();
  own_ = end;
  own_.notify_one();
}

}  // namespace seamcheck::reference
