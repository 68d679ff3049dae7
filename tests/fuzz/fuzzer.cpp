// libFuzzer's entry, for the target that the macro TARGET names.
#include "seamcheck/core/error.hpp"
#include "seamcheck/core/problem.hpp"
#include "seamcheck/tests/fuzz/targets.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  seamcheck::set_memory_limit(seamcheck::fuzz::kMemoryLimit);
  try {
    seamcheck::fuzz::TARGET({reinterpret_cast<const char*>(data), size});
  } catch (const seamcheck::InvalidInput&) {
    // A refusal is a right answer.
  }
  return 0;
}
