#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "harness/judge/judge.hpp"
#include "harness/judge/stopwatch.hpp"
#include "harness/report/report_files.hpp"

namespace seamcheck::cli {

// Shows a run's progress on standard error: in place on a terminal, and otherwise as a line every
// 10 s. On SIGINT or SIGTERM it publishes the verdicts so far, and ends the program at once.
class Monitor {
 public:
  explicit Monitor(ReportFlags reports);
  ~Monitor();
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;

  void start(const BackendInfo& backend);
  Progress progress();
  void hold_provisional(const Verdict& sampled);

 private:
  void watch(const std::stop_token& stop);
  std::string status() const;

  ReportFlags reports_;
  judge::Stopwatch stopwatch_;
  std::mutex mutex_;
  Report so_far_;
  std::optional<Verdict> provisional_;
  judge::Stopwatch since_provisional_;
  std::size_t total_ = 0;
  int64_t failures_ = 0;
  std::jthread thread_;
};

}  // namespace seamcheck::cli
