#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "core/error.hpp"
#include "core/plugin_bridge.hpp"
#include "tests/backends/unruly/behaviour.hpp"

namespace seamcheck::unruly {
namespace {

constexpr std::size_t kWorkspaceBytes = 100;

Behaviour behaviour_of(const Call& call) {
  return static_cast<Behaviour>(call.problem.integer("shift"));
}

// What this rank alone does.
Behaviour own_behaviour(const Call& call) {
  return call.rank == call.problem.sharding.ranks() - 1 ? behaviour_of(call) : Behaviour::sound;
}

void misbehave_early(Call& call) {
  auto* workspace = static_cast<char*>(call.workspace);
  switch (own_behaviour(call)) {
    case Behaviour::crash:
      std::raise(SIGSEGV);
      break;
    case Behaviour::freeze:
      std::raise(SIGSTOP);
      break;
    case Behaviour::abort:
      std::abort();
    case Behaviour::exit:
      _exit(7);
    case Behaviour::hang:
      while (true) pause();
    case Behaviour::throw_error:
      throw std::runtime_error("out of \xFF luck");
    case Behaviour::refuse_alone:
      throw InvalidInput("only I object");
    case Behaviour::overrun:
      workspace[kWorkspaceBytes] = 0;
      break;
    case Behaviour::underrun:
      workspace[-1] = 0;
      break;
    case Behaviour::print:
      std::puts(R"({"status": "error", "message": "printed by the backend"})");
      break;
    default:
      break;
  }
}

class Unruly final : public Backend {
 public:
  std::string name() const override { return "unruly"; }
  uint32_t flags() const override {
    return SEAMCHECK_ZERO_PADDING |
           (std::getenv("UNRULY_ON_CUDA") != nullptr ? SEAMCHECK_CUDA_TENSORS : 0);
  }
  std::size_t workspace_bytes(const Call& /*call*/) const override { return kWorkspaceBytes; }

  void check_support(const Call& call) const override {
    if (behaviour_of(call) == Behaviour::unsupported) throw Unsupported("not today");
    if (own_behaviour(call) == Behaviour::unsupported_alone) throw Unsupported("not here");
    if (own_behaviour(call) == Behaviour::crash_in_support) std::raise(SIGSEGV);
  }

  void run(Call& call) const override {
    if (behaviour_of(call) == Behaviour::refuse_all) throw InvalidInput("we all object");
    if (behaviour_of(call) == Behaviour::skip) call.skipped.insert("y");
    misbehave_early(call);
    const Behaviour own = own_behaviour(call);
    if (own == Behaviour::early_return) return;

    const int ranks = call.communicator->size();
    constexpr std::size_t kBytes = kRows * sizeof(int32_t);
    Transfer send{(call.rank + 1) % ranks, call.tensors.at("x").data, kBytes};
    Transfer receive{(call.rank + ranks - 1) % ranks, call.tensors.at("y").data, kBytes};
    if (own == Behaviour::wrong_size) send.bytes -= 4;
    if (behaviour_of(call) == Behaviour::show_workspace) send.data = call.workspace;
    const std::size_t sends = behaviour_of(call) == Behaviour::deadlock ? 0 : 1;
    call.communicator->start({&send, sends}, {&receive, 1}, call.stream);
    if (own != Behaviour::never_wait) call.communicator->wait(call.stream);
  }
};

}  // namespace
}  // namespace seamcheck::unruly

const SeamcheckBackend* seamcheck_backend() {
  const rlimit no_core_files{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  static const seamcheck::ExportedBackend exported(std::make_unique<seamcheck::unruly::Unruly>());
  return exported.table();
}
