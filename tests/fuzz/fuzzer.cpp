// libFuzzer's entry, for the target that the macro TARGET names.
#include <cctype>
#include <cstring>
#include <random>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "core/text.hpp"
#include "tests/fuzz/targets.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  seamcheck::set_memory_limit(seamcheck::fuzz::kMemoryLimit);
  try {
    seamcheck::fuzz::TARGET({reinterpret_cast<const char*>(data), size});
  } catch (const seamcheck::InvalidInput&) {
    // A refusal is a right answer.
  }
  return 0;
}

extern "C" std::size_t LLVMFuzzerMutate(uint8_t* data, std::size_t size, std::size_t capacity);

// Changed bytes seldom get past the syntax, so half the changes put an edge in place of a number.
extern "C" std::size_t LLVMFuzzerCustomMutator(uint8_t* data, std::size_t size,
                                               std::size_t capacity, unsigned seed) {
  static const std::vector<std::string> edges = seamcheck::split(
      "0 0 0 1 1 2 3 4 8 -1 -2 0.5 -0.0 4096 16777216 1073741824 2147483647 2147483648 4294967296 "
      "9223372036854775807 -9223372036854775808 1e30 1e39 1e308 -1e308 1e-30 1e-320 nan inf null",
      " ");
  std::mt19937 random(seed);
  std::string text(data, data + size);
  std::vector<std::size_t> starts;
  for (std::size_t i = 1; i < size; ++i) {
    if (std::isdigit(data[i]) && std::strchr(" =,:x[", data[i - 1])) starts.push_back(i);
  }
  if (starts.empty() || random() % 2 == 0) return LLVMFuzzerMutate(data, size, capacity);
  const std::size_t start = starts[random() % starts.size()];
  text.replace(start, text.find_first_not_of("0123456789.", start) - start,
               edges[random() % edges.size()]);
  return text.copy(reinterpret_cast<char*>(data), capacity);
}
