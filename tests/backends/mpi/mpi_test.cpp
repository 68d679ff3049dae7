// Runs under mpirun. Only process 0 gets past open_backend(), and so runs the tests.
#include <cstdio>
#include <cstdlib>

#include "harness/backends/backends.hpp"
#include "tests/backends/unruly/expectations.hpp"

namespace seamcheck::unruly {
namespace {

constexpr double kTimeoutSeconds = 2;

Executor* executor = nullptr;
int processes() { return executor->info().max_ranks; }

TEST(Processes, ServeAnyNumberOfRanksUpToTheirOwn) {
  ASSERT_GT(processes(), 1);
  for (int ranks = processes(); ranks > 0; --ranks) expect_sound_run(*executor, ranks);
  const Outcome outcome = executor->supports(make_job(Behaviour::sound, processes() + 1));
  EXPECT_EQ(outcome.kind, Outcome::Kind::unsupported);
  EXPECT_THAT(outcome.message, testing::HasSubstr(fmt::format("only {}", processes())));
}

TEST(Processes, ABrokenRuleCostsOneCase) {
  expect_broken_rules_to_be_named(*executor, processes());
  expect_broken_rules_to_be_named(*executor, 2);
}

TEST(Processes, PassOnWhatAllRanksAnswer) {
  expect_shared_answers_to_pass_through(*executor, processes());
}

TEST(HostMemory, TheWorkspaceIsFilledAndGuarded) {
  expect_a_filled_and_guarded_workspace(*executor, processes());
}

TEST(Slow, AHangCostsOneCase) {
  expect_one_lost_case(*executor, Behaviour::hang, processes(),
                       "rank {0} did not answer within 2 s");
}

TEST(Slow, ADeadlockCostsOneCase) {
  expect_one_lost_case(*executor, Behaviour::deadlock, processes(), "deadlock: rank ");
}

TEST(Slow, ARangeLongerThanOneMessageComesBackWhole) {
  constexpr int64_t kBytes = 70 << 20;
  Job job = make_job(Behaviour::sound, 2);
  job.ranks[1].end = kBytes;
  const std::span<std::byte> arena = executor->arena(kBytes);
  arena[kInputOffset] = std::byte{5};
  arena.back() = std::byte{6};
  ASSERT_EQ(executor->run(job).kind, Outcome::Kind::ok);
  EXPECT_EQ(arena[kRankBytes + kOutputOffset], std::byte{5});
  EXPECT_EQ(arena.back(), std::byte{6});
}

// These end the job, so ctest reads what they print.
TEST(Fatal, Crash) {
  run_job(*executor, make_job(Behaviour::crash, processes()));
  FAIL() << "the job outlived a rank";
}

TEST(Fatal, Freeze) {
  const Outcome frozen = run_job(*executor, make_job(Behaviour::freeze, processes())).outcome;
  const Outcome next = run_job(*executor, make_job(Behaviour::sound, processes())).outcome;
  fmt::print("{}; then {}\n", frozen.message, next.message);
}

}  // namespace
}  // namespace seamcheck::unruly

// The one argument is the transport.
int main(int argc, char** argv) {
  using namespace seamcheck;
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  const std::string transport = argc > 1 ? argv[1] : "mpi";
  if (transport == "nccl") setenv("UNRULY_ON_CUDA", "1", 1);
  try {
    const auto executor =
        open_backend({unruly::plugin_path(), transport, unruly::kTimeoutSeconds})(1);
    unruly::executor = executor.get();
    return RUN_ALL_TESTS();
  } catch (const std::exception& error) {
    std::puts(error.what());
    const char* required = std::getenv("SEAMCHECK_REQUIRE_GPU");
    return transport == "nccl" && (required == nullptr || *required != '1') ? kSkipped : 1;
  }
}
