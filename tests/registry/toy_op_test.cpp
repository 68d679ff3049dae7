// An op that exists in this file alone: y is `gain` times the running sum of x in each sequence.
#include <gmock/gmock.h>

#include <cmath>
#include <filesystem>

#include "cases/fill.hpp"
#include "cases/registry.hpp"
#include "core/error.hpp"
#include "golden/goldens.hpp"
#include "harness/backends/backends.hpp"
#include "harness/files/export.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/support.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

reference::Results running_sum(const reference::Request& request) {
  const Tensor& x = request.inputs.at("x");
  const int64_t width = request.problem.integer("c");
  const double gain = request.problem.real("gain");
  Tensor y(DType::fp64, x.shape());
  Tensor limit(DType::fp64, x.shape());
  int64_t i = 0;
  for (const int64_t length : request.problem.layout.lengths) {
    for (int64_t j = 0; j < length * width; ++j, ++i) {
      y.set(i, gain * x.get(i) + (j < width ? 0 : y.get(i - width)));
      limit.set(i, 2 * unit_roundoff(request.problem.dtype) * std::abs(y.get(i)) + 1e-9);
    }
  }
  return {{"y", {y, limit}}};
}

[[maybe_unused]] const bool kRegistered = [] {
  register_op({.signature = {.name = "running_sum",
                             .parameters = {ops::size("c", 2), ops::real("gain", 1)},
                             .inputs = {{.name = "x", .dims = {"c"}}},
                             .outputs = {{.name = "y", .dims = {"c"}}}},
               .formula = running_sum,
               .cases = {.axes = {{"dtype=bf16", "dtype=fp32"}, {"c=1", "c=5"}, {"", "gain=3"}}}});
  return true;
}();

// An implementation for one rank and packs, which may forget to restart the sum.
class RunningSum final : public Executor {
 public:
  explicit RunningSum(bool leaks) : leaks_(leaks) {}

  const BackendInfo& info() const override { return info_; }
  Outcome supports(const Job& /*job*/) override { return {}; }
  std::span<std::byte> arena(std::size_t bytes) override {
    arena_.resize(bytes);
    return arena_;
  }
  Outcome run(const Job& job) override {
    if (job.expect_refusal) return {Outcome::Kind::refused};
    const Problem& problem = job.problem;
    const auto element = [&](const char* name, int64_t index) {
      const Slot& slot = *std::ranges::find(job.ranks[0].slots, name, &Slot::name);
      return &arena_[slot.offset + index * size_of(slot.dtype)];
    };
    std::vector<double> sums(problem.integer("c"));
    int64_t i = 0;
    for (const int64_t length : problem.layout.lengths) {
      if (!leaks_) std::ranges::fill(sums, 0);
      for (int64_t j = 0; j < length * std::ssize(sums); ++j, ++i) {
        double& sum = sums[j % sums.size()] +=
            problem.real("gain") * load(problem.dtype, element("x", i));
        store(problem.dtype, element("y", i), sum);
      }
    }
    return {};
  }

 private:
  bool leaks_;
  std::vector<std::byte> arena_;
  BackendInfo info_{
      .name = "toy",
      .features = {"running_sum", "running_sum.gain", "format=thd", "dtype=bf16", "dtype=fp32"}};
};

Report judged(bool leaks) {
  RunningSum backend(leaks);
  return run_cases(select_fitted({.tier = Tier::smoke}, backend, ""),
                   [&](int /*threads*/) { return std::make_unique<RunningSum>(leaks); },
                   {.jobs = 1});
}

TEST(ToyOp, HasAMatrixOverEveryLayout) {
  for (const char* where : {"format=sbhd cp=8 gain=3", "partition=striped c=5", "expect=refuse"}) {
    EXPECT_FALSE(select_cases({.ops = {"running_sum"}, .where = where}).empty()) << where;
  }
  const auto is_toy = [](const Case& c) { return c.problem.op == "running_sum"; };
  EXPECT_EQ(std::ranges::count_if(golden::golden_cases(), is_toy), 15);
}

TEST(ToyOp, ASoundImplementationPasses) {
  const Report report = judged(false);
  EXPECT_EQ(report.summary().exit_code(), 0) << render_text(report);
  EXPECT_THAT(render_text(report), testing::HasSubstr("running_sum"));
}

TEST(ToyOp, ALeakIsShrunkToTwoTokensAndNamed) {
  const Report report = judged(true);
  const Verdict& first = *report.failure_groups().at(0).at(0);
  ASSERT_TRUE(first.shrunk) << render_text(report);
  EXPECT_THAT(parse_case(first.shrunk->name).problem.layout.lengths, testing::ElementsAre(1, 1));
  EXPECT_EQ(first.shrunk->diagnosis.cause_id, "boundaries_ignored");
}

TEST(ToyOp, ItsFilesAreChecked) {
  const Case c = parse_case("running_sum lens=5,3 gain=3");
  const std::filesystem::path path = testing::TempDir() + "running_sum.h5";
  for (const bool leaks : {false, true}) {
    RunningSum backend(leaks);
    const CallResult call = CaseRunner(backend).call_backend(c, make_inputs(c));
    files::write_case(path, c, &call.observation);
    EXPECT_EQ(check_files({path}).summary().exit_code(), leaks ? 1 : 0);
  }
  std::filesystem::remove(path);
}

TEST(ToyOp, NeedsNoKernel) {
  const std::unique_ptr<Executor> cpu = open_backend({.backend = "cpu"})(1);
  const Verdict verdict = CaseRunner(*cpu).judge(parse_case("running_sum"));
  EXPECT_EQ(verdict.status, Status::unsupported);
  EXPECT_EQ(verdict.reason, "the backend does not take running_sum");
}

TEST(ToyOp, ItsOptionsDoNotRefuseTheFilesOfOtherOps) {
  files::Archive archive = files::export_case(parse_case("conv1d"));
  archive.attributes["gain"] = files::real_attribute(3);
  EXPECT_THAT(files::read_call(archive).notes,
              testing::Contains(testing::HasSubstr("'gain' means nothing")));
}

TEST(ToyOp, ANameIsTakenOnce) {
  EXPECT_THROW(register_op({.signature = {.name = "roll"}, .formula = running_sum}), InvalidInput);
}

}  // namespace
}  // namespace seamcheck
