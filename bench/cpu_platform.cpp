// Wall time on all of OpenMP's threads, which the ranks share.
#include <omp.h>

#include <algorithm>
#include <vector>

#include "bench/platform.hpp"
#include "optimized/cpu/streaming.hpp"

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
  const std::vector<std::byte> from(share * threads, std::byte{1});
  std::vector<std::byte> to(from.size());
  return 2.0 * static_cast<double>(from.size()) / best_seconds([&](int thread) {
           optimized::cpu::copy_streaming(&to[thread * share], &from[thread * share], share);
           optimized::cpu::finish_streaming();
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
    std::vector<double> starts(ranks);
    std::vector<double> ends(ranks);
    const auto on_own_cores = [&](Communicator& communicator, void* stream) {
      omp_set_num_threads(std::max(1, threads_ / ranks));
      starts[communicator.rank()] = omp_get_wtime();
      body(communicator, stream);
      ends[communicator.rank()] = omp_get_wtime();
    };
    ranks_.run(ranks, on_own_cores, {kNoDeadline});
    return {.seconds = std::ranges::max(ends) - std::ranges::min(starts)};
  }

 private:
  int threads_ = omp_get_max_threads();
  transport::ThreadRanks ranks_;
};

}  // namespace

std::unique_ptr<Platform> open_cpu_platform() { return std::make_unique<CpuPlatform>(); }

}  // namespace seamcheck::bench
