// Blocked attention with an online softmax, for any pattern of visible keys. Dense and sparse
// attention differ only in the key tiles that they hand to it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {

// The lowest `count` bits, for any count.
constexpr uint64_t low_bits(int64_t count) {
  if (count <= 0) return 0;
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

// Up to kTile keys of a piece, as seen from a tile of query rows.
struct KeyTile {
  int32_t count = 0;
  std::array<int32_t, kTile> rows;
  std::array<uint64_t, kTile> visible;  // For each query row, bit j says whether it sees key j.

  void take_neighbours(int32_t first_row, int32_t end_row) {
    count = std::min(kTile, end_row - first_row);
    for (int32_t j = 0; j < count; ++j) rows[j] = first_row + j;
  }
};

class KeyPattern {
 public:
  using Visit = std::function<void(const KeyTile&)>;

  virtual ~KeyPattern() = default;

  // Whether a piece's neighbouring queries go through the keys together, or one at a time.
  virtual bool shares_keys(int32_t /*piece*/) const { return true; }
  virtual void for_each_tile(const RowTile& queries, const Visit& visit) const = 0;
};

// Both take the visible keys from `pattern`, and ignore the arguments' mask.
void attend(const AttentionForward& args, const KeyPattern& pattern);
void attend_backward(const AttentionBackward& args, const KeyPattern& pattern, Context& context);

}  // namespace seamcheck::optimized::cpu
