// Our own backends on the matrix and on the goldens. SEAMCHECK_TIER chooses the tier.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "cases/matrix.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "golden/goldens.hpp"
#include "harness/backends/backends.hpp"
#include "harness/judge/assess.hpp"
#include "harness/judge/case_runner.hpp"
#include "harness/judge/judge.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

std::string environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

std::vector<std::string> op_names() {
  std::vector<std::string> names;
  for (const Signature& op : signatures()) names.push_back(op.name);
  return names;
}

// On Hopper, "cuda" takes other kernels for the common sizes.
std::vector<std::string> backend_names() { return {"cpu", "cuda", "cuda:portable"}; }

std::string as_test_name(std::string text) {
  std::ranges::replace(text, ':', '_');
  return text;
}

// The only cases that our backends may decline. Kernels for a new op or option are optional.
bool may_decline(const BackendInfo& backend, const Problem& problem) {
  if (missing_feature(problem, backend.features)) {
    return missing_feature(problem, first_features()).has_value();
  }
  if (problem.signature().moves_rows) return false;
  constexpr int64_t kLargestHeadOnCards = 256;
  if (backend.name != "cpu" && problem.op.ends_with("attention") &&
      problem.integer("d") > kLargestHeadOnCards) {
    return true;
  }
  return problem.dtype == DType::fp64 || (backend.name != "cpu" && problem.dtype == DType::fp32);
}

class BackendTest : public testing::Test {
 protected:
  void open(const std::string& name) {
    try {
      backend_ = open_backend({.backend = name});
      executor_ = backend_(usable_cores());
    } catch (const InvalidInput& error) {
      if (name == "cpu" || environment("SEAMCHECK_REQUIRE_GPU", "0") != "0") FAIL() << error.what();
      GTEST_SKIP() << error.what();
    }
  }

  ExecutorFactory backend_;
  std::unique_ptr<Executor> executor_;
};

using Group = std::tuple<std::string, std::string, std::string>;

class Matrix : public BackendTest, public testing::WithParamInterface<Group> {
  void SetUp() override { open(std::get<0>(GetParam())); }
};

TEST_P(Matrix, Passes) {
  const auto& [backend, op, format] = GetParam();
  if (!executor_->info().features.contains(op)) GTEST_SKIP() << op << " has no kernels";
  const std::vector<Case> cases =
      select_cases({.ops = {op},
                    .tier = parse_tier(environment("SEAMCHECK_TIER", "standard")),
                    .where = "format=" + format});
  const Report report =
      run_cases(cases, backend_, {.command = "seamcheck run --backend " + backend});
  EXPECT_EQ(report.summary().exit_code(), 0) << render_text(report);
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const Verdict& verdict = report.verdicts[i];
    EXPECT_TRUE(verdict.status != Status::unsupported ||
                may_decline(executor_->info(), cases[i].problem))
        << verdict.name << ": " << verdict.reason;
    // What merely earns a third party a warning, ours must not do.
    for (const std::string& warning : verdict.warnings) {
      EXPECT_TRUE(warning.ends_with(kProvesLittle)) << verdict.name << ": " << warning;
    }
  }
}

std::string name_of(const testing::TestParamInfo<Group>& group) {
  const auto& [backend, op, format] = group.param;
  return as_test_name(backend + "_" + op + "_" + format);
}

INSTANTIATE_TEST_SUITE_P(Conformance, Matrix,
                         testing::Combine(testing::ValuesIn(backend_names()),
                                          testing::ValuesIn(op_names()),
                                          testing::Values("bshd", "sbhd", "thd")),
                         name_of);

class Goldens : public BackendTest, public testing::WithParamInterface<std::string> {
  void SetUp() override { open(GetParam()); }
};

TEST_P(Goldens, AreReproduced) {
  CaseRunner runner(*executor_);
  Features ops;
  const auto goldens = golden::load_goldens(golden::default_golden_folder());
  ASSERT_EQ(goldens.size(), golden::golden_cases().size());
  for (const golden::Golden& golden : goldens) {
    SCOPED_TRACE(describe(golden.c));
    if (missing_feature(golden.c.problem, executor_->info().features) &&
        may_decline(executor_->info(), golden.c.problem)) {
      continue;
    }
    const CallResult call = runner.call_backend(golden.c, golden.inputs);
    if (call.outcome.kind == Outcome::Kind::unsupported &&
        may_decline(executor_->info(), golden.c.problem)) {
      continue;
    }
    ASSERT_EQ(call.outcome.kind, Outcome::Kind::ok) << call.outcome.message;
    const judge::Geometry geometry(golden.c.problem);
    Verdict verdict;
    judge::assess(call.observation, geometry,
                  judge::measure(call.observation, geometry, golden.results), verdict);
    EXPECT_EQ(verdict.status, Status::pass) << render_failure(verdict);
    EXPECT_TRUE(verdict.absent.empty());
    ops.insert(golden.c.problem.op);
  }
  for (const Signature& op : signatures()) {
    EXPECT_EQ(ops.contains(op.name), executor_->info().features.contains(op.name)) << op.name;
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, Goldens, testing::ValuesIn(backend_names()),
                         [](const testing::TestParamInfo<std::string>& backend) {
                           return as_test_name(backend.param);
                         });

TEST(Ctest, ListsEveryOp) { EXPECT_EQ(split(OPS_IN_CTEST, " "), op_names()); }

}  // namespace
}  // namespace seamcheck
