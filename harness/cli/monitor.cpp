#include "harness/cli/monitor.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstdlib>

#include "reference/reference.hpp"

namespace seamcheck::cli {
namespace {

std::atomic<bool> interrupted;

// A signal that the shell has us ignore, as in a background job, stays ignored.
void handle_signals(void (*handler)(int)) {
  for (const int signal : {SIGINT, SIGTERM}) {
    if (std::signal(signal, handler) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
}

std::string time_left(double seconds, double share_done) {
  if (share_done <= 0 || share_done >= 1) return "";
  const double left = seconds * (1 - share_done) / share_done;
  return left < 90 ? fmt::format(", about {:.0f} s left", left)
                   : fmt::format(", about {:.0f} min left", left / 60);
}

}  // namespace

Monitor::Monitor(ReportFlags reports) : reports_(std::move(reports)) {
  handle_signals([](int /*signal*/) { interrupted = true; });
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

Monitor::~Monitor() {
  thread_.request_stop();
  thread_.join();
  handle_signals(SIG_DFL);
}

void Monitor::start(const BackendInfo& backend) {
  const std::lock_guard lock(mutex_);
  so_far_.backend = backend.name;
  so_far_.device = backend.device;
}

Progress Monitor::progress() {
  return [this](const Verdict& verdict, std::size_t /*done*/, std::size_t total) {
    const std::lock_guard lock(mutex_);
    so_far_.verdicts.push_back(verdict);
    failures_ += verdict.failed() ? 1 : 0;
    total_ = total;
    provisional_.reset();
  };
}

void Monitor::hold_provisional(const Verdict& sampled) {
  const std::lock_guard lock(mutex_);
  provisional_ = sampled;
  since_provisional_ = {};
  fmt::print(stderr,
             "seamcheck: a sample of a large file {}, and now all rows are judged. --sample 256 "
             "would stop at a sample, and so does Ctrl-C.\n",
             sampled.failed() ? "fails" : "passes");
}

std::string Monitor::status() const {
  const std::size_t done = so_far_.verdicts.size();
  if (provisional_) {
    const double share = reference::share_done();
    return fmt::format("{:.0f}% of file {}{}", 100 * share, done + 1,
                       time_left(since_provisional_.seconds(), share));
  }
  if (done == 0) return fmt::format("no verdict yet, after {:.0f} s", stopwatch_.seconds());
  return fmt::format("{} of {} judged, {} failed{}", done, total_, failures_,
                     done == total_ && failures_ > 0
                         ? ", looking for causes"
                         : time_left(stopwatch_.seconds(), static_cast<double>(done) / total_));
}

void Monitor::watch(const std::stop_token& stop) {
  constexpr double kSecondsBetweenLines = 10;
  const bool is_terminal = ::isatty(STDERR_FILENO) != 0;
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  for (judge::Stopwatch since_line; !stop.stop_requested() && !interrupted;) {
    stopped.wait_for(lock, stop, std::chrono::milliseconds(100), [] { return false; });
    if (is_terminal) {
      fmt::print(stderr, "\r\033[K{}\r", status());
    } else if (since_line.seconds() > kSecondsBetweenLines) {
      fmt::print(stderr, "seamcheck: {}\n", status());
      since_line = {};
    }
  }
  if (is_terminal) fmt::print(stderr, "\r\033[K");
  if (stop.stop_requested()) return;
  if (provisional_) so_far_.verdicts.push_back(*provisional_);
  so_far_.interrupted = true;
  so_far_.seconds = stopwatch_.seconds();
  std::_Exit(publish(so_far_, reports_));  // The workers end with their lifelines.
}

}  // namespace seamcheck::cli
