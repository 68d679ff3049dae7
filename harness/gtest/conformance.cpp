#include "harness/gtest/conformance.hpp"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/plugin_bridge.hpp"
#include "harness/backends/runner/serve.hpp"
#include "harness/judge/left_out.hpp"
#include "harness/judge/support.hpp"
#include "harness/report/report.hpp"

namespace seamcheck {
namespace {

constexpr const char* kServedSuite = "SEAMCHECK_SERVED_SUITE";

std::string this_program() { return std::filesystem::read_symlink("/proc/self/exe"); }

// What follows each --case, which GoogleTest leaves alone.
std::vector<std::string> cases_on_command_line() {
  std::ifstream words("/proc/self/cmdline");
  std::vector<std::string> descriptors;
  for (std::string word; std::getline(words, word, '\0');) {
    if (word == "--case" && std::getline(words, word, '\0')) descriptors.push_back(word);
  }
  return descriptors;
}

// The backend is opened by the first test that runs, and closed after the last.
struct SharedSuite final : testing::Environment {
  explicit SharedSuite(ConformanceSuite given) : suite(std::move(given)) {}

  // ctest may run each test in a process of its own, and a single skip is no failure.
  void TearDown() override {
    factory = nullptr;
    if (!suite.selection.descriptors.empty() || tests_run == 0) return;
    judged.left_out = left_out_of(judged_cases, judged.verdicts);
    const std::string caveats = render_caveats(judged);
    if (!judged.verdicts.empty() && !caveats.empty()) fmt::print("{}:\n{}", suite.name, caveats);
    if (tests_run > 1 && judged.summary().exit_code() == 2) {
      ADD_FAILURE() << suite.name << " has no evidence: every test was skipped";
    }
  }

  Report judge(const std::vector<Case>& cases) {
    Report report = run_cases(cases, open(), suite.run);
    judged_cases.insert(judged_cases.end(), cases.begin(),
                        cases.begin() + std::ssize(report.verdicts));
    judged.verdicts.insert(judged.verdicts.end(), report.verdicts.begin(), report.verdicts.end());
    return report;
  }

  const ExecutorFactory& open() {
    if (factory) return factory;
    if (!suite.make) return factory = open_backend(suite.backend);
    // Through the shell, since `env` takes a path that holds "=" for a variable.
    const std::string script = std::string(kServedSuite) + R"(="$1" exec "$0")";
    return factory = open_worker({"/bin/sh", "-c", script, this_program(), suite.name},
                                 suite.backend.timeout_seconds);
  }

  const std::vector<Case>& cases_of(const std::string& op) {
    if (selected.contains(op)) return selected[op];
    Selection selection = suite.selection;
    selection.ops = {op};
    const bool fits = suite.fit && (suite.make || !suite.backend.is_built_in());
    return selected[op] = fits ? select_fitted(selection, *open()(1), suite.run.required)
                               : select_cases(selection);
  }

  ConformanceSuite suite;
  ExecutorFactory factory;
  std::map<std::string, std::vector<Case>> selected;
  int tests_run = 0;
  std::vector<Case> judged_cases;  // By all the tests of this process.
  Report judged;
};

class ConformanceTest final : public testing::Test {
 public:
  ConformanceTest(SharedSuite& shared, std::string op, Format format)
      : shared_(shared), op_(std::move(op)), format_(format) {}

  void TestBody() override {
    ++shared_.tests_run;
    std::vector<Case> cases = shared_.cases_of(op_);
    std::erase_if(cases, [&](const Case& c) { return c.problem.layout.format != format_; });
    if (cases.empty()) GTEST_SKIP() << "The selection, or the backend, has no such case.";

    const Report report = shared_.judge(cases);
    const Summary summary = report.summary();
    RecordProperty("pass", std::to_string(summary.pass));
    RecordProperty("unsupported", std::to_string(summary.unsupported));
    if (summary.fail + summary.error > 0) FAIL() << render_text(report);
    if (!summary.lacks_evidence()) return;
    GTEST_SKIP() << "The backend supports no such case. " << report.verdicts.front().reason;
  }

 private:
  SharedSuite& shared_;
  std::string op_;
  Format format_;
};

// Fails a suite whose other tests are all skipped, also where each has a process of its own.
class EvidenceTest final : public testing::Test {
 public:
  EvidenceTest(SharedSuite& shared, std::vector<std::string> ops)
      : shared_(shared), ops_(std::move(ops)) {}

  void TestBody() override {
    constexpr std::ptrdiff_t kCasesAtOnce = 32;
    Summary summary = shared_.judged.summary();
    for (const std::string& op : ops_) {
      const std::vector<Case>& cases = shared_.cases_of(op);
      for (auto first = cases.begin(); first != cases.end() && summary.with_evidence == 0;) {
        const auto last = first + std::min(kCasesAtOnce, cases.end() - first);
        const Report report = run_cases({first, last}, shared_.open(), {.explain = false});
        for (const Verdict& verdict : report.verdicts) summary.add(verdict);
        first = last;
      }
      if (summary.with_evidence > 0) return;
    }
    EXPECT_FALSE(summary.lacks_evidence()) << "No value of the backend's was compared.";
  }

 private:
  SharedSuite& shared_;
  std::vector<std::string> ops_;
};

[[noreturn]] void serve_and_exit(const ConformanceSuite& suite) {
  unsetenv(kServedSuite);
  std::exit(backends::serve_judge([&] {
    static const ExportedBackend exported(suite.make());
    return backends::adopt_backend(exported.table());
  }));
}

}  // namespace

void add_conformance_tests(ConformanceSuite suite) {
  const char* served = std::getenv(kServedSuite);
  if (served != nullptr && suite.make && suite.name == served) serve_and_exit(suite);

  if (auto chosen = cases_on_command_line(); !chosen.empty()) {
    suite.selection = {.ops = suite.selection.ops, .descriptors = std::move(chosen)};
  }
  if (suite.run.command == RunOptions{}.command) {
    suite.run.command =
        shell_word(this_program()) + " " + shell_word("--gtest_filter=" + suite.name + ".*");
  }
  suite.run.is_whole = false;
  std::vector<std::string> ops;
  for (const std::string& op : suite.selection.ops) ops.push_back(signature_of(op).name);

  auto* shared = new SharedSuite(std::move(suite));
  testing::AddGlobalTestEnvironment(shared);  // It takes ownership.
  std::vector<std::string> tested;
  for (const Signature& op : signatures()) {
    if (!ops.empty() && std::count(ops.begin(), ops.end(), op.name) == 0) continue;
    tested.push_back(op.name);
    for (const Format format : {Format::bshd, Format::sbhd, Format::thd}) {
      const std::string name = op.name + "_" + to_string(format);
      testing::RegisterTest(shared->suite.name.c_str(), name.c_str(), nullptr, nullptr, __FILE__,
                            __LINE__, [shared, &op, format]() -> testing::Test* {
                              return new ConformanceTest(*shared, op.name, format);
                            });
    }
  }
  if (!shared->suite.selection.descriptors.empty()) return;
  testing::RegisterTest(
      shared->suite.name.c_str(), "has_evidence", nullptr, nullptr, __FILE__, __LINE__,
      [shared, tested]() -> testing::Test* { return new EvidenceTest(*shared, tested); });
}

}  // namespace seamcheck
