// Wall time on all of OpenMP's threads, which the ranks share.
#include <omp.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "bench/platform.hpp"

namespace seamcheck::bench {
namespace {

// The fastest of a few rounds in which every thread runs `work`.
template <class Work>
double best_seconds(const Work& work) {
  double best = kNoDeadline;
  for (int round = 0; round < 5; ++round) {
    const double start = omp_get_wtime();
#pragma omp parallel
    work(omp_get_thread_num());
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

double copy_rate(int threads) {
  const std::size_t share = (std::size_t{256} << 20) / threads;
  const std::vector<char> from(share * threads, 1);
  std::vector<char> to(from.size());
  return 2.0 * static_cast<double>(from.size()) / best_seconds([&](int thread) {
           std::memcpy(&to[thread * share], &from[thread * share], share);
         });
}

// Independent chains of multiply-adds in registers, in vectors as wide as the kernels'.
double arithmetic_rate(int threads) {
  constexpr int kLanes = 8;
  constexpr int kChains = 12;
  constexpr int kSteps = 1 << 22;
  using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
  const double seconds = best_seconds([](int thread) {
    Vector chains[kChains];
    for (int i = 0; i < kChains; ++i) chains[i] = Vector{} + static_cast<float>(thread + i);
    for (int step = 0; step < kSteps; ++step) {
      for (Vector& chain : chains) chain = chain * 0.75F + 0.5F;
    }
    [[maybe_unused]] volatile Vector kept;
    for (const Vector& chain : chains) kept = chain;
  });
  return 2.0 * kLanes * kChains * kSteps * threads / seconds;
}

class CpuPlatform final : public Platform {
 public:
  transport::Device& device() override { return transport::host_device(); }
  optimized::Kernels kernels() const override { return optimized::cpu_kernels(); }

  std::map<std::string, std::string> context() const override {
    return {{"cpu_model", transport::host_device().name()},
            {"cpu_threads", std::to_string(threads_)}};
  }

  Ceilings measure_ceilings() override { return {arithmetic_rate(threads_), copy_rate(threads_)}; }

  Timing time(int ranks, const transport::ThreadRanks::Body& body) override {
    const auto on_own_cores = [&](Communicator& communicator, void* stream) {
      omp_set_num_threads(std::max(1, threads_ / ranks));
      body(communicator, stream);
    };
    const double start = omp_get_wtime();
    ranks_.run(ranks, on_own_cores, {kNoDeadline});
    return {.seconds = omp_get_wtime() - start};
  }

 private:
  int threads_ = omp_get_max_threads();
  transport::ThreadRanks ranks_;
};

}  // namespace

std::unique_ptr<Platform> open_cpu_platform() { return std::make_unique<CpuPlatform>(); }

}  // namespace seamcheck::bench
