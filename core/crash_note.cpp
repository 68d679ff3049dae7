#include "core/crash_note.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <mutex>
#include <string_view>

namespace seamcheck {
namespace {

std::array<std::atomic<const std::string*>, 256> subjects;
thread_local const std::string* own_subject = nullptr;
std::array<struct sigaction, NSIG> earlier_actions;

void print(std::string_view text) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

void on_fatal_signal(int signal, siginfo_t* details, void* /*context*/) {
  // A thread of OpenMP has no note of its own, and may be working for any.
  for (const auto& slot : subjects) {
    const std::string* subject = slot;
    if (subject == nullptr || (own_subject != nullptr && subject != own_subject)) continue;
    print("seamcheck: the judge itself crashed, which is a bug in Seamcheck. It was on: ");
    print(*subject);
    print("\n");
  }
  sigaction(signal, &earlier_actions[signal], nullptr);
  // A true fault repeats by itself, with the details that a sanitiser's handler wants.
  if (details->si_code <= 0) raise(signal);
}

void install_handlers() {
  struct sigaction action {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) {
    sigaction(signal, &action, &earlier_actions[signal]);
  }
}

}  // namespace

CrashNote::CrashNote(std::string subject) : subject_(std::move(subject)), outer_(own_subject) {
  static std::once_flag once;
  std::call_once(once, install_handlers);
  for (; slot_ < subjects.size(); ++slot_) {
    const std::string* free = nullptr;
    if (subjects[slot_].compare_exchange_strong(free, &subject_)) break;
  }
  own_subject = &subject_;
}

CrashNote::~CrashNote() {
  own_subject = outer_;
  if (slot_ < subjects.size()) subjects[slot_] = nullptr;
}

}  // namespace seamcheck
