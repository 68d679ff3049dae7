#include "cases/packs.hpp"

#include <algorithm>
#include <numeric>
#include <set>

namespace seamcheck::cases {
namespace {

// Zigzag needs no padding for a multiple of this, at any cp size of the matrix.
constexpr int64_t kEvenLength = 48;

bool is_prime(int64_t n) {
  for (int64_t factor = 2; factor * factor <= n; ++factor) {
    if (n % factor == 0) return false;
  }
  return n > 1;
}

}  // namespace

std::vector<int> cp_sizes(Tier tier) {
  if (tier == Tier::full) return {1, 2, 3, 4, 6, 8};
  return {1, 2, 3, 4, 8};
}

std::vector<int64_t> seam_lengths(Tier tier) {
  std::vector<int64_t> seams = {16, 32, 64, 128};  // The tiles and chunks of common kernels.
  if (tier != Tier::smoke) seams.insert(seams.end(), {96, 192, 256, 512});
  if (tier == Tier::full) seams.insert(seams.end(), {80, 112, 160, 176, 320, 384, 768, 1024});
  for (const int cp : cp_sizes(tier)) seams.insert(seams.end(), {2 * cp, 4 * cp, 6 * cp});

  std::set<int64_t> lengths = {0, 1, 2, 3};
  for (const int64_t seam : seams) {
    int64_t prime = seam + seam / 4;
    while (!is_prime(prime)) ++prime;
    lengths.insert({seam - 1, seam, seam + 1, prime});
  }
  return {lengths.begin(), lengths.end()};
}

std::vector<std::string> pack_kinds() {
  return {"single", "single", "ragged", "ragged", "ragged", "empties", "tiny", "many", "even"};
}

PackMaker::PackMaker(Tier tier, Dice dice) : dice_(dice) {
  for (const int64_t length : seam_lengths(tier)) uses_[length] = 0;
}

int64_t PackMaker::next_length(int64_t at_most) {
  std::vector<int64_t> rarest;
  for (const auto& [length, uses] : uses_) {
    if (length > at_most && !rarest.empty()) break;
    if (!rarest.empty() && uses < uses_[rarest[0]]) rarest.clear();
    if (rarest.empty() || uses == uses_[rarest[0]]) rarest.push_back(length);
  }
  const int64_t length = rarest[dice_.below(std::ssize(rarest))];
  ++uses_[length];
  return length;
}

std::vector<int64_t> PackMaker::make(std::string_view kind, int64_t budget) {
  std::vector<int64_t> lengths;
  if (kind == "single") return {next_length(budget)};
  if (kind == "even") {
    const int64_t count = 1 + dice_.below(budget < 3 * kEvenLength ? 1 : 3);
    const int64_t multiples = std::clamp<int64_t>(budget / count / kEvenLength, 1, 4);
    lengths.assign(count, kEvenLength * (1 + dice_.below(multiples)));
    return lengths;
  }
  if (kind == "tiny" || kind == "many") {
    lengths.resize(kind == "tiny" ? 1 + dice_.below(6) : std::clamp<int64_t>(budget / 3, 12, 260));
    for (int64_t& length : lengths) length = dice_.below(kind == "tiny" ? 4 : 7);
    return lengths;
  }
  for (int64_t count = 2 + dice_.below(3); count > 0; --count) {
    const int64_t length = next_length(std::max<int64_t>(budget, 9));
    lengths.insert(lengths.begin() + dice_.below(std::ssize(lengths) + 1), length);
    budget -= length;
  }
  if (kind == "empties") {
    for (int i = 0; i < 2; ++i) {
      lengths.insert(lengths.begin() + dice_.below(std::ssize(lengths) + 1), 0);
    }
  }
  return lengths;
}

std::vector<std::string> padding_styles() {
  return {"least", "least", "least", "surplus", "tiles", "tail"};
}

Layout pad_layout(Format format, const std::vector<int64_t>& lengths, const Sharding& sharding,
                  std::string_view style, Dice& dice) {
  std::vector<int64_t> wanted = lengths;
  for (int64_t& length : wanted) {
    if (style == "surplus") length += dice.below(2 * sharding.length_multiple() + 3);
    if (style == "tiles") length = (length / 64 + 1) * 64;
  }
  Layout layout = padded_layout(format, wanted, sharding);
  layout.lengths = lengths;
  if (style == "tail") {
    layout.tail =
        std::lcm<int64_t>(sharding.length_multiple(), sharding.ranks()) * (1 + dice.below(3));
  }
  return layout;
}

}  // namespace seamcheck::cases
