// Each case goes to all of an op's surviving faults in turn, so they share its data and reference.
#include "harness/cli/fault_detection.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <map>
#include <numeric>

#include "cases/fill.hpp"
#include "cases/matrix.hpp"
#include "harness/backends/backends.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/judge.hpp"

namespace seamcheck::cli {
namespace {

std::unique_ptr<Executor> start(const KnownFault& fault) {
  BackendOptions options{.backend = "fault:" + fault.name};
  // The deadline is spent in full. For the other faults it stays long, so load cannot fake a catch.
  if (fault.hangs) options.timeout_seconds = 3;
  return open_backend(options)(1);
}

// Lets one CaseRunner serve many workers.
class ExecutorProxy final : public Executor {
 public:
  void forward_to(Executor& executor) { current_ = &executor; }

  const BackendInfo& info() const override { return current_->info(); }
  Outcome supports(const Job& job) override { return current_->supports(job); }
  std::span<std::byte> arena(std::size_t bytes) override { return current_->arena(bytes); }
  Outcome run(const Job& job) override { return current_->run(job); }

 private:
  Executor* current_ = nullptr;
};

// A way to test has prepare(), which is false for a case that it leaves out, and then try_on().
class WithJudge {
 public:
  bool prepare(const Case& c) {
    case_ = c;
    return true;
  }

  std::optional<Detection> try_on(CaseRunner& runner) const {
    const Verdict verdict = runner.judge(case_);
    if (!verdict.failed()) return std::nullopt;
    const bool is_error = verdict.status == Status::error;
    return Detection{is_error ? "error" : to_string(verdict.findings.at(0).check), verdict.name,
                     verdict.reason};
  }

 private:
  Case case_;
};

Layout evened(Layout layout, const Sharding& sharding) {
  const int64_t multiple = std::lcm<int64_t>(
      2, std::max<int64_t>(sharding.length_multiple(), sharding.cp) * sharding.sp);
  const int64_t longest = layout.lengths.empty() ? 0 : std::ranges::max(layout.lengths);
  for (int64_t& length : layout.lengths) {
    const int64_t wanted = std::max<int64_t>(layout.format == Format::thd ? length : longest, 1);
    length = (wanted + multiple - 1) / multiple * multiple;
  }
  return {layout.format, layout.lengths, layout.lengths};
}

bool allclose(const Tensor& got, const Tensor& expected) {
  constexpr double kTolerance = 1e-2;
  if (std::equal(got.data(), got.data() + got.bytes(), expected.data())) return true;
  return std::ranges::equal(got.values(), expected.values(), [](double a, double b) {
    return a == b || std::abs(a - b) <= kTolerance * (1 + std::abs(b));
  });
}

// The order of a row's ids means nothing.
Tensor comparable(const TensorSpec& spec, const Tensor& tensor) {
  if (spec.comparison != Comparison::selection) return tensor;
  Tensor sorted = tensor.clone();
  const std::span<int32_t> ids = sorted.as<int32_t>();
  for (auto row = ids.begin(); row != ids.end(); row += tensor.shape().back()) {
    std::sort(row, row + tensor.shape().back());
  }
  return sorted;
}

class WithAllclose {
 public:
  bool prepare(const Case& c) {
    if (c.expect_refusal) return false;
    case_ = {.problem = c.problem, .seed = c.seed, .memory = c.memory};
    Problem& problem = case_.problem;
    problem.layout = evened(problem.layout, problem.sharding);
    if (problem.key_layout) problem.key_layout = evened(*problem.key_layout, problem.sharding);
    inputs_ = make_inputs(case_);
    expected_ = CaseRunner(*correct_).call_backend(case_, inputs_);
    return expected_.outcome.kind == Outcome::Kind::ok;
  }

  std::optional<Detection> try_on(CaseRunner& runner) const {
    const CallResult got = runner.call_backend(case_, inputs_);
    if (got.outcome.kind != Outcome::Kind::ok)
      return Detection{"error", describe(case_), got.outcome.message};
    for (const auto& [name, copies] : got.observation.outputs) {
      const TensorSpec& spec = *case_.problem.signature().output(name);
      const auto is_close = [&](const Tensor& a, const Tensor& b) {
        return allclose(comparable(spec, a), comparable(spec, b));
      };
      if (std::ranges::equal(copies, expected_.observation.outputs.at(name), is_close)) continue;
      return Detection{"allclose", describe(case_), name + " is not close"};
    }
    return std::nullopt;
  }

 private:
  std::unique_ptr<Executor> correct_ = open_backend({.backend = "cpu"})(1);
  Case case_;
  TensorMap inputs_;
  CallResult expected_;
};

// `group` holds the indices of faults of one op.
template <class Test>
void detect_in_group(const std::vector<KnownFault>& faults, const std::vector<std::size_t>& group,
                     Detections& detections) {
  std::map<std::size_t, std::unique_ptr<Executor>> survivors;
  for (const std::size_t index : group) survivors[index] = start(faults[index]);
  Test test;
  ExecutorProxy proxy;
  CaseRunner runner(proxy);
  int64_t number = 0;
  for (const Case& c : generate_matrix(faults[group[0]].op, Tier::standard)) {
    ++number;
    if (!test.prepare(c)) continue;
    std::erase_if(survivors, [&](const auto& survivor) {
      proxy.forward_to(*survivor.second);
      std::optional<Detection> caught = test.try_on(runner);
      if (!caught) return false;
      caught->case_number = number;
      detections[survivor.first] = std::move(caught);
      return true;
    });
    if (survivors.empty()) break;
  }
}

template <class Test>
Detections detect(const std::vector<KnownFault>& faults) {
  // Each group computes the references anew, so an op has several only if there are cores to spare.
  const std::size_t per_op = std::max(usable_cores() / 4, 1);
  std::vector<std::vector<std::size_t>> groups;
  for (const Signature& op : signatures()) {
    groups.resize(groups.size() + per_op);
    std::size_t count = 0;
    for (std::size_t i = 0; i < faults.size(); ++i) {
      if (faults[i].op == op.name) groups[groups.size() - 1 - count++ % per_op].push_back(i);
    }
  }
  std::erase(groups, std::vector<std::size_t>{});
  Detections detections(faults.size());
  std::atomic<std::size_t> next{0};
  std::vector<std::future<void>> threads(std::min<std::size_t>(usable_cores(), groups.size()));
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      omp_set_num_threads(1);
      for (std::size_t i = next++; i < groups.size(); i = next++)
        detect_in_group<Test>(faults, groups[i], detections);
    });
  }
  for (std::future<void>& thread : threads) thread.get();
  return detections;
}

}  // namespace

Detections detect_with_judge(const std::vector<KnownFault>& faults) {
  return detect<WithJudge>(faults);
}

Detections detect_with_allclose(const std::vector<KnownFault>& faults) {
  return detect<WithAllclose>(faults);
}

}  // namespace seamcheck::cli
