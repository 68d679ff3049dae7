// Rows carry their positions, so each rank turns its own tokens and nothing travels.
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized::parallel {
namespace {

void rotate(Rank& rank, const RopeOp& op, const RopeOp::Tensors& t, Rope arguments) {
  arguments.positions = t.positions;
  arguments.pieces = rank.pieces();
  arguments.inv_freq = rank.weights(t.inv_freq);
  arguments.axis = rank.weights<int32_t>(t.axis);
  arguments.pairs = t.inv_freq.dim;
  arguments.first_channel = op.last_channels ? arguments.x.dim - 2 * arguments.pairs : 0;
  arguments.adjacent = op.adjacent;
  arguments.factor = static_cast<float>(op.factor);
  rank.launch(&Kernels::rope, arguments);
}

}  // namespace

void forward(Rank& rank, const RopeOp& op, const RopeOp::Tensors& t) {
  rotate(rank, op, t, {.x = t.x, .y = t.y});
}

void backward(Rank& rank, const RopeOp& op, const RopeOp::Tensors& t) {
  rotate(rank, op, t, {.x = t.dy, .y = t.dx, .inverse = true});
}

}  // namespace seamcheck::optimized::parallel
