#pragma once

#include <algorithm>
#include <chrono>

namespace seamcheck::transport {

using Clock = std::chrono::steady_clock;

inline Clock::time_point seconds_from_now(double seconds) {
  constexpr double kLongestSeconds = 1e9;  // More would overflow the clock.
  const std::chrono::duration<double> span(std::min(seconds, kLongestSeconds));
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(span);
}

}  // namespace seamcheck::transport
