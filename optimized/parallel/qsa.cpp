// Sparse attention. A query may select any earlier block, and blocks straddle ranks, so keys are
// gathered over all cp * sp ranks. Each rank then selects and attends for its own queries alone.
#include <algorithm>

#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// No sequence completes a larger block.
int32_t block_size_of(const auto& op) {
  return static_cast<int32_t>(std::min(op.block_size, kMaxRows + 1));
}

void norm_and_rotate(Rank& rank, const auto& op, NormRotate arguments) {
  arguments.rope_dim = static_cast<int32_t>(op.rope_dim);
  arguments.rope_theta = op.rope_theta;
  arguments.eps = static_cast<float>(op.eps);
  rank.launch(&Kernels::norm_rotate, arguments);
}

void compress(Rank& rank, const auto& op, const QsaCompressOp::Tensors& t,
              const Table<Piece>& blocks) {
  const Context::Scope scope(rank.context());
  Arrangement keys(rank, Deal::gathered);
  const View all_keys = keys.input(t.k);
  keys.fetch();
  norm_and_rotate(rank, op,
                  {.x = all_keys,
                   .y = t.k_blocks,
                   .x_pieces = keys.table(),
                   .y_pieces = blocks,
                   .weight = rank.weights(t.weight),
                   .pool = block_size_of(op)});
}

void select_from_raw_index(Rank& rank, const QsaOp& op, const QsaOp::Tensors& t) {
  const Context::Scope scope(rank.context());
  const Table<Piece> blocks = rank.blocks(block_size_of(op));
  const View q = rank.scratch(t.index_q);
  const View k_blocks = rank.scratch(t.index_k, 1, blocks.rows);
  compress(rank, op, {t.index_k, t.index_k_weight, k_blocks}, blocks);
  norm_and_rotate(rank, op,
                  {.x = t.index_q,
                   .y = q,
                   .x_pieces = rank.pieces(),
                   .y_pieces = rank.pieces(),
                   .weight = rank.weights(t.index_q_weight)});
  rank.launch(&Kernels::select_blocks,
              {q, k_blocks, t.blocks, rank.pieces(), blocks, block_size_of(op)});
}

SparseAttentionForward attention_arguments(Rank& rank, const auto& op, const auto& t,
                                           Arrangement& keys) {
  SparseAttentionForward arguments{.q = t.q,
                                   .k = keys.input(t.k),
                                   .v = keys.input(t.v),
                                   .blocks = t.blocks,
                                   .o = t.o,
                                   .lse = t.lse,
                                   .queries = rank.pieces(),
                                   .keys = keys.table(),
                                   .block_size = block_size_of(op),
                                   .scale = static_cast<float>(op.scale.value_or(1))};
  if constexpr (requires { op.softcap; }) {
    arguments.softcap = softcap_of(op.softcap);
    arguments.sinks = rank.weights(t.sinks);
  }
  return arguments;
}

void attend(Rank& rank, const auto& op, const auto& t) {
  Arrangement keys(rank, Deal::gathered);
  const SparseAttentionForward arguments = attention_arguments(rank, op, t, keys);
  keys.fetch();
  rank.launch(&Kernels::sparse_attention_forward, arguments);
}

void differentiate(Rank& rank, const auto& op, const auto& t) {
  Arrangement keys(rank, Deal::gathered);
  const SparseAttentionBackward arguments{.forward = attention_arguments(rank, op, t, keys),
                                          .d_o = t.d_o,
                                          .dq = t.dq,
                                          .dk = keys.output(t.dk),
                                          .dv = keys.output(t.dv),
                                          .deterministic = op.deterministic};
  keys.fetch();
  rank.launch(&Kernels::sparse_attention_backward, arguments);
  keys.deliver();
}

}  // namespace

void forward(Rank& rank, const QsaCompressOp& op, const QsaCompressOp::Tensors& t) {
  compress(rank, op, t, rank.blocks(block_size_of(op), t.k_blocks.tokens));
}

void forward(Rank& rank, const QsaSelectOp& op, const QsaSelectOp::Tensors& t) {
  const Table<Piece> blocks = rank.blocks(block_size_of(op), t.k_blocks.tokens);
  rank.launch(&Kernels::select_blocks,
              {t.q, t.k_blocks, t.blocks, rank.pieces(), blocks, block_size_of(op), t.weights});
}

void forward(Rank& rank, const QsaAttentionOp& op, const QsaAttentionOp::Tensors& t) {
  attend(rank, op, t);
}

void backward(Rank& rank, const QsaAttentionOp& op, const QsaAttentionOp::Tensors& t) {
  differentiate(rank, op, t);
  differentiate_sinks(rank, {t.o, t.lse, t.d_o}, t.sinks, t.dsinks);
}

void forward(Rank& rank, const QsaOp& op, const QsaOp::Tensors& t) {
  select_from_raw_index(rank, op, t);
  attend(rank, op, t);
}

void backward(Rank& rank, const QsaOp& op, const QsaOp::Tensors& t) { differentiate(rank, op, t); }

}  // namespace seamcheck::optimized::parallel
