#include "bench/session.hpp"

#include <fmt/core.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <mutex>
#include <set>

#include "bench/export.hpp"
#include "cases/fill.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/stopwatch.hpp"
#include "reference/reference.hpp"

namespace seamcheck::bench {
namespace {

constexpr int64_t kLastRows = 256;

optimized::Pass pass_of(Direction direction) {
  return direction == Direction::forward ? optimized::Pass::forward : optimized::Pass::backward;
}

int64_t physical_memory() { return int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE); }

// Much of judging a large case is serial, so cases go side by side, as far as memory allows.
int parallel_checks() {
  constexpr int64_t kBytesPerCheck = int64_t{8} << 30;
  constexpr int kMostOnOneCard = 10;
  return static_cast<int>(std::clamp<int64_t>(physical_memory() / kBytesPerCheck, 1,
                                              std::min(usable_cores(), kMostOnOneCard)));
}

// A large check that started last would end long after the others.
std::vector<std::size_t> largest_first(const std::vector<Configuration>& configurations) {
  std::multimap<double, std::size_t, std::greater<>> by_bytes;
  for (const Configuration& configuration : configurations) {
    by_bytes.emplace(work_of(configuration.c.problem, Direction::forward).bytes, by_bytes.size());
  }
  std::vector<std::size_t> order;
  order.reserve(by_bytes.size());
  for (const auto& [bytes, index] : by_bytes) order.push_back(index);
  return order;
}

int64_t bytes_of(const TensorMap& tensors) {
  int64_t total = 0;
  for (const auto& [name, tensor] : tensors) total += tensor.bytes();
  return total;
}

}  // namespace

double selection_overlap(const Tensor& blocks) {
  const int64_t rows = blocks.shape()[0];
  const int64_t slots = blocks.shape()[1];
  double sum = 0;
  std::set<int32_t> previous;
  for (int64_t row = 0; row < rows; ++row) {
    const auto given = blocks.as<int32_t>().subspan(row * slots, slots);
    std::set<int32_t> ids(given.begin(), given.end());
    ids.erase(-1);
    const int64_t shared =
        std::ranges::count_if(ids, [&](int id) { return previous.contains(id); });
    const int64_t either = std::ssize(ids) + std::ssize(previous) - shared;
    if (row > 0) sum += either > 0 ? static_cast<double>(shared) / static_cast<double>(either) : 1;
    previous = std::move(ids);
  }
  return rows > 1 ? sum / static_cast<double>(rows - 1) : 1;
}

Session::Session(std::vector<Configuration> configurations, std::unique_ptr<Platform> platform,
                 std::filesystem::path export_folder)
    : configurations_(std::move(configurations)),
      platform_(std::move(platform)),
      export_folder_(std::move(export_folder)) {}

void Session::check(const ExecutorFactory& backend, const Progress& progress) {
  const std::size_t total = configurations_.size();
  for (const Configuration& configuration : configurations_) check_memory(configuration.c.problem);
  verdicts_.resize(total);
  const int workers = std::min(parallel_checks(), static_cast<int>(total));
  // Workers overbook the cores, since each spends much of its time on one.
  const int threads = std::min(usable_cores(), 4 * usable_cores() / std::max(workers, 1));
  const std::vector<std::size_t> order = largest_first(configurations_);
  int64_t room = physical_memory() / 4;
  std::atomic<std::size_t> next = 0;
  std::size_t done = 0;
  std::mutex mutex;
  const auto work = [&] {
    omp_set_num_threads(threads);
    const std::unique_ptr<Executor> executor = backend(threads);
    for (std::size_t taken = next++; taken < total; taken = next++) {
      const std::size_t index = order[taken];
      CaseRunner runner(*executor);
      verdicts_[index] = runner.judge(configurations_[index].c);
      const std::lock_guard lock(mutex);
      if (verdicts_[index].status == Status::pass && bytes_of(runner.inputs()) <= room) {
        room -= bytes_of(runner.inputs());
        checked_inputs_[index] = runner.inputs();
      }
      if (progress) progress(verdicts_[index], ++done, total);
    }
  };
  std::vector<std::future<void>> running(workers);
  for (std::future<void>& one : running) one = std::async(std::launch::async, work);
  for (std::future<void>& one : running) one.get();
}

