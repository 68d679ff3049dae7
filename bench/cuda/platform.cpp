// Event times from a cold L2. The flush is repeated for as long as the host last took to queue the
// work, so that the card finds its kernels waiting, as it does in a training step.
#include "bench/platform.hpp"

#include <cuda_runtime_api.h>
#include <fmt/core.h>
#ifdef SEAMCHECK_BENCH_CUBLAS
#include <cublas_v2.h>
#endif

#include <algorithm>
#include <chrono>
#include <fstream>
#include <random>
#include <vector>

namespace seamcheck::bench {
namespace {

using transport::Handle;

constexpr std::size_t kFlushBytes = std::size_t{256} << 20;
constexpr double kFlushSeconds = 50e-6;  // At least, on cards up to 5 TB/s.
constexpr double kLongestLeadSeconds = 0.02;

std::string driver_version() {
  std::ifstream report("/proc/driver/nvidia/version");
  for (std::string word; report >> word;) {
    if (word[0] >= '0' && word[0] <= '9' && word.find('.') != std::string::npos) return word;
  }
  int version = 0;
  cudaDriverGetVersion(&version);
  return fmt::format("for CUDA {}.{}", version / 1000, version % 1000 / 10);
}

double seconds_between(const Handle& start, const Handle& end) {
  float milliseconds = 0;
  const cudaError_t status = cudaEventElapsedTime(
      &milliseconds, static_cast<cudaEvent_t>(start.get()), static_cast<cudaEvent_t>(end.get()));
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  return milliseconds * 1e-3;
}

// The device's own events keep no time.
Handle timing_event() {
  cudaEvent_t event = nullptr;
  if (const cudaError_t status = cudaEventCreate(&event); status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
  return {event, [](void* owned) { cudaEventDestroy(static_cast<cudaEvent_t>(owned)); }};
}

class CudaPlatform final : public Platform {
 public:
  transport::Device& device() override { return *device_; }
  optimized::Kernels kernels() const override { return optimized::cuda_kernels(); }

  std::map<std::string, std::string> context() const override {
    return {{"card", device_->name()}, {"driver", driver_version()}};
  }

  Ceilings measure_ceilings() override { return {product_rate(), copy_rate()}; }

  Timing time(int ranks, const transport::ThreadRanks::Body& body) override {
    while (std::ssize(ends_) < ranks) ends_.push_back(timing_event());
    for (int flush = 0; flush * kFlushSeconds < lead_seconds_; ++flush) {
      device_->fill(flush_.get(), 0, kFlushBytes, stream_.get());
    }
    device_->record(start_.get(), stream_.get());
    std::vector<std::chrono::duration<double>> queueing(ranks);
    const auto host_start = std::chrono::steady_clock::now();
    const auto between_events = [&](Communicator& communicator, void* stream) {
      device_->wait(start_.get(), stream);
      body(communicator, stream);
      device_->record(ends_[communicator.rank()].get(), stream);
      queueing[communicator.rank()] = std::chrono::steady_clock::now() - host_start;
    };
    ranks_.run(ranks, between_events, {kNoDeadline});
    Timing timing{.host_seconds = std::ranges::max(queueing).count()};
    for (int rank = 0; rank < ranks; ++rank) {
      timing.seconds = std::max(timing.seconds, seconds_between(start_, ends_[rank]));
    }
    lead_seconds_ = std::min(8 * kFlushSeconds + 1.5 * timing.host_seconds, kLongestLeadSeconds);
    return timing;
  }

 private:
  double best_seconds(const std::function<void(void* stream)>& work) {
    double best = kNoDeadline;
    for (int round = 0; round < 8; ++round) {
      best = std::min(best, time(1, [&](Communicator&, void* stream) { work(stream); }).seconds);
    }
    return best;
  }

  double copy_rate() {
    constexpr std::size_t kBytes = std::size_t{1} << 30;
    const Handle from = device_->allocate(kBytes);
    const Handle to = device_->allocate(kBytes);
    return 2.0 * kBytes /
           best_seconds([&](void* stream) { device_->copy(to.get(), from.get(), kBytes, stream); });
  }

  // Of a large bf16 product, on random data: zeros draw less power and run faster.
  double product_rate() {
#ifdef SEAMCHECK_BENCH_CUBLAS
    constexpr int kSide = 8192;
    std::vector<uint16_t> values(std::size_t{kSide} * kSide);
    std::minstd_rand generator;
    for (uint16_t& bits : values) bits = 0x3F00 | (generator() & 0x80FF);
    const std::size_t bytes = values.size() * sizeof(uint16_t);
    const Handle a = device_->allocate(bytes);
    const Handle product = device_->allocate(bytes);
    device_->copy(a.get(), values.data(), bytes, stream_.get());
    cublasHandle_t blas = nullptr;
    if (cublasCreate(&blas) != CUBLAS_STATUS_SUCCESS) return 0;
    const Handle owner(blas, [blas](void*) { cublasDestroy(blas); });
    bool failed = false;
    const double seconds = best_seconds([&](void* stream) {
      const float one = 1;
      const float zero = 0;
      cublasSetStream(blas, static_cast<cudaStream_t>(stream));
      failed |= cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, kSide, kSide, kSide, &one, a.get(),
                             CUDA_R_16BF, kSide, a.get(), CUDA_R_16BF, kSide, &zero, product.get(),
                             CUDA_R_16BF, kSide, CUBLAS_COMPUTE_32F,
                             CUBLAS_GEMM_DEFAULT) != CUBLAS_STATUS_SUCCESS;
    });
    return failed ? 0 : 2.0 * kSide * kSide * kSide / seconds;
#else
    return 0;
#endif
  }

  std::unique_ptr<transport::Device> device_ = transport::open_cuda_device();
  Handle flush_ = device_->allocate(kFlushBytes);
  Handle stream_ = device_->make_stream();
  Handle start_ = timing_event();
  std::vector<Handle> ends_;
  transport::ThreadRanks ranks_{*device_};
  double lead_seconds_ = kFlushSeconds;
};

}  // namespace

std::unique_ptr<Platform> open_cuda_platform() { return std::make_unique<CudaPlatform>(); }

}  // namespace seamcheck::bench
