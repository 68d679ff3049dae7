// The little that ranks need from the place where their tensors live.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace seamcheck::transport {

// Owns memory, a stream or an event. It must not outlive its device.
using Handle = std::unique_ptr<void, std::function<void(void*)>>;

// Streams and events behave as CUDA's do. Any thread may call, once it has called bind_thread().
// Failures throw std::runtime_error.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual bool is_host() const = 0;
  virtual int index() const { return 0; }              // Among the machine's cards.
  virtual int generation() const { return 0; }         // 90 for sm_90.
  virtual std::string identity() const { return {}; }  // Bytes that no other card has.
  virtual void bind_thread() = 0;

  virtual Handle allocate(std::size_t bytes) = 0;  // Aligned to 256, and never null.
  virtual Handle make_stream() = 0;
  virtual Handle make_event() = 0;

  // Either end may be host memory, which must stay as it is until the stream is synchronised.
  virtual void copy(void* to, const void* from, std::size_t bytes, void* stream) = 0;
  virtual void fill(void* to, uint8_t value, std::size_t bytes, void* stream) = 0;

  virtual void record(void* event, void* stream) = 0;
  // Later work on `stream` waits for what the event holds now; it may be recorded again at once.
  virtual void wait(void* event, void* stream) = 0;
  virtual void synchronize(void* stream) = 0;

  // Waits for all streams. False after a fault that only a new process recovers from.
  virtual bool drain() noexcept = 0;
};

// What one rank needs on its device. It is kept from run to run.
struct RankStreams {
  explicit RankStreams(Device& device)
      : compute(device.make_stream()),
        copies(device.make_stream()),
        started(device.make_event()),
        copied(device.make_event()) {}

  Handle compute;
  Handle copies;
  Handle started;  // An event: the batch's buffers are ready.
  Handle copied;   // An event: the copies that this rank queued are done.
};

// From this size on, the host copies on all of the calling thread's OpenMP team.
inline constexpr std::size_t kLeastSharedBytes = std::size_t{4} << 20;

// Does everything at once, and has null streams.
Device& host_device();

// In seamcheck::cuda_device. Takes the card `index`, modulo the number of cards. Throws
// InvalidInput with the reason if none is usable.
std::unique_ptr<Device> open_cuda_device(int index = 0);

}  // namespace seamcheck::transport
