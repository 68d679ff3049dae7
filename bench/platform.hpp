// A device, its kernels and its clock.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "harness/transport/thread_ranks.hpp"
#include "optimized/kernels.hpp"

namespace seamcheck::bench {

// The best rates that the device was seen to reach. One that could not be measured is 0.
struct Ceilings {
  double flops_per_second = 0;
  double bytes_per_second = 0;  // Of a copy, counting reads and writes.
};

struct Timing {
  double seconds = 0;
  double host_seconds = 0;  // Spent planning and queueing, where the device works apart.
};

class Platform {
 public:
  virtual ~Platform() = default;

  virtual transport::Device& device() = 0;
  virtual optimized::Kernels kernels() const = 0;
  virtual std::map<std::string, std::string> context() const = 0;
  virtual Ceilings measure_ceilings() = 0;

  // Runs `body` on each rank: the time from their common start until the last has finished.
  virtual Timing time(int ranks, const transport::ThreadRanks::Body& body) = 0;
};

// A benchmark may take any time.
inline constexpr double kNoDeadline = 1e8;

std::unique_ptr<Platform> open_cpu_platform();
// Throws InvalidInput, with the reason, if no card is usable.
std::unique_ptr<Platform> open_cuda_platform();

}  // namespace seamcheck::bench
