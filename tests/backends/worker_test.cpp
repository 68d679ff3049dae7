#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "core/error.hpp"
#include "core/plugin.h"
#include "harness/backends/backends.hpp"
#include "tests/backends/unruly/expectations.hpp"

namespace seamcheck::unruly {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

std::unique_ptr<Executor> start_unruly(double timeout_seconds = 60) {
  return open_backend({.backend = plugin_path(), .timeout_seconds = timeout_seconds})(1);
}

// A worker in shell, which greets and then runs `script`.
ExecutorFactory open_script(const std::string& script) {
  const std::string greet =
      R"(echo '{"status": "ok", "protocol": 1, "name": "sh", "max_ranks": 2}' >&3; )";
  return open_worker({"sh", "-c", greet + script}, 60);
}

TEST(Worker, RunsAPlugInOnAnyNumberOfRanks) {
  const auto executor = start_unruly();
  EXPECT_EQ(executor->info().name, "unruly");
  EXPECT_EQ(executor->info().flags, SEAMCHECK_ZERO_PADDING);
  for (const int ranks : {1, 8, 2, 3}) expect_sound_run(*executor, ranks);
}

TEST(Worker, RunsTheCpuBackend) {
  const auto executor = open_backend({.backend = "cpu"})(2);
  Job job = make_job(Behaviour::sound, 2);
  job.problem.parameters["shift"] = int64_t{-1};
  EXPECT_THAT(run_job(*executor, job).y, testing::ElementsAre(2, 3, 4, 5, 6, 7, 8, 0));
}

TEST(Worker, SaysWhyTheDefaultIsNotCuda) {
  testing::internal::CaptureStderr();
  const BackendInfo info = open_backend({})(1)->info();
  const std::string said = testing::internal::GetCapturedStderr();
  EXPECT_EQ(info.name == "cpu", said.find("cuda is unusable: ") != std::string::npos) << said;
  EXPECT_EQ(info.device, open_backend({.backend = info.name})(1)->info().device);
}

TEST(Worker, ACrashCostsOneCase) {
  const auto executor = start_unruly();
  const char* crashed = "rank {0} crashed: the worker was killed by signal";
  expect_one_lost_case(*executor, Behaviour::crash, 3, crashed);
  expect_one_lost_case(*executor, Behaviour::abort, 1, crashed);
  expect_one_lost_case(*executor, Behaviour::crash_in_support, 2, crashed);
  expect_one_lost_case(*executor, Behaviour::exit, 2, "exited with status 7");
}

TEST(Worker, AHangCostsOneCase) {
  expect_one_lost_case(*start_unruly(1.5), Behaviour::hang, 3,
                       "rank {0} did not answer within 1.5 s");
}

TEST(Worker, ABrokenRuleCostsOneCase) {
  const auto executor = start_unruly();
  expect_broken_rules_to_be_named(*executor, 3);
  expect_one_lost_case(*executor, Behaviour::deadlock, 3,
                       "deadlock: rank 0 waits to receive from rank {0}");
}

TEST(Worker, PassesOnWhatAllRanksAnswer) {
  expect_shared_answers_to_pass_through(*start_unruly(), 3);
}

TEST(Worker, FillsAndGuardsTheWorkspace) {
  expect_a_filled_and_guarded_workspace(*start_unruly(), 2);
}

TEST(Worker, WhatABackendPrintsGoesToStandardError) {
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  const Trial trial = run_job(*start_unruly(), make_job(Behaviour::print, 2));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("printed by the backend"));
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
  EXPECT_EQ(trial.outcome.kind, Outcome::Kind::ok);
}

TEST(Worker, FollowsTheArenaAsItGrowsAndShrinks) {
  const auto executor = start_unruly();
  for (const int64_t begin : {int64_t{0}, int64_t{1} << 30, int64_t{0}}) {
    Job job = make_job(Behaviour::sound, 1);
    job.ranks[0].begin += begin;
    job.ranks[0].end += begin;
    for (Slot& slot : job.ranks[0].slots) slot.offset += begin;
    const std::span<std::byte> arena = executor->arena(begin + kRankBytes);
    arena[begin + kInputOffset] = std::byte{42};
    arena[begin + kOutputOffset] = std::byte{0};
    ASSERT_EQ(executor->run(job).kind, Outcome::Kind::ok);
    EXPECT_EQ(arena[begin + kOutputOffset], std::byte{42});
  }
}

TEST(Worker, OutlivesTheThreadThatStartedIt) {
  std::unique_ptr<Executor> executor;
  std::thread([&] { executor = start_unruly(); }).join();
  expect_sound_run(*executor, 2);
}

TEST(Worker, AMissingBackendIsRefusedWithItsCause) {
  const std::pair<BackendOptions, const char*> cases[] = {
      {{.backend = "cdua"}, "there is no backend 'cdua'"},
      {{.backend = "./absent.so"}, "cannot load ./absent.so"},
      {{.backend = "mine.py"}, "mine.py:FUNCTION"},
      {{.backend = "cpu", .transport = "pigeon"}, "pigeon"},
      {{.backend = "cpu", .timeout_seconds = 0}, "must be positive"}};
  for (const auto& bad : cases) {
    EXPECT_THAT([&] { open_backend(bad.first); },
                ThrowsMessage<InvalidInput>(HasSubstr(bad.second)));
  }
  EXPECT_THAT([] { open_worker({"./absent"}, 1); },
              ThrowsMessage<InvalidInput>(HasSubstr("cannot start ./absent")));
  EXPECT_THAT([] { open_worker({"false"}, 1); },
              ThrowsMessage<InvalidInput>(HasSubstr("exited with status 1 as it started")));
}

TEST(AnyWorker, AMalformedReplyIsAnError) {
  const auto executor = open_script("while read line; do echo nonsense >&3; done <&3")(1);
  EXPECT_THAT(executor->supports(make_job(Behaviour::sound, 1)).message,
              HasSubstr("broke the protocol"));
  EXPECT_EQ(executor->supports(make_job(Behaviour::sound, 3)).kind, Outcome::Kind::unsupported);
}

TEST(AnyWorker, ItsDeathIsSeenThoughAChildHoldsTheSocket) {
  const auto executor = open_script("sleep 100 & read line <&3; exit 5")(1);
  EXPECT_THAT(executor->supports(make_job(Behaviour::sound, 1)).message,
              HasSubstr("exited with status 5"));
}

// The worker and its child inherit a pipe, which reads as closed once both are dead.
TEST(AnyWorker, ItAndItsChildrenDieWithTheJudge) {
  for (const int signal : {SIGKILL, SIGINT}) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
    const pid_t judge = fork();
    if (judge == 0) {
      std::signal(SIGINT, SIG_DFL);
      dup2(ends[1], STDERR_FILENO);
      const auto factory = open_script("sleep 100 & echo; sleep 100");
      pause();
    }
    close(ends[1]);
    char sign = 0;
    ASSERT_EQ(read(ends[0], &sign, 1), 1);
    kill(judge, signal);
    waitpid(judge, nullptr, 0);
    pollfd watched{ends[0], POLLIN, 0};
    ASSERT_EQ(poll(&watched, 1, 20'000), 1);
    EXPECT_EQ(read(ends[0], &sign, 1), 0);
    close(ends[0]);
  }
}

}  // namespace
}  // namespace seamcheck::unruly
