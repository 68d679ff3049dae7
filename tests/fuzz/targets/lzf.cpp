#include "harness/files/lzf.hpp"

#include <vector>

#include "core/error.hpp"
#include "tests/fuzz/targets.hpp"

namespace seamcheck::fuzz {

void lzf(std::string_view input) {
  if (input.size() < 2) throw InvalidInput("no size");
  const std::vector<uint8_t> packed(input.begin() + 2, input.end());
  std::vector<uint8_t> plain(static_cast<uint8_t>(input[0]) * 256 + static_cast<uint8_t>(input[1]));
  if (!files::expand_lzf(packed, plain)) throw InvalidInput("malformed");
  require(plain.size() <= files::kLzfGreatestRatio * packed.size(), "the ratio is bounded");
}

}  // namespace seamcheck::fuzz
