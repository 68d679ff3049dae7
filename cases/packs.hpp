// The lengths of the matrix: where tiles, chunks and ranks end, and one token either side.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "cases/matrix.hpp"
#include "cases/random.hpp"

namespace seamcheck::cases {

std::vector<int> cp_sizes(Tier tier);
std::vector<int64_t> seam_lengths(Tier tier);

// The kinds of pack that PackMaker knows, the likelier ones repeated.
std::vector<std::string> pack_kinds();

// Deals out the seam lengths, the least used first, so that all of them come up.
class PackMaker {
 public:
  PackMaker(Tier tier, Dice dice);

  // Real lengths with about `budget` tokens at most.
  std::vector<int64_t> make(std::string_view kind, int64_t budget);
  int64_t next_length(int64_t at_most);

 private:
  std::map<int64_t, int> uses_;
  Dice dice_;
};

// The ways to pad that pad_layout() knows.
std::vector<std::string> padding_styles();
Layout pad_layout(Format format, const std::vector<int64_t>& lengths, const Sharding& sharding,
                  std::string_view style, Dice& dice);

}  // namespace seamcheck::cases
