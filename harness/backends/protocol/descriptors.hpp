// The two things that the judge and a worker share: a socket of lines, and the arena.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "core/files.hpp"
#include "harness/transport/clock.hpp"

namespace seamcheck::backends {

using transport::Clock;
using transport::seconds_from_now;

class LineSocket {
 public:
  enum class Result { done, closed, late };

  LineSocket() = default;
  explicit LineSocket(FileDescriptor socket) : socket_(std::move(socket)) {}

  Result send(std::string line, Clock::time_point deadline = Clock::time_point::max());
  // Keeps a partial line for the next call.
  Result receive(std::string& line, Clock::time_point deadline = Clock::time_point::max());
  void stop_sending();

 private:
  bool await(short events, Clock::time_point deadline) const;

  FileDescriptor socket_;
  std::string unread_;
};

// A shared mapping of a memory file.
class Arena {
 public:
  explicit Arena(FileDescriptor file) : file_(std::move(file)) {}
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  static Arena create();

  int descriptor() const { return file_.get(); }
  std::span<std::byte> bytes() const { return bytes_; }

  // For the owner: resizes the file if it is too small or far too large, and maps it.
  std::span<std::byte> reserve(std::size_t size);
  // For the other side: follows the owner.
  void map(std::size_t size);

 private:
  FileDescriptor file_;
  std::span<std::byte> bytes_;
};

}  // namespace seamcheck::backends
