#include "harness/backends/worker_executor.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"

namespace seamcheck::backends {
namespace {

using Result = LineSocket::Result;

constexpr double kStartSeconds = 120;  // Importing a framework from a network disk is slow.

template <class Message>
Message decoded(Message (*decode)(const std::string&), const std::string& line) {
  try {
    return decode(line);
  } catch (const std::exception& error) {
    throw std::runtime_error(fmt::format("the worker broke the protocol: {}", error.what()));
  }
}

}  // namespace

WorkerExecutor::WorkerExecutor(Settings settings) : settings_(std::move(settings)) {
  try {
    const BackendInfo claimed = start_worker();
    info_ = settings_.info.value_or(claimed);
  } catch (const std::runtime_error& error) {
    throw InvalidInput(error.what());
  }
}

WorkerExecutor::~WorkerExecutor() {
  if (worker_) worker_->shut_down();
}

BackendInfo WorkerExecutor::start_worker() {
  auto worker = std::make_unique<WorkerProcess>(settings_.argv, arena_);
  const double seconds = std::max(kStartSeconds, settings_.timeout_seconds.value_or(0));
  std::string line;
  const Result result = worker->receive(line, seconds_from_now(seconds));
  if (result != Result::done) {
    std::string command;
    for (const std::string& word : settings_.argv) command += (command.empty() ? "" : " ") + word;
    throw std::runtime_error(
        result == Result::late
            ? fmt::format("the worker `{}` did not start within {:.3g} s", command, seconds)
            : fmt::format("the worker `{}` {} as it started", command, worker->describe_end()));
  }
  const Greeting greeting = decoded(decode_greeting, line);
  if (greeting.failure) throw std::runtime_error(*greeting.failure);
  worker_ = std::move(worker);
  return greeting.info;
}

Outcome WorkerExecutor::ask(const Job& job, bool run) {
  if (static_cast<int>(job.ranks.size()) > info_.max_ranks) {
    return too_many_ranks(job, info_);
  }
  const Order order{.run = run,
                    .arena_bytes = arena_.bytes().size(),
                    .threads = settings_.threads,
                    .timeout_seconds =
                        time_limit(job, settings_.timeout_seconds.value_or(info_.timeout_seconds))};
  std::string request = encode(order, job);
  Reply reply;
  try {
    if (!worker_) start_worker();
    reply = exchange(std::move(request), order.timeout_seconds);
  } catch (const std::runtime_error& error) {
    reply = {.outcome = error_outcome(error.what()), .restart = true};
  }
  if (reply.restart) worker_.reset();
  return reply.outcome;
}

Reply WorkerExecutor::exchange(std::string request, double seconds) {
  const Clock::time_point deadline = seconds_from_now(seconds + kGraceSeconds);
  std::optional<int> crashed_rank;
  Result result = worker_->send(std::move(request), deadline);
  std::string line;
  while (result == Result::done && (result = worker_->receive(line, deadline)) == Result::done) {
    Reply reply = decoded(decode_reply, line);
    if (!reply.crashed_rank) return reply;
    if (!crashed_rank) crashed_rank = reply.crashed_rank;
  }
  const std::string culprit = crashed_rank ? fmt::format("rank {}", *crashed_rank) : "the backend";
  throw std::runtime_error(
      result == Result::late
          ? fmt::format("{} did not answer within {:.3g} s", culprit, seconds)
          : fmt::format("{} crashed: the worker {}", culprit, worker_->describe_end()));
}

}  // namespace seamcheck::backends
