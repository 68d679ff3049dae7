#include "optimized/cuda/attention/hopper/hopper.hpp"
#include "optimized/cuda/common/hopper/card.hpp"

namespace seamcheck::optimized::cuda::hopper {
namespace {

// Scratch is padded to whole tiles, which a pack of very many short sequences cannot afford.
constexpr int64_t kLeastMeanRows = 32;
constexpr int32_t kFewPieces = 128;

bool fills_tiles(const Table<Piece>& table) {
  return table.count <= kFewPieces || table.rows >= table.count * kLeastMeanRows;
}

// A row's maximum is taken before scaling, so the scale must be positive.
template <class Arguments>
bool serves_inputs(const Arguments& arguments) {
  return arguments.scale > 0 && arguments.queries.rows > 0 && arguments.keys.rows > 0 &&
         fills_tiles(arguments.queries) && can_map(arguments.q) && can_map(arguments.k) &&
         can_map(arguments.v) && card_is_hopper();
}

}  // namespace

bool serves(const AttentionForward& arguments) { return serves_inputs(arguments); }

bool serves(const AttentionBackward& arguments) {
  return can_map(arguments.d_o) && fills_tiles(arguments.keys) && serves_inputs(arguments);
}

}  // namespace seamcheck::optimized::cuda::hopper
