// Spreads cases over lanes, each a thread with an executor of its own.
#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <set>
#include <span>
#include <thread>

#include "cases/words.hpp"
#include "core/plugin.h"
#include "core/text.hpp"
#include "harness/judge/explain.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/known.hpp"
#include "harness/judge/left_out.hpp"
#include "harness/judge/stopwatch.hpp"

namespace seamcheck {
namespace {

// Processes take turns on a GPU, so more lanes than this only wait.
constexpr int kMostGpuLanes = 4;
constexpr int kMostLanes = 16;
constexpr double kExplainSeconds = 60;
// The report of a few cases shows each, with its absent outputs.
constexpr std::size_t kFewCases = 8;

// Neighbouring cases that share a reference result.
struct Group {
  std::size_t begin = 0;
  std::size_t end = 0;
  bool is_large = false;  // Run alone, with all cores and all memory.
};

bool is_large(const Problem& problem) {
  constexpr int64_t kManyElements = 1 << 22;
  return std::ranges::any_of(problem.inputs(), [&](const TensorSpec* spec) {
    return element_count(problem.whole_shape(*spec)) > kManyElements;
  });
}

std::vector<Group> groups_of(const std::vector<Case>& cases) {
  std::vector<Group> groups;
  std::string last_key;
  for (std::size_t i = 0; i < cases.size(); ++i) {
    check_memory(cases[i].problem);
    std::string key = reference_key(cases[i]);
    if (key != last_key) groups.push_back({i, i, is_large(cases[i].problem)});
    ++groups.back().end;
    last_key = std::move(key);
  }
  return groups;
}

// A pattern that was written before an option existed does not demand it. So an option that is
// newer than plug-in ABI 1, and unknown to the backend, is required only by name.
bool needs_unnamed_option(const Problem& problem, Features known, const cases::Words& named) {
  known.insert(first_features().begin(), first_features().end());
  known.insert(problem.op);
  for (const std::string& feature : features_of(problem.signature())) {
    const std::string key = split(split(feature, "=").at(0), ".").back();
    if (named.contains(problem.extras.contains(key) ? "with" : key)) known.insert(feature);
  }
  return missing_feature(problem, known).has_value();
}

class Run {
 public:
  Run(const std::vector<Case>& cases, const ExecutorFactory& backend, const RunOptions& options)
      : cases_(cases),
        backend_(backend),
        options_(options),
        required_(options.required),
        known_(options.known),
        groups_(groups_of(cases)),
        verdicts_(cases.size()),
        first_failure_(cases.size()) {}

  Report run() && {
    const judge::Stopwatch stopwatch;
    const int cores = usable_cores();
    const auto small = static_cast<int>(std::ranges::count(groups_, false, &Group::is_large));
    int lanes = std::clamp(options_.jobs > 0 ? options_.jobs : std::min(cores, kMostLanes), 1,
                           std::max(small, 1));
    std::unique_ptr<Executor> executor = backend_(std::max(cores / lanes, 1));
    const BackendInfo info = executor->info();
    if (options_.started) options_.started(info);
    features_ = info.features;
    const bool on_gpu = (info.flags & SEAMCHECK_CUDA_TENSORS) != 0;
    if (on_gpu && options_.jobs == 0) lanes = std::min(lanes, kMostGpuLanes);

    run_small_groups(*executor, lanes, std::max(cores / lanes, 1));
    omp_set_num_threads(cores);
    if (small < std::ssize(groups_) && lanes > 1 && !on_gpu) executor = backend_(cores);
    CaseRunner runner(*executor);
    for (const Group& group : groups_) {
      if (group.is_large) run_group(runner, group);
    }

    verdicts_.resize(std::min(verdicts_.size(), first_failure_ + 1));
    Report report{.backend = info.name, .device = info.device, .verdicts = std::move(verdicts_)};
    if (cases_.size() > kFewCases) report.left_out = left_out_of(cases_, report.verdicts);
    if (options_.is_whole && report.verdicts.size() == cases_.size())
      report.stale_known = known_.stale_lines(options_.unselected);
    if (options_.explain) explain(report, runner);
    report.seconds = stopwatch.seconds();
    return report;
  }

 private:
  void run_small_groups(Executor& first, int lanes, int threads) {
    std::atomic<std::size_t> next{0};
    std::exception_ptr trouble;
    const auto work = [&](Executor* given) {
      try {
        omp_set_num_threads(threads);
        const std::unique_ptr<Executor> own = given == nullptr ? backend_(threads) : nullptr;
        CaseRunner runner(given == nullptr ? *own : *given);
        for (std::size_t i = next++; i < groups_.size(); i = next++) {
          if (!groups_[i].is_large) run_group(runner, groups_[i]);
        }
      } catch (...) {
        next = groups_.size();
        const std::lock_guard lock(mutex_);
        trouble = std::current_exception();
      }
    };
    {
      std::vector<std::jthread> others;
      for (int lane = 1; lane < lanes; ++lane) others.emplace_back(work, nullptr);
      work(&first);
    }
    if (trouble) std::rethrow_exception(trouble);
  }