TensorMap Session::take_inputs(std::size_t index) {
  auto kept = checked_inputs_.extract(index);
  return kept ? std::move(kept.mapped()) : make_inputs(configurations_[index].c);
}

void Session::release() {
  loaded_ = kNone;
  inputs_.clear();
  device_case_.reset();
  overlap_.reset();
}

TensorMap Session::last_result_rows(const Problem& problem) {
  TensorMap results;
  if (!device_case_ || problem.sharding.ranks() > 1) return results;
  for (const TensorSpec* spec : problem.outputs()) {
    if (spec->has_tokens()) results[spec->name] = device_case_->last_rows(spec->name, kLastRows);
  }
  return results;
}

void Session::load(std::size_t index) {
  if (loaded_ == index) return;
  release();
  const Configuration& configuration = configurations_[index];
  const Problem& problem = configuration.c.problem;
  if (platform_ && verdicts_.at(index).status != Status::pass) {
    throw std::runtime_error(
        fmt::format("{}: {}", to_string(verdicts_[index].status), verdicts_[index].reason));
  }
  TensorMap inputs = take_inputs(index);
  if (platform_) device_case_ = std::make_unique<DeviceCase>(*platform_, configuration.c, inputs);
  const bool is_one_run = problem.sharding.ranks() == 1 && problem.layout.sequences() == 1;
  const Signature& signature = problem.signature();
  if (device_case_ && is_one_run && (signature.input("blocks") || signature.output("blocks"))) {
    overlap_ = selection_overlap(device_case_->last_rows("blocks", kLastRows));
  }
  if (!export_folder_.empty() && configuration.peers != Peers::none) {
    export_configuration(export_folder_ / fmt::format("{}-{:03}", configuration.backend, index),
                         configuration, inputs, last_result_rows(problem));
  }
  if (!platform_) inputs_ = std::move(inputs);
  loaded_ = index;
}

Timing Session::time(Direction direction) {
  if (device_case_) return device_case_->time(pass_of(direction));
  Problem problem = loaded_problem();
  if (direction == Direction::forward) {
    problem.gradients = false;
    std::erase_if(problem.extras, [&](const std::string& name) {
      const TensorSpec* spec = problem.signature().input(name);
      return spec != nullptr && spec->is_gradient();
    });
  }
  const judge::Stopwatch stopwatch;
  reference::evaluate(problem, inputs_);
  return {.seconds = stopwatch.seconds()};
}

Counters Session::counters(Direction direction, const Timing& mean) const {
  const Work work = work_of(loaded_problem(), direction);
  Counters counters{{"bytes_per_second", work.bytes / mean.seconds}};
  if (work.flops > 0) counters["tflops"] = work.flops / mean.seconds * 1e-12;
  if (!device_case_) return counters;
  counters["workspace_bytes"] =
      static_cast<double>(device_case_->workspace_bytes(pass_of(direction)));
  counters["error_over_limit"] = verdicts_[loaded_].worst_ratio();
  if (mean.host_seconds > 0) counters["host_seconds"] = mean.host_seconds;
  if (overlap_) counters["selection_overlap"] = *overlap_;
  if (work.flops > 0 && ceilings_.flops_per_second == 0) return counters;
  const double least_seconds =
      std::max(work.flops > 0 ? work.flops / ceilings_.flops_per_second : 0,
               work.bytes / ceilings_.bytes_per_second);
  counters["ceiling_share"] = least_seconds / mean.seconds;
  return counters;
}

}  // namespace seamcheck::bench
