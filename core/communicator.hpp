#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>

namespace seamcheck {

struct Transfer {
  int peer = 0;
  void* data = nullptr;
  std::size_t bytes = 0;
};

// A peer failed, sent another size or missed the deadline. The message names it.
class CommunicationError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The one primitive that collectives build on. One batch is in flight at a time. Transfers between
// two ranks match in order and size; one of 0 bytes counts too. A rank may send to itself.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Starts after the work queued on `stream`. The buffers are in use until wait() returns.
  virtual void start(std::span<const Transfer> sends, std::span<const Transfer> receives,
                     void* stream) = 0;
  // Work queued on `stream` afterwards sees the received data, and may overwrite what was sent.
  virtual void wait(void* stream) = 0;
};

}  // namespace seamcheck
