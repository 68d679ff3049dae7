#include "harness/backends/runner/rank_work.hpp"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>

#include "harness/transport/ending.hpp"

namespace seamcheck::backends {
namespace {

using transport::Ending;

thread_local int served_rank = -1;
struct {
  int descriptor = -1;
  std::string_view before, after;
} crash_report;
std::array<struct sigaction, NSIG> earlier_actions;

class Serving {
 public:
  explicit Serving(int rank) { served_rank = rank; }
  ~Serving() { served_rank = -1; }
  Serving(const Serving&) = delete;
  Serving& operator=(const Serving&) = delete;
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
  if (served_rank >= 0) write_crash_report(served_rank);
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
  const Serving serving(rank);
  backend.check_support(describe_call(job, rank));
}

void check_support_on_every_rank(const Backend& backend, const Job& job) {
  const int ranks = static_cast<int>(job.ranks.size());
  std::vector<Ending> endings;
  endings.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    endings.push_back(transport::ending_of([&] { check_support(backend, job, rank); }));
  }
  transport::throw_if_unanimous(endings);
  for (int rank = 0; rank < ranks; ++rank) {
    const Ending& ending = endings[rank];
    if (ending.kind != Ending::Kind::returned) throw std::runtime_error(ending.blame(rank));
  }
}

Outcome run_rank(const RankWork& work, Communicator& communicator, void* stream) {
  const int rank = communicator.rank();
  const Job& job = work.request.job;
  const Serving serving(rank);
  Call call = describe_call(job, rank);
  call.workspace_bytes = work.backend.workspace_bytes(call);
  call.stream = stream;
  call.communicator = &communicator;
  work.stage.load(call, job.ranks[rank], work.bytes, job.workspace_fill);
  omp_set_num_threads(std::max(1, work.request.order.threads / communicator.size()));
  work.backend.run(call);
  const bool guards_whole = work.stage.unload(call);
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

Outcome outcome_of(const std::function<Outcome()>& work) {
  Outcome outcome;
  const Ending ending = transport::ending_of([&] { outcome = work(); });
  switch (ending.kind) {
    case Ending::Kind::returned:
      return outcome;
    case Ending::Kind::unsupported:
      return {.kind = Outcome::Kind::unsupported, .message = ending.reason};
    case Ending::Kind::refused:
      return {.kind = Outcome::Kind::refused, .message = ending.reason};
    default:
      return error_outcome(ending.reason);
  }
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
