#include "harness/backends/protocol/descriptors.hpp"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace seamcheck::backends {
namespace {

bool should_retry() { return errno == EINTR || errno == EAGAIN; }

}  // namespace

// Looks once more after the deadline, since this process may have been stopped meanwhile.
bool LineSocket::await(short events, Clock::time_point deadline) const {
  constexpr int64_t kLongestPoll = 60'000;
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    pollfd watched{socket_.get(), events, 0};
    const int ready = poll(&watched, 1, std::clamp<int64_t>(left.count(), 0, kLongestPoll));
    if (ready > 0) return true;
    if (ready < 0 && !should_retry()) throw_system_error("wait for the worker's socket");
    if (ready == 0 && left.count() <= 0) return false;
  }
}

LineSocket::Result LineSocket::send(std::string line, Clock::time_point deadline) {
  line += '\n';
  for (std::size_t sent = 0; sent < line.size();) {
    const ssize_t count =
        ::send(socket_.get(), line.data() + sent, line.size() - sent, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (count >= 0) {
      sent += count;
    } else if (!should_retry()) {
      return Result::closed;
    } else if (!await(POLLOUT, deadline)) {
      return Result::late;
    }
  }
  return Result::done;
}

LineSocket::Result LineSocket::receive(std::string& line, Clock::time_point deadline) {
  std::size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    if (!await(POLLIN, deadline)) return Result::late;
    std::array<char, 1 << 16> chunk;
    const ssize_t count = recv(socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
    if (count < 0 && should_retry()) continue;
    if (count <= 0) return Result::closed;
    unread_.append(chunk.data(), count);
    end = unread_.find('\n', unread_.size() - count);
  }
  line.assign(unread_, 0, end);
  unread_.erase(0, end + 1);
  return Result::done;
}

void LineSocket::stop_sending() { shutdown(socket_.get(), SHUT_WR); }

Arena::~Arena() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Arena Arena::create() {
  return Arena(FileDescriptor(memfd_create("seamcheck-arena", MFD_CLOEXEC), "make the arena"));
}

std::span<std::byte> Arena::reserve(std::size_t size) {
  // Pages cost nothing until they are touched, and keeping them saves faulting them in again.
  constexpr std::size_t kStep = std::size_t{64} << 20;
  const std::size_t wanted = (size / kStep + 1) * kStep;
  if (wanted > bytes_.size() || 4 * wanted < bytes_.size()) {
    if (ftruncate(file_.get(), static_cast<off_t>(wanted)) != 0) {
      throw_system_error("resize the arena");
    }
    map(wanted);
  }
  return bytes_.first(size);
}

void Arena::map(std::size_t size) {
  if (size == bytes_.size()) return;
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
  bytes_ = {};
  if (size == 0) return;
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (address == MAP_FAILED) throw_system_error("map the arena");
  bytes_ = {static_cast<std::byte*>(address), size};
}

}  // namespace seamcheck::backends
