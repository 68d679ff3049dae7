// A device on the host that does queued work as late as it may, so that a missing wait shows.
#pragma once

#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "harness/transport/device.hpp"

namespace seamcheck {

class LazyDevice final : public transport::Device {
 public:
  std::vector<std::size_t> allocations;

  void launch(void* stream, std::function<void()> kernel) {
    const std::lock_guard lock(mutex_);
    static_cast<Stream*>(stream)->work.push_back(std::move(kernel));
  }

  std::string name() const override { return "lazy"; }
  bool is_host() const override { return false; }
  void bind_thread() override {}
  bool drain() noexcept override { return true; }

  transport::Handle allocate(std::size_t bytes) override {
    const std::lock_guard lock(mutex_);
    allocations.push_back(bytes);
    return transport::host_device().allocate(bytes);
  }
  transport::Handle make_stream() override { return make<Stream>(); }
  transport::Handle make_event() override { return make<Mark>(); }

  void copy(void* to, const void* from, std::size_t bytes, void* stream) override {
    launch(stream, [=] { transport::host_device().copy(to, from, bytes, nullptr); });
  }
  void fill(void* to, uint8_t value, std::size_t bytes, void* stream) override {
    launch(stream, [=] { transport::host_device().fill(to, value, bytes, nullptr); });
  }
  void record(void* event, void* stream) override {
    const std::lock_guard lock(mutex_);
    *static_cast<Mark*>(event) = end_of(stream);
  }
  void wait(void* event, void* stream) override {
    launch(stream, [mark = *static_cast<Mark*>(event)] { reach(mark); });
  }
  void synchronize(void* stream) override {
    const std::lock_guard lock(mutex_);
    reach(end_of(stream));
  }

 private:
  struct Stream {
    std::deque<std::function<void()>> work;
    std::size_t done = 0;
  };
  struct Mark {
    Stream* stream = nullptr;
    std::size_t position = 0;
  };

  template <class T>
  static transport::Handle make() {
    return {new T, [](void* owned) { delete static_cast<T*>(owned); }};
  }
  static Mark end_of(void* stream) {
    return {static_cast<Stream*>(stream), static_cast<Stream*>(stream)->work.size()};
  }
  static void reach(Mark mark) {
    while (mark.stream != nullptr && mark.stream->done < mark.position) {
      mark.stream->work[mark.stream->done++]();
    }
  }

  std::mutex mutex_;
};

}  // namespace seamcheck
