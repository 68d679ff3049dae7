// One worker process, which cannot outlive its owner.
//
// The worker shares a new process group with a guard: a shell that blocks on a pipe from us, and
// kills the group when the pipe closes. That holds for Ctrl-C and SIGKILL, for any worker however
// stuck, and for its children. (The kernel's parent-death signal would follow a thread instead.)
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "harness/backends/protocol/descriptors.hpp"

namespace seamcheck::backends {

class WorkerProcess {
 public:
  // Throws std::system_error if the program cannot be started.
  WorkerProcess(const std::vector<std::string>& argv, const Arena& arena);
  ~WorkerProcess();  // Kills the whole group.
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  LineSocket::Result send(std::string line, Clock::time_point deadline);
  LineSocket::Result receive(std::string& line, Clock::time_point deadline);

  // Once the socket has closed: "was killed by signal 11 (Segmentation fault)", or the like.
  std::string describe_end();

  // Gives a sound worker a moment to flush its output and exit.
  void shut_down();

 private:
  bool has_ended();
  bool await_end(double seconds);
  void kill_group() noexcept;

  LineSocket socket_;
  FileDescriptor guard_socket_;
  pid_t guard_ = -1;
  pid_t worker_ = -1;
  std::optional<int> status_;
};

}  // namespace seamcheck::backends
