#include <algorithm>
#include <cstring>
#include <fstream>
#include <new>

#include "harness/transport/device.hpp"
#include "optimized/cpu/streaming.hpp"

namespace seamcheck::transport {
namespace {

class HostDevice final : public Device {
 public:
  std::string name() const override {
    std::ifstream file("/proc/cpuinfo");
    for (std::string line; std::getline(file, line);) {
      const std::size_t colon = line.find(": ");
      if (line.starts_with("model name") && colon != std::string::npos) {
        return line.substr(colon + 2);
      }
    }
    return "unknown";  // Benchmark histories are keyed by this text.
  }
  bool is_host() const override { return true; }
  void bind_thread() override {}

  Handle allocate(std::size_t bytes) override {
    static constexpr std::align_val_t kAlignment{256};
    return {::operator new(bytes, kAlignment),
            [](void* memory) { ::operator delete(memory, kAlignment); }};
  }
  Handle make_stream() override { return {}; }
  Handle make_event() override { return {}; }

  void copy(void* to, const void* from, std::size_t bytes, void* /*stream*/) override {
    constexpr std::size_t kShare = std::size_t{256} << 10;
    if (bytes < kLeastSharedBytes) {
      if (bytes > 0) std::memcpy(to, from, bytes);
      return;
    }
    const bool streams = static_cast<int64_t>(bytes) >= optimized::cpu::least_streamed_bytes();
#pragma omp parallel for
    for (std::size_t first = 0; first < bytes; first += kShare) {
      std::byte* target = static_cast<std::byte*>(to) + first;
      const std::byte* source = static_cast<const std::byte*>(from) + first;
      const std::size_t size = std::min(kShare, bytes - first);
      if (streams) {
        optimized::cpu::copy_streaming(target, source, size);
        optimized::cpu::finish_streaming();
      } else {
        std::memcpy(target, source, size);
      }
    }
  }
  void fill(void* to, uint8_t value, std::size_t bytes, void* /*stream*/) override {
    if (bytes > 0) std::memset(to, value, bytes);
  }

  void record(void* /*event*/, void* /*stream*/) override {}
  void wait(void* /*event*/, void* /*stream*/) override {}
  void synchronize(void* /*stream*/) override {}
  bool drain() noexcept override { return true; }
};

}  // namespace

Device& host_device() {
  static HostDevice device;
  return device;
}

}  // namespace seamcheck::transport
