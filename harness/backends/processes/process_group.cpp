#include "harness/backends/processes/process_group.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "core/error.hpp"
#include "core/module.hpp"
#include "core/text.hpp"
#include "harness/backends/process_modules.hpp"
#include "harness/transport/batch.hpp"

namespace seamcheck::backends {
namespace {

// A rank that hangs keeps its task, and through it all that it uses.
struct Task {
  std::shared_ptr<LoadedBackend> loaded;
  std::shared_ptr<RankBuffers> buffers;
  Request request;
  transport::Handle bytes;
  Outcome outcome;

  void execute(Communicator& communicator, void* stream) {
    check_support(*loaded->backend, request.job, communicator.rank());
    if (!request.order.run) return;
    outcome = run_rank({*loaded->backend, request, *buffers, static_cast<std::byte*>(bytes.get())},
                       communicator, stream);
  }
};

std::unique_ptr<transport::GpuTransport> load_nccl(const LoadedBackend& loaded) {
  if (!loaded.card) {
    throw InvalidInput(fmt::format("NCCL moves CUDA tensors, but the backend is {} on {}",
                                   loaded.info.name, loaded.info.device));
  }
  const auto path = find_own_file("libseamcheck_nccl_transport.so");
  if (!path) throw InvalidInput("Seamcheck was built without NCCL");
  const auto make =
      Module(*path).function<decltype(seamcheck_nccl_transport)>("seamcheck_nccl_transport");
  return std::unique_ptr<transport::GpuTransport>(make(*loaded.card));
}

}  // namespace

ProcessGroup::ProcessGroup(transport::MpiWorld& world, const BackendOptions& options)
    : world_(world) {
  agree_on_backend(options);
  if (gpu_transport_) prepare_nccl();
  ranks_ =
      std::make_unique<transport::ProcessRanks>(world_, loaded_->device(), gpu_transport_.get());
  loaded_->info.max_ranks = world_.size();
  loaded_->info.device +=
      fmt::format("; {} process{} over {}", world_.size(), world_.size() == 1 ? "" : "es",
                  gpu_transport_ ? "NCCL" : "MPI");
}

void ProcessGroup::agree_on_backend(const BackendOptions& options) {
  const Outcome outcome = transport::outcome_of([&] {
    exact_ = wants_exact_allocations();
    loaded_ = std::make_shared<LoadedBackend>(load_backend(options.backend, world_.local_rank()));
    if (normalized(options.transport) == "nccl") gpu_transport_ = load_nccl(*loaded_);
  });
  const std::vector<std::string> failures = world_.all_gather(outcome.message);
  const std::vector<std::string> names = world_.all_gather(loaded_ ? info().name : "");
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (!failures[rank].empty())
      throw InvalidInput(fmt::format("rank {}: {}", rank, failures[rank]));
    if (names[rank] == names[0]) continue;
    throw InvalidInput(fmt::format("rank 0 has the backend {}, but rank {} has {}; choose one",
                                   names[0], rank, names[rank]));
  }
}

// NCCL refuses two ranks on one card, unless it takes them for different machines.
void ProcessGroup::prepare_nccl() {
  const std::vector<std::string> cards = world_.all_gather(loaded_->card->identity());
  if (std::set(cards.begin(), cards.end()).size() == cards.size()) return;
  const auto set_default = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), 0);
  };
  set_default("NCCL_HOSTID", fmt::format("seamcheck-{}", world_.rank()));
  set_default("NCCL_NET", "Socket");
  if (world_.local_size() == world_.size()) set_default("NCCL_SOCKET_IFNAME", "lo");
}

Outcome ProcessGroup::run(const Order& order, const Job& job, std::span<std::byte> arena) {
  if (static_cast<int>(job.ranks.size()) > world_.size()) return too_many_ranks(job, info());
  if (const auto& reason = world_.given_up()) return error_outcome(*reason);
  if (order.run && !fits(job, arena.size())) return error_outcome("the job does not fit its arena");

  const std::string request = encode(order, job);
  for (int peer = 1; peer < world_.size(); ++peer) world_.send(peer, {.body = request});
  for (std::size_t rank = 0; order.run && rank < job.ranks.size(); ++rank) {
    const auto* start = reinterpret_cast<const char*>(arena.data());
    world_.send(static_cast<int>(rank),
                {.body = {start + job.ranks[rank].begin, start + job.ranks[rank].end}});
  }
  const Outcome outcome = execute(request);
  return outcome.kind == Outcome::Kind::ok && order.run ? collect(order, job, arena) : outcome;
}

// An empty request is the signal to stop. If a process is lost, the launcher stops them instead.
void ProcessGroup::shut_down() {
  if (world_.given_up()) return;
  for (int peer = 1; peer < world_.size(); ++peer) world_.send(peer, {});
}

void ProcessGroup::serve() {
  for (std::string request; !(request = world_.await(0).value_or("")).empty();) {
    if (!world_.given_up()) execute(request);
  }
}

// Every process learns the same outcome. If it is `ok`, each rank sends its results to process 0.
Outcome ProcessGroup::execute(const std::string& request) {
  if (!buffers_ || buffers_.use_count() > 1)
    buffers_ = std::make_shared<RankBuffers>(loaded_->device(), exact_);
  const auto task = std::make_shared<Task>(Task{loaded_, buffers_, decode_request(request)});
  const Order& order = task->request.order;
  const int ranks = static_cast<int>(task->request.job.ranks.size());
  const bool has_data = order.run && world_.rank() < ranks;
  std::string bytes;
  if (has_data) {
    bytes = world_.await(0).value_or("");
    task->bytes = transport::host_device().allocate(bytes.size());
    std::memcpy(task->bytes.get(), bytes.data(), bytes.size());
  }
  const auto body = [task](Communicator& all, void* stream) { task->execute(all, stream); };
  Outcome outcome = transport::outcome_of([&] { ranks_->run(ranks, body, order.timeout_seconds); });
  if (has_data && outcome.kind == Outcome::Kind::ok) {
    std::memcpy(bytes.data(), task->bytes.get(), bytes.size());
    world_.send(0, {.body = encode(Reply{task->outcome})});
    world_.send(0, {.body = std::move(bytes)});
  }
  return outcome;
}

Outcome ProcessGroup::collect(const Order& order, const Job& job, std::span<std::byte> arena) {
  const auto deadline = transport::seconds_from_now(order.timeout_seconds + kGraceSeconds);
  std::vector<Outcome> outcomes;
  for (int rank = 0; rank < static_cast<int>(job.ranks.size()); ++rank) {
    const std::optional<std::string> reply = world_.await(rank, deadline);
    const std::optional<std::string> bytes = world_.await(rank, deadline);
    if (!reply || !bytes) {
      const std::string message = transport::no_answer({rank}, order.timeout_seconds);
      world_.give_up(message + " in an earlier case");
      return error_outcome(message);
    }
    outcomes.push_back(decode_reply(*reply).outcome);
    std::memcpy(arena.data() + job.ranks[rank].begin, bytes->data(), bytes->size());
  }
  return merge_outcomes(outcomes);
}

}  // namespace seamcheck::backends
