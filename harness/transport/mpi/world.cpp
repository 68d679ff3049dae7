#include "harness/transport/mpi/world.hpp"

#include <fmt/core.h>
#include <mpi.h>

#include <array>
#include <cstdlib>
#include <deque>
#include <list>
#include <thread>
#include <utility>

#include "core/error.hpp"

namespace seamcheck::transport {
namespace {

using namespace std::chrono_literals;

// MPI counts in ints, so a long message goes in parts. The last one's tag is the message's kind.
constexpr std::size_t kPartBytes = std::size_t{64} << 20;
constexpr int kMoreFollows = 100;

struct Part {
  int tag = 0;
  std::string bytes;
  MPI_Request request = MPI_REQUEST_NULL;

  bool is_done() {
    int done = 0;
    MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    return done != 0;
  }
};

struct ReceiveQueue {
  std::list<Part> arriving;
  std::string unfinished;
  std::deque<Message> messages;

  // In order, since a short part can overtake a long one.
  bool collect() {
    bool collected = false;
    for (; !arriving.empty() && arriving.front().is_done(); arriving.pop_front()) {
      collected = true;
      Part& part = arriving.front();
      unfinished = unfinished.empty() ? std::move(part.bytes) : std::move(unfinished) + part.bytes;
      if (part.tag == kMoreFollows) continue;
      messages.push_back({static_cast<Message::Kind>(part.tag), std::exchange(unfinished, {})});
    }
    return collected;
  }
};

// As "PMI_SIZE=4", if a launcher says that it started several processes. MPI's own launchers come
// first, since they pass on the variables of a Slurm step that they run in.
std::string launcher_size() {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* count = std::getenv(name);
    if (count != nullptr) return std::atoi(count) > 1 ? fmt::format("{}={}", name, count) : "";
  }
  return "";
}

// Under a launcher that MPI does not understand, each process takes itself for the whole job.
[[noreturn]] void refuse_launcher(const std::string& launched) {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> library{};
  int length = 0;
  MPI_Get_library_version(library.data(), &length);
  const std::string_view version = library.data();
  throw InvalidInput(fmt::format(
      "the launcher started several processes ({}), but MPI_COMM_WORLD has only one, so the "
      "launcher belongs to another MPI than Seamcheck's ({}). Use that MPI's mpiexec or the "
      "matching "
      "srun --mpi, or build Seamcheck with the launcher's MPI",
      launched, version.substr(0, version.find_first_of(",\n"))));
}

}  // namespace

struct MpiWorld::State {
  bool owns_mpi = false;
  MPI_Comm comm = MPI_COMM_NULL;  // Any error on it ends the job.
  int rank = 0, size = 0, local_rank = 0, local_size = 0;
  std::list<Part> outgoing;
  std::vector<ReceiveQueue> receive_queues;
  Clock::time_point last_activity = Clock::now();
  std::optional<std::string> given_up;

  void post(int peer, int tag, std::string bytes) {
    Part& part = outgoing.emplace_back(Part{tag, std::move(bytes)});
    MPI_Isend(part.bytes.data(), static_cast<int>(part.bytes.size()), MPI_BYTE, peer, tag, comm,
              &part.request);
  }  // NOLINT(clang-analyzer-optin.mpi.MPI-Checker): progress() tests the request.

  bool accept() {
    int found = 0;
    MPI_Message probed = MPI_MESSAGE_NULL;
    MPI_Status status;
    MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &found, &probed, &status);
    if (found == 0) return false;
    int count = 0;
    MPI_Get_count(&status, MPI_BYTE, &count);
    Part& part = receive_queues[status.MPI_SOURCE].arriving.emplace_back(
        Part{status.MPI_TAG, std::string(count, '\0')});
    MPI_Imrecv(part.bytes.data(), count, MPI_BYTE, &probed, &part.request);
    return true;
  }
};

