// Our own parsers, each as a function of any bytes. A target returns if it accepts its input and
// throws InvalidInput if it refuses it. Any other ending is a bug.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace seamcheck::fuzz {

void descriptor(std::string_view input);
// What HDF5 would hand over, as lines of text: see targets/case_file.cpp.
void case_file(std::string_view input);
// Two bytes of size, and then the stream.
void lzf(std::string_view input);
void benchmark(std::string_view input);
void history(std::string_view input);

// Set by whoever calls a target, so that a case that is accepted is also quick to evaluate.
inline constexpr int64_t kMemoryLimit = 1 << 14;

inline void require(bool holds, const std::string& promise) {
  if (!holds) throw std::logic_error("not true: " + promise);
}

}  // namespace seamcheck::fuzz
