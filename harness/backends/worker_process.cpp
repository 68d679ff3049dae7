#include "harness/backends/worker_process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <system_error>
#include <thread>

#include "harness/backends/protocol/protocol.hpp"

namespace seamcheck::backends {
namespace {

constexpr double kExitSeconds = 3;

std::array<FileDescriptor, 2> socket_pair() {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  return {FileDescriptor(ends[0], "make a socket pair"),
          FileDescriptor(ends[1], "make a socket pair")};
}

// One exec, with chosen descriptors and a chosen process group.
class Spawner {
 public:
  explicit Spawner(pid_t group) {
    posix_spawn_file_actions_init(&actions_);
    posix_spawnattr_init(&attributes_);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes_, &none);
    posix_spawnattr_setpgroup(&attributes_, group);
    posix_spawnattr_setflags(&attributes_, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  }
  ~Spawner() {
    posix_spawn_file_actions_destroy(&actions_);
    posix_spawnattr_destroy(&attributes_);
  }
  Spawner(const Spawner&) = delete;
  Spawner& operator=(const Spawner&) = delete;

  // Through a high number, so that placing one descriptor cannot overwrite another's source.
  void place(int source, int target) {
    copies_.emplace_back(fcntl(source, F_DUPFD_CLOEXEC, 10), "pass a descriptor to a worker");
    posix_spawn_file_actions_adddup2(&actions_, copies_.back().get(), target);
  }
  void to_null(int target) {
    posix_spawn_file_actions_addopen(&actions_, target, "/dev/null", O_RDWR, 0);
  }

  pid_t start(std::vector<std::string> argv) {
    std::vector<char*> arguments(argv.size() + 1, nullptr);
    std::transform(argv.begin(), argv.end(), arguments.begin(),
                   [](std::string& word) { return word.data(); });
    // Ranks can outnumber cores, so idle OpenMP threads must sleep.
    std::string passive = "OMP_WAIT_POLICY=passive";
    std::vector<char*> variables;
    for (char** variable = environ; *variable != nullptr; ++variable)
      variables.push_back(*variable);
    if (std::getenv("OMP_WAIT_POLICY") == nullptr) variables.push_back(passive.data());
    variables.push_back(nullptr);

    pid_t child = -1;
    const int error = posix_spawnp(&child, argv.at(0).c_str(), &actions_, &attributes_,
                                   arguments.data(), variables.data());
    if (error != 0)
      throw std::system_error(error, std::generic_category(), "cannot start " + argv[0]);
    return child;
  }

 private:
  posix_spawn_file_actions_t actions_{};
  posix_spawnattr_t attributes_{};
  std::vector<FileDescriptor> copies_;
};

void reap(pid_t child) {
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
}

}  // namespace

WorkerProcess::WorkerProcess(const std::vector<std::string>& argv, const Arena& arena) {
  auto [guard_socket, guard_end] = socket_pair();
  auto [socket, worker_end] = socket_pair();
  guard_socket_ = std::move(guard_socket);
  socket_ = LineSocket(std::move(socket));

  Spawner guard(0);
  guard.place(guard_end.get(), STDIN_FILENO);
  guard.to_null(STDOUT_FILENO);
  guard.to_null(STDERR_FILENO);
  guard_ = guard.start({"/bin/sh", "-c", "trap '' HUP INT TERM; read line; kill -s KILL 0"});
  try {
    Spawner worker(guard_);
    worker.to_null(STDIN_FILENO);
    worker.place(STDERR_FILENO, STDOUT_FILENO);
    worker.place(worker_end.get(), kSocketDescriptor);
    worker.place(arena.descriptor(), kArenaDescriptor);
    worker_ = worker.start(argv);
  } catch (...) {
    kill_group();
    throw;
  }
}

WorkerProcess::~WorkerProcess() { kill_group(); }

void WorkerProcess::kill_group() noexcept {
  kill(-guard_, SIGKILL);
  reap(guard_);
  if (worker_ < 0 || status_) return;
  kill(worker_, SIGKILL);  // It may have left the group.
  reap(worker_);
}

LineSocket::Result WorkerProcess::send(std::string line, Clock::time_point deadline) {
  return socket_.send(std::move(line), deadline);
}

// A dead worker's children may hold its socket open, so silence is not enough to go by.
LineSocket::Result WorkerProcess::receive(std::string& line, Clock::time_point deadline) {
  constexpr double kPollSeconds = 0.2;
  using Result = LineSocket::Result;
  while (true) {
    const Result result = socket_.receive(line, std::min(deadline, seconds_from_now(kPollSeconds)));
    if (result != Result::late) return result;
    if (has_ended()) {
      return socket_.receive(line, Clock::now()) == Result::done ? Result::done : Result::closed;
    }
    if (Clock::now() >= deadline) return socket_.receive(line, deadline);
  }
}

bool WorkerProcess::has_ended() {
  int status = 0;
  if (!status_ && waitpid(worker_, &status, WNOHANG) != 0) status_ = status;
  return status_.has_value();
}

bool WorkerProcess::await_end(double seconds) {
  const Clock::time_point deadline = seconds_from_now(seconds);
  while (!has_ended() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return has_ended();
}

std::string WorkerProcess::describe_end() {
  if (!await_end(kExitSeconds)) return "closed its socket";
  const int status = status_.value_or(0);
  if (!WIFSIGNALED(status)) return fmt::format("exited with status {}", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  return fmt::format("was killed by signal {} ({}){}", signal, strsignal(signal),
                     signal == SIGKILL ? ", perhaps for lack of memory" : "");
}

void WorkerProcess::shut_down() {
  socket_.stop_sending();
  await_end(kExitSeconds);
}

}  // namespace seamcheck::backends
