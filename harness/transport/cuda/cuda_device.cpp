#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "core/error.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::transport {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error(
      fmt::format("CUDA error while {}: {}", action, cudaGetErrorString(status)));
}

cudaStream_t as_stream(void* stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t as_event(void* event) { return static_cast<cudaEvent_t>(event); }

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index) : index_(index) {
    check(cudaSetDevice(index_), "opening the card");
    // Ranks can outnumber cores. This is only a preference, so it may fail.
    if (cudaSetDeviceFlags(cudaDeviceScheduleYield) != cudaSuccess) cudaGetLastError();
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index_), "describing the card");
    name_ = properties.name;
    identity_.assign(properties.uuid.bytes, sizeof properties.uuid.bytes);
    generation_ = properties.major * 10 + properties.minor;
  }

  std::string name() const override { return name_; }
  bool is_host() const override { return false; }
  int index() const override { return index_; }
  int generation() const override { return generation_; }
  std::string identity() const override { return identity_; }
  void bind_thread() override { check(cudaSetDevice(index_), "choosing the card"); }

  Handle allocate(std::size_t bytes) override {
    void* memory = nullptr;
    check(cudaMalloc(&memory, std::max<std::size_t>(bytes, 1)), "allocating");
    return {memory, [](void* owned) { cudaFree(owned); }};
  }

  Handle make_stream() override {
    cudaStream_t stream = nullptr;
    // A blocking stream, so that a plug-in that launches on the default one is still ordered.
    check(cudaStreamCreate(&stream), "making a stream");
    return {stream, [](void* owned) { cudaStreamDestroy(as_stream(owned)); }};
  }

  Handle make_event() override {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
    return {event, [](void* owned) { cudaEventDestroy(as_event(owned)); }};
  }

  void copy(void* to, const void* from, std::size_t bytes, void* stream) override {
    if (bytes == 0) return;
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)), "copying");
  }

  void fill(void* to, uint8_t value, std::size_t bytes, void* stream) override {
    if (bytes == 0) return;
    check(cudaMemsetAsync(to, value, bytes, as_stream(stream)), "filling");
  }

  void record(void* event, void* stream) override {
    check(cudaEventRecord(as_event(event), as_stream(stream)), "recording an event");
  }

  void wait(void* event, void* stream) override {
    check(cudaStreamWaitEvent(as_stream(stream), as_event(event), 0), "waiting for an event");
  }

  void synchronize(void* stream) override {
    check(cudaStreamSynchronize(as_stream(stream)), "running queued work");
    check(cudaGetLastError(), "launching a kernel");
  }

  bool drain() noexcept override { return cudaDeviceSynchronize() == cudaSuccess; }

 private:
  int index_;
  int generation_ = 0;
  std::string name_;
  std::string identity_;
};

}  // namespace

std::unique_ptr<Device> open_cuda_device(int index) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    throw InvalidInput("no NVIDIA driver was found");
  }
  try {
    int count = 0;
    check(cudaGetDeviceCount(&count), "looking for a card");
    if (count == 0) throw InvalidInput("no CUDA card was found");
    return std::make_unique<CudaDevice>(index % count);
  } catch (const std::runtime_error& error) {
    throw InvalidInput(error.what());
  }
}

}  // namespace seamcheck::transport
