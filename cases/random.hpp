// A counter-based generator. It uses integer arithmetic and exact scaling alone, so its values are
// the same with every compiler, library and processor.
#pragma once

#include <cstdint>
#include <string_view>

namespace seamcheck::cases {

// A point in a tree of keys: random[a][b] depends on the seed, a and b alone.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(mix(seed)) {}

  Random operator[](int64_t key) const { return Random(state_ + kStride * (key + 1)); }
  Random named(std::string_view name) const {
    Random child = *this;
    for (const char letter : name) child = child[letter];
    return child;
  }

  uint64_t bits() const { return state_; }
  int64_t below(int64_t bound) const { return static_cast<int64_t>(state_ % bound); }
  double uniform() const { return static_cast<double>(state_ >> 11) * 0x1p-53; }

  // The sum of four uniform values, scaled to mean 0 and variance 1.
  double normal() const {
    const auto sum = static_cast<int32_t>((state_ & 0xFFFF) + (state_ >> 16 & 0xFFFF) +
                                          (state_ >> 32 & 0xFFFF) + (state_ >> 48));
    return (sum - 2 * 0xFFFF) * (1.7320508075688772 / 0x10000);
  }

 private:
  static constexpr uint64_t kStride = 0x9E3779B97F4A7C15;

  // The finaliser of SplitMix64.
  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }

  uint64_t state_;
};

// Successive values, for choices that have no natural key.
class Dice {
 public:
  explicit Dice(Random random) : random_(random) {}
  int64_t below(int64_t bound) { return random_[rolls_++].below(bound); }

 private:
  Random random_;
  int64_t rolls_ = 0;
};

}  // namespace seamcheck::cases
