// What every transport must make of the unruly plug-in, at two ranks or more.
#pragma once

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "tests/backends/unruly/behaviour.hpp"

namespace seamcheck::unruly {

inline void expect_sound_run(Executor& executor, int ranks) {
  const Trial trial = run_job(executor, make_job(Behaviour::sound, ranks));
  EXPECT_EQ(trial.outcome.kind, Outcome::Kind::ok) << trial.outcome.message;
  EXPECT_FALSE(trial.outcome.workspace_overrun);
  EXPECT_THAT(trial.outcome.skipped, testing::IsEmpty());
  EXPECT_EQ(trial.y, passed_on(ranks));
}

// In `words`, {0} stands for the last rank.
inline void expect_one_lost_case(Executor& executor, Behaviour behaviour, int ranks,
                                 const char* words) {
  const Outcome outcome = run_job(executor, make_job(behaviour, ranks)).outcome;
  EXPECT_EQ(outcome.kind, Outcome::Kind::error) << words;
  EXPECT_THAT(outcome.message, testing::HasSubstr(fmt::format(fmt::runtime(words), ranks - 1)));
  expect_sound_run(executor, ranks);
}

inline void expect_broken_rules_to_be_named(Executor& executor, int ranks) {
  const std::pair<Behaviour, const char*> cases[] = {
      {Behaviour::throw_error, "rank {0} failed: out of "},
      {Behaviour::wrong_size, "rank {0} sent 12 bytes where rank 0 expected 16"},
      {Behaviour::early_return, "rank {0} returned early"},
      {Behaviour::never_wait, "rank {0} failed: it returned without waiting"},
      {Behaviour::refuse_alone, "rank {0} refused the case, but not every rank did: only I object"},
      {Behaviour::unsupported_alone, "rank {0} declined the case, but not every rank did"}};
  for (const auto& [behaviour, words] : cases)
    expect_one_lost_case(executor, behaviour, ranks, words);
}

inline void expect_shared_answers_to_pass_through(Executor& executor, int ranks) {
  const Outcome refused = run_job(executor, make_job(Behaviour::refuse_all, ranks)).outcome;
  EXPECT_EQ(refused.kind, Outcome::Kind::refused);
  EXPECT_EQ(refused.message, "we all object");

  const Job unsupported = make_job(Behaviour::unsupported, ranks);
  for (const Outcome& outcome :
       {executor.supports(unsupported), run_job(executor, unsupported).outcome}) {
    EXPECT_EQ(outcome.kind, Outcome::Kind::unsupported);
    EXPECT_EQ(outcome.message, "not today");
  }
  EXPECT_THAT(run_job(executor, make_job(Behaviour::skip, ranks)).outcome.skipped,
              testing::ElementsAre("y"));
}

inline void expect_a_filled_and_guarded_workspace(Executor& executor, int ranks) {
  Job job = make_job(Behaviour::show_workspace, ranks);
  job.workspace_fill = 0x12;
  EXPECT_THAT(run_job(executor, job).y, testing::Each(0x12121212));
  for (const Behaviour behaviour : {Behaviour::overrun, Behaviour::underrun}) {
    const Outcome outcome = run_job(executor, make_job(behaviour, ranks)).outcome;
    EXPECT_TRUE(outcome.workspace_overrun);
    EXPECT_EQ(outcome.message, fmt::format("rank {} wrote outside its workspace", ranks - 1));
    expect_sound_run(executor, ranks);
  }
}

}  // namespace seamcheck::unruly
