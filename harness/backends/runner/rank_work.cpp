#include "harness/backends/runner/rank_work.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>

namespace seamcheck::backends {
namespace {

thread_local int current_rank = -1;
struct {
  int descriptor = -1;
  std::string_view before, after;
} crash_report;
std::array<struct sigaction, NSIG> earlier_actions;

class CurrentRank {
 public:
  explicit CurrentRank(int rank) { current_rank = rank; }
  ~CurrentRank() { current_rank = -1; }
  CurrentRank(const CurrentRank&) = delete;
  CurrentRank& operator=(const CurrentRank&) = delete;
};

// Safe in a signal handler.
void write_crash_report(int rank) {
  constexpr std::size_t kRoom = 100;
  std::array<char, 3 * kRoom> line{};
  char* end = line.data() + crash_report.before.copy(line.data(), kRoom);
  end = std::to_chars(end, end + kRoom, rank).ptr;
  end += crash_report.after.copy(end, kRoom);
  [[maybe_unused]] const ssize_t written =
      write(crash_report.descriptor, line.data(), end - line.data());
}

void on_fatal_signal(int signal, siginfo_t* details, void* /*context*/) {
  if (current_rank >= 0) write_crash_report(current_rank);
  sigaction(signal, &earlier_actions[signal], nullptr);
  // A true fault repeats by itself, with the details that a sanitizer's handler wants.
  if (details->si_code <= 0) raise(signal);
}

}  // namespace

Call describe_call(const Job& job, int rank) {
  Call call{.problem = job.problem, .rank = rank};
  for (const Slot& slot : job.ranks.at(rank).slots) {
    call.tensors[slot.name] = {nullptr, slot.dtype, slot.shape, slot.strides};
  }
  return call;
}

void check_support(const Backend& backend, const Job& job, int rank) {
  const CurrentRank current(rank);
  backend.check_support(describe_call(job, rank));
}

void check_support_on_every_rank(const Backend& backend, const Job& job) {
  const int ranks = static_cast<int>(job.ranks.size());
  std::vector<Outcome> outcomes;
  outcomes.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    outcomes.push_back(transport::outcome_of([&] { check_support(backend, job, rank); }));
  }
  transport::throw_if_unanimous(outcomes);
  for (int rank = 0; rank < ranks; ++rank) {
    const Outcome& outcome = outcomes[rank];
    if (outcome.kind != Outcome::Kind::ok)
      throw std::runtime_error(transport::blame(rank, outcome));
  }
}

Outcome run_rank(const RankWork& work, Communicator& communicator, void* stream) {
  const int rank = communicator.rank();
  const Job& job = work.request.job;
  const CurrentRank current(rank);
  Call call = describe_call(job, rank);
  call.workspace_bytes = work.backend.workspace_bytes(call);
  call.stream = stream;
  call.communicator = &communicator;
  work.buffers.load(call, job.ranks[rank], work.bytes, job.workspace_fill);
  omp_set_num_threads(std::max(1, work.request.order.threads / communicator.size()));
  work.backend.run(call);
  const bool guards_whole = work.buffers.unload(call);
  return {.skipped = std::move(call.skipped), .workspace_overrun = !guards_whole};
}

// An output that only some ranks skip is still judged, and fails.
Outcome merge_outcomes(std::span<const Outcome> ranks) {
  Outcome merged;
  if (!ranks.empty()) merged.skipped = ranks.front().skipped;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const Outcome& outcome = ranks[rank];
    std::erase_if(merged.skipped,
                  [&](const std::string& name) { return !outcome.skipped.contains(name); });
    if (outcome.workspace_overrun && !merged.workspace_overrun) {
      merged.workspace_overrun = true;
      merged.message = "rank " + std::to_string(rank) + " wrote outside its workspace";
    }
  }
  return merged;
}

void report_crashes(int descriptor, std::string_view before, std::string_view after) {
  crash_report = {descriptor, before, after};
  struct sigaction action {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    sigaction(signal, &action, &earlier_actions[signal]);
  }
}

}  // namespace seamcheck::backends