  void run_group(CaseRunner& runner, const Group& group) {
    for (std::size_t i = group.begin; i < group.end && i < first_failure_; ++i) {
      Verdict& verdict = verdicts_[i] = runner.judge(cases_[i]);
      verdict.command = command_for(verdict.name);
      if (!options_.required.empty() && required_.matches(cases_[i])) insist(cases_[i], verdict);
      const std::lock_guard lock(mutex_);
      known_.review(cases_[i], verdict);
      if (options_.stop_at_first_failure && verdict.failed() && i < first_failure_)
        first_failure_ = i;
      if (options_.progress) options_.progress(verdict, ++done_, cases_.size());
    }
  }

  // A pattern that names `grad` or `with` also requires the outputs that those add.
  void insist(const Case& c, Verdict& verdict) const {
    const cases::Words named = cases::read_words(options_.required);
    if (needs_unnamed_option(c.problem, features_, named)) return;
    std::string lack =
        verdict.status == Status::unsupported ? "unsupported: " + verdict.reason : "";
    for (const std::string& name : verdict.absent) {
      const TensorSpec& spec = *c.problem.signature().output(name);
      const bool is_required =
          spec.is_gradient() ? named.contains("grad") : spec.optional && named.contains("with");
      if (is_required && verdict.status == Status::pass) lack = "the backend did not give " + name;
    }
    if (lack.empty()) return;
    verdict.status = Status::fail;
    verdict.reason = "the case is required, but " + lack;
    verdict.command += " --require " + shell_word(options_.required);
  }

  void explain(Report& report, CaseRunner& runner) const {
    const judge::Stopwatch stopwatch;
    const Explainer explainer{
        runner, [&](const Case& c) { return CaseRunner(*backend_(usable_cores())).judge(c); },
        [&](const std::string& descriptor) { return command_for(descriptor); }};
    const auto has_time = [&] { return stopwatch.seconds() < kExplainSeconds; };
    std::set<const Verdict*> seen;
    const auto explain_first = [&](const std::vector<const Verdict*>& group) {
      if (!seen.insert(group[0]).second) return;
      const std::size_t index = group[0] - report.verdicts.data();
      Verdict& verdict = report.verdicts[index];
      if (verdict.status == Status::fail && verdict.findings.empty()) return;
      if (has_time()) return explainer.explain(cases_[index], verdict);
      verdict.warnings.emplace_back(
          "not shrunk or diagnosed, for lack of time; the command that repeats it does so");
    };
    for (const std::vector<const Verdict*>& group : report.failure_groups()) {
      explain_first(group);
      if (group[0]->diagnosis.cause_id != "precision") continue;
      // A wrong result must not pass for one more imprecise one, so each is diagnosed.
      for (const Verdict* other : std::span(group).subspan(1)) {
        const std::size_t index = other - report.verdicts.data();
        if (has_time()) {
          report.verdicts[index].diagnosis = runner.judge(cases_[index], true).diagnosis;
        } else {
          report.verdicts[index].warnings.emplace_back("it may be imprecise, as others alike are");
        }
      }
    }
    std::ranges::for_each(report.failure_groups(), explain_first);
  }

  std::string command_for(const std::string& descriptor) const {
    return options_.command + " --case " + shell_word(descriptor);
  }

  const std::vector<Case>& cases_;
  const ExecutorFactory& backend_;
  const RunOptions& options_;
  Pattern required_;
  Features features_;  // The backend's.
  KnownFailures known_;
  std::vector<Group> groups_;
  std::vector<Verdict> verdicts_;
  std::atomic<std::size_t> first_failure_;
  std::mutex mutex_;
  std::size_t done_ = 0;
};

}  // namespace

Report run_cases(const std::vector<Case>& cases, const ExecutorFactory& backend,
                 const RunOptions& options) {
  return Run(cases, backend, options).run();
}

int usable_cores() {
  // Read once: OpenMP's answer honours OMP_NUM_THREADS and affinity, but lanes change it later.
  static const int cores = omp_get_max_threads();
  return cores;
}

std::string shell_word(const std::string& text) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:=,+";
  if (!text.empty() && text.find_first_not_of(kPlain) == std::string::npos) return text;
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

}  // namespace seamcheck
