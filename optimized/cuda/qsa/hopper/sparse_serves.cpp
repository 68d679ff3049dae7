#include <limits>

#include "optimized/cuda/common/hopper/card.hpp"
#include "optimized/cuda/qsa/hopper/sparse.hpp"

namespace seamcheck::optimized::cuda::hopper {
namespace {

// The producer multiplies rows and strides as 32-bit numbers.
bool has_short_stride(const View& view) {
  return view.token_stride >= 0 && view.token_stride <= std::numeric_limits<int32_t>::max();
}

}  // namespace

// A row's maximum is taken before scaling, so the scale must be positive.
bool serves(const SparseAttentionForward& arguments) {
  return arguments.q.dim == kSparseDim && arguments.v.dim == kSparseDim &&
         arguments.block_size == kSparseBlockKeys && arguments.scale > 0 &&
         arguments.q.heads / arguments.k.heads <= kSparseTileRows && arguments.queries.rows > 0 &&
         has_short_stride(arguments.k) && has_short_stride(arguments.v) && card_is_hopper();
}

bool serves(const SparseAttentionBackward& arguments) { return serves(arguments.forward); }

}  // namespace seamcheck::optimized::cuda::hopper