MpiWorld::MpiWorld() : state_(std::make_unique<State>()) {
  State& state = *state_;
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (ended != 0) throw InvalidInput("MPI can be started only once in a process");
  state.owns_mpi = started == 0;
  const std::string launched = launcher_size();
  int level = 0;
  if (state.owns_mpi) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_SERIALIZED) throw InvalidInput("MPI must offer MPI_THREAD_SERIALIZED");

  MPI_Comm_size(MPI_COMM_WORLD, &state.size);
  if (state.size == 1 && !launched.empty()) {
    if (state.owns_mpi) MPI_Finalize();
    refuse_launcher(launched);
  }

  MPI_Comm_dup(MPI_COMM_WORLD, &state.comm);
  MPI_Comm_set_errhandler(state.comm, MPI_ERRORS_ARE_FATAL);
  MPI_Comm_rank(state.comm, &state.rank);
  MPI_Comm machine = MPI_COMM_NULL;
  MPI_Comm_split_type(state.comm, MPI_COMM_TYPE_SHARED, state.rank, MPI_INFO_NULL, &machine);
  MPI_Comm_rank(machine, &state.local_rank);
  MPI_Comm_size(machine, &state.local_size);
  MPI_Comm_free(&machine);
  state.receive_queues.resize(state.size);
}

// Finalizing MPI waits for every process. Without it, the launcher ends the job when this one
// exits.
MpiWorld::~MpiWorld() {
  if (state_->given_up) {
    [[maybe_unused]] static const State* still_in_flight = nullptr;  // MPI may yet touch it.
    still_in_flight = state_.release();
    return;
  }
  while (!has_sent_all()) std::this_thread::sleep_for(progress());
  MPI_Comm_free(&state_->comm);
  if (state_->owns_mpi) MPI_Finalize();
}

int MpiWorld::rank() const { return state_->rank; }
int MpiWorld::size() const { return state_->size; }
int MpiWorld::local_rank() const { return state_->local_rank; }
int MpiWorld::local_size() const { return state_->local_size; }

bool MpiWorld::has_sent_all() const { return state_->outgoing.empty(); }

void MpiWorld::give_up(const std::string& reason) { state_->given_up = reason; }
const std::optional<std::string>& MpiWorld::given_up() const { return state_->given_up; }

void MpiWorld::send(int peer, Message message) {
  state_->last_activity = Clock::now();
  if (peer == rank()) {
    state_->receive_queues[peer].messages.push_back(std::move(message));
    return;
  }
  std::size_t sent = 0;
  for (; message.body.size() - sent > kPartBytes; sent += kPartBytes) {
    state_->post(peer, kMoreFollows, message.body.substr(sent, kPartBytes));
  }
  state_->post(peer, static_cast<int>(message.kind),
               sent == 0 ? std::move(message.body) : message.body.substr(sent));
}

std::optional<Message> MpiWorld::take(int peer) {
  std::deque<Message>& messages = state_->receive_queues[peer].messages;
  if (messages.empty()) return std::nullopt;
  Message message = std::move(messages.front());
  messages.pop_front();
  return message;
}

Clock::duration MpiWorld::progress() {
  State& state = *state_;
  bool moved = false;
  // A probe that finds nothing still pulls messages in, so only two misses in a row are sure.
  for (int misses = 0; misses < 2;) {
    misses = state.accept() ? 0 : misses + 1;
    moved |= misses == 0;
  }
  state.outgoing.remove_if([](Part& part) { return part.is_done(); });
  bool in_flight = !state.outgoing.empty();
  for (ReceiveQueue& queue : state.receive_queues) {
    moved |= queue.collect();
    in_flight |= !queue.arriving.empty();
  }
  if (moved) {
    state.last_activity = Clock::now();
    return {};
  }
  // A sleep of a fraction of the wait so far delays a message by only that fraction.
  const Clock::duration longest = in_flight ? 200us : 2000us;
  return std::clamp<Clock::duration>((Clock::now() - state.last_activity) / 8, 20us, longest);
}

std::optional<std::string> MpiWorld::await(int peer, Clock::time_point deadline) {
  while (true) {
    const Clock::duration pause = progress();
    while (std::optional<Message> message = take(peer)) {
      if (message->kind == Message::Kind::plain) return std::move(message->body);
    }
    if (Clock::now() > deadline) return std::nullopt;
    std::this_thread::sleep_for(pause);
  }
}

std::vector<std::string> MpiWorld::all_gather(const std::string& own) {
  for (int peer = 0; peer < size(); ++peer) send(peer, {.body = own});
  std::vector<std::string> all(size());
  for (int peer = 0; peer < size(); ++peer) all[peer] = await(peer).value_or("");
  return all;
}

}  // namespace seamcheck::transport
