// The two things that the judge and a worker share: a socket of lines, and the arena.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "harness/transport/clock.hpp"

namespace seamcheck::backends {

class Descriptor {
 public:
  Descriptor() = default;
  // Takes a system call's result. If that is -1, throws std::system_error naming `action`.
  Descriptor(int number, const char* action);
  ~Descriptor();
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  int get() const { return number_; }

 private:
  int number_ = -1;
};

using transport::Clock;
using transport::seconds_from_now;

class LineSocket {
 public:
  enum class Result { done, closed, late };

  LineSocket() = default;
  explicit LineSocket(Descriptor socket) : socket_(std::move(socket)) {}

  Result send(std::string line, Clock::time_point deadline = Clock::time_point::max());
  // Keeps a partial line for the next call.
  Result receive(std::string& line, Clock::time_point deadline = Clock::time_point::max());
  void stop_sending();

 private:
  bool await(short events, Clock::time_point deadline) const;

  Descriptor socket_;
  std::string unread_;
};

// A shared mapping of a memory file.
class Arena {
 public:
  explicit Arena(Descriptor file) : file_(std::move(file)) {}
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
  Descriptor file_;
  std::span<std::byte> bytes_;
};

}  // namespace seamcheck::backends
