#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/backends/protocol/protocol.hpp"
#include "harness/backends/worker_process.hpp"

namespace seamcheck::backends {

// Runs jobs in a worker, and starts another when that one is lost. The arena outlives the workers.
class WorkerExecutor final : public Executor {
 public:
  struct Settings {
    std::vector<std::string> argv;
    std::optional<double> timeout_seconds;  // Or the backend's own.
    int threads = 1;
    std::optional<BackendInfo> info;  // Replaces what the worker says of itself.
  };

  // Throws InvalidInput if the worker cannot start.
  explicit WorkerExecutor(Settings settings);
  ~WorkerExecutor() override;

  Settings& settings() { return settings_; }

  const BackendInfo& info() const override { return info_; }
  Outcome supports(const Job& job) override { return ask(job, false); }
  std::span<std::byte> arena(std::size_t bytes) override { return arena_.reserve(bytes); }
  Outcome run(const Job& job) override { return ask(job, true); }

 private:
  BackendInfo start_worker();
  Outcome ask(const Job& job, bool run);
  Reply exchange(std::string request, double seconds);

  Settings settings_;
  Arena arena_ = Arena::create();
  std::unique_ptr<WorkerProcess> worker_;
  BackendInfo info_;
};

}  // namespace seamcheck::backends
