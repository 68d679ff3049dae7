#include "harness/backends/processes/team.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "core/error.hpp"
#include "core/module.hpp"
#include "core/text.hpp"
#include "harness/backends/process_modules.hpp"
#include "harness/transport/batch.hpp"
#include "harness/transport/ending.hpp"

namespace seamcheck::backends {
namespace {

// A rank that hangs keeps its task, and through it all that it uses.
struct Task {
  std::shared_ptr<LoadedBackend> loaded;
  std::shared_ptr<Stage> stage;
  Request request;
  transport::Handle bytes;
  Outcome outcome;

  void play(Communicator& communicator, void* stream) {
    check_support(*loaded->backend, request.job, communicator.rank());
    if (!request.order.run) return;
    outcome = run_rank({*loaded->backend, request, *stage, static_cast<std::byte*>(bytes.get())},
                       communicator, stream);
  }
};

std::unique_ptr<transport::Carrier> load_nccl(const LoadedBackend& loaded) {
  if (!loaded.card) {
    throw InvalidInput(fmt::format("NCCL moves CUDA tensors, but the backend is {} on {}",
                                   loaded.info.name, loaded.info.device));
  }
  const auto path = find_own_file("libseamcheck_nccl_transport.so");
  if (!path) throw InvalidInput("Seamcheck was built without NCCL");
  const auto make =
      Module(*path).function<decltype(seamcheck_nccl_carrier)>("seamcheck_nccl_carrier");
  return std::unique_ptr<transport::Carrier>(make(*loaded.card));
}

}  // namespace

Team::Team(transport::Mailbox& mailbox, const BackendOptions& options) : mailbox_(mailbox) {
  agree_on_backend(options);
  if (carrier_) prepare_nccl();
  ranks_ = std::make_unique<transport::ProcessRanks>(mailbox_, loaded_->device(), carrier_.get());
  loaded_->info.max_ranks = mailbox_.size();
  loaded_->info.device += fmt::format("; {} process{} over {}", mailbox_.size(),
                                      mailbox_.size() == 1 ? "" : "es", carrier_ ? "NCCL" : "MPI");
}

void Team::agree_on_backend(const BackendOptions& options) {
  const transport::Ending ending = transport::ending_of([&] {
    exact_ = wants_exact_allocations();
    loaded_ = std::make_shared<LoadedBackend>(load_backend(options.backend, mailbox_.local_rank()));
    if (normalized(options.transport) == "nccl") carrier_ = load_nccl(*loaded_);
  });
  const std::vector<std::string> failures = mailbox_.all_gather(ending.reason);
  const std::vector<std::string> names = mailbox_.all_gather(loaded_ ? info().name : "");
  for (int rank = 0; rank < mailbox_.size(); ++rank) {
    if (!failures[rank].empty())
      throw InvalidInput(fmt::format("rank {}: {}", rank, failures[rank]));
    if (names[rank] == names[0]) continue;
    throw InvalidInput(fmt::format("rank 0 has the backend {}, but rank {} has {}; choose one",
                                   names[0], rank, names[rank]));
  }
}

// NCCL refuses two ranks on one card, unless it takes them for different machines.
void Team::prepare_nccl() {
  const std::vector<std::string> cards = mailbox_.all_gather(loaded_->card->identity());
  if (std::set(cards.begin(), cards.end()).size() == cards.size()) return;
  const auto set_default = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), 0);
  };
  set_default("NCCL_HOSTID", fmt::format("seamcheck-{}", mailbox_.rank()));
  set_default("NCCL_NET", "Socket");
  if (mailbox_.local_size() == mailbox_.size()) set_default("NCCL_SOCKET_IFNAME", "lo");
}

Outcome Team::lead(const Order& order, const Job& job, std::span<std::byte> arena) {
  if (static_cast<int>(job.ranks.size()) > mailbox_.size()) return too_many_ranks(job, info());
  if (const auto& reason = mailbox_.given_up()) return error_outcome(*reason);
  if (order.run && !fits(job, arena.size())) return error_outcome("the job does not fit its arena");

  const std::string request = encode(order, job);
  for (int peer = 1; peer < mailbox_.size(); ++peer) mailbox_.send(peer, {.body = request});
  for (std::size_t rank = 0; order.run && rank < job.ranks.size(); ++rank) {
    const auto* start = reinterpret_cast<const char*>(arena.data());
    mailbox_.send(static_cast<int>(rank),
                  {.body = {start + job.ranks[rank].begin, start + job.ranks[rank].end}});
  }
  const Outcome outcome = play(request);
  return outcome.kind == Outcome::Kind::ok && order.run ? collect(order, job, arena) : outcome;
}

// An empty request is the signal to stop. If a process is lost, the launcher stops them instead.
void Team::dismiss() {
  if (mailbox_.given_up()) return;
  for (int peer = 1; peer < mailbox_.size(); ++peer) mailbox_.send(peer, {});
}

void Team::follow() {
  for (std::string request; !(request = mailbox_.await(0).value_or("")).empty();) {
    if (!mailbox_.given_up()) play(request);
  }
}

// Every process learns the same outcome. If it is `ok`, each rank sends its results to process 0.
Outcome Team::play(const std::string& request) {
  if (!stage_ || stage_.use_count() > 1)
    stage_ = std::make_shared<Stage>(loaded_->device(), exact_);
  const auto task = std::make_shared<Task>(Task{loaded_, stage_, decode_request(request)});
  const Order& order = task->request.order;
  const int ranks = static_cast<int>(task->request.job.ranks.size());
  const bool has_data = order.run && mailbox_.rank() < ranks;
  std::string bytes;
  if (has_data) {
    bytes = mailbox_.await(0).value_or("");
    task->bytes = transport::host_device().allocate(bytes.size());
    std::memcpy(task->bytes.get(), bytes.data(), bytes.size());
  }
  Outcome outcome = outcome_of([&] {
    const auto body = [task](Communicator& all, void* stream) { task->play(all, stream); };
    ranks_->run(ranks, body, order.timeout_seconds);
    return Outcome{};
  });
  if (has_data && outcome.kind == Outcome::Kind::ok) {
    std::memcpy(bytes.data(), task->bytes.get(), bytes.size());
    mailbox_.send(0, {.body = encode(Reply{task->outcome})});
    mailbox_.send(0, {.body = std::move(bytes)});
  }
  return outcome;
}

Outcome Team::collect(const Order& order, const Job& job, std::span<std::byte> arena) {
  const auto deadline = transport::seconds_from_now(order.timeout_seconds + kGraceSeconds);
  std::vector<Outcome> outcomes;
  for (int rank = 0; rank < static_cast<int>(job.ranks.size()); ++rank) {
    const std::optional<std::string> reply = mailbox_.await(rank, deadline);
    const std::optional<std::string> bytes = mailbox_.await(rank, deadline);
    if (!reply || !bytes) {
      const std::string message = transport::no_answer({rank}, order.timeout_seconds);
      mailbox_.give_up(message + " in an earlier case");
      return error_outcome(message);
    }
    outcomes.push_back(decode_reply(*reply).outcome);
    std::memcpy(arena.data() + job.ranks[rank].begin, bytes->data(), bytes->size());
  }
  return merge_outcomes(outcomes);
}

}  // namespace seamcheck::backends
