// Expands LZF, the fast compression that h5py offers. A stream is a series of literal runs and of
// copies from what was already produced.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace seamcheck::files {

// Three bytes stand for at most 264.
inline constexpr std::size_t kLzfGreatestRatio = 88;

// Whether `packed` is well formed and fills `plain` exactly.
inline bool expand_lzf(std::span<const uint8_t> packed, std::span<uint8_t> plain) {
  std::size_t read = 0;
  std::size_t written = 0;
  while (read < packed.size()) {
    const std::size_t control = packed[read++];
    if (control < 32) {
      const std::size_t count = control + 1;
      if (count > packed.size() - read || count > plain.size() - written) return false;
      std::copy_n(&packed[read], count, &plain[written]);
      read += count;
      written += count;
      continue;
    }
    const bool is_long = control >> 5 == 7;
    if (packed.size() - read < (is_long ? 2U : 1U)) return false;
    const std::size_t count = (control >> 5) + (is_long ? packed[read++] : 0) + 2;
    const std::size_t distance = ((control & 31) << 8) + packed[read++] + 1;
    if (distance > written || count > plain.size() - written) return false;
    for (std::size_t i = 0; i < count; ++i, ++written) plain[written] = plain[written - distance];
  }
  return written == plain.size();
}

}  // namespace seamcheck::files
