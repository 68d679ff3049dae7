// Large copies, whose stores bypass the cache. An ordinary store first reads the line that it
// overwrites, which is a third of a copy's traffic. The C library avoids that too, but only for a
// single call that is large, and ours come in rows and in threads' shares.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace seamcheck::optimized::cpu {

// A smaller destination is better left in the cache, for whoever reads it next.
inline int64_t least_streamed_bytes() {
  static const int64_t cache = sysconf(_SC_LEVEL3_CACHE_SIZE);  // Not positive if it is unknown.
  return std::max(cache / 4, int64_t{8} << 20);
}

// The two do not overlap. Other threads may read `to` only after finish_streaming().
inline void copy_streaming(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __SSE2__
  constexpr std::size_t kLine = 64;
  done = std::min(-reinterpret_cast<std::uintptr_t>(to) % kLine, bytes);
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    for (std::size_t i = done; i < done + kLine; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace seamcheck::optimized::cpu
