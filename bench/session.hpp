// One backend's configurations: judged first, all at once, and then timed one at a time.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bench/device_case.hpp"
#include "bench/suite.hpp"
#include "bench/work.hpp"
#include "harness/judge/judge.hpp"

namespace seamcheck::bench {

using Counters = std::map<std::string, double>;

class Session {
 public:
  // `platform` is null for the reference. If `export_folder` is given, the inputs of configurations
  // that have peers are written under it.
  Session(std::vector<Configuration> configurations, std::unique_ptr<Platform> platform,
          std::filesystem::path export_folder = {});

  const std::vector<Configuration>& configurations() const { return configurations_; }

  // Judges each configuration on `backend`, which must run the platform's kernels.
  void check(const ExecutorFactory& backend, const Progress& progress = {});
  const Ceilings& measure_ceilings() { return ceilings_ = platform_->measure_ceilings(); }

  // Readies a configuration, in place of the last. Throws, with the reason, unless it has passed.
  void load(std::size_t index);
  void release();

  // These are for the loaded configuration.
  Timing time(Direction direction);
  Counters counters(Direction direction, const Timing& mean) const;

 private:
  const Problem& loaded_problem() const { return configurations_.at(loaded_).c.problem; }
  TensorMap take_inputs(std::size_t index);
  TensorMap last_result_rows(const Problem& problem);

  std::vector<Configuration> configurations_;
  std::unique_ptr<Platform> platform_;
  std::filesystem::path export_folder_;
  std::vector<Verdict> verdicts_;
  std::map<std::size_t, TensorMap> checked_inputs_;  // As many as memory allows, until loaded.
  Ceilings ceilings_;

  static constexpr std::size_t kNone = SIZE_MAX;
  std::size_t loaded_ = kNone;
  TensorMap inputs_;  // Kept for the reference alone.
  std::unique_ptr<DeviceCase> device_case_;
  std::optional<double> overlap_;
};

// The mean Jaccard index of neighbouring rows of block ids, in which -1 is no id.
double selection_overlap(const Tensor& blocks);

}  // namespace seamcheck::bench
