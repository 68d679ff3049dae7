// Sparse attention. A query may select any earlier block, and blocks straddle ranks, so keys are
// gathered over all cp * sp ranks. Each rank then selects and attends for its own queries alone.
#include <algorithm>

#include "optimized/parallel/arrangement.hpp"
#include "optimized/parallel/ops.hpp"

namespace seamcheck::optimized::parallel {
namespace {

// No sequence completes a larger block.
int32_t block_size_of(const Problem& problem) {
  return static_cast<int32_t>(std::min(problem.integer("block_size"), kMaxRows + 1));
}

// Each sequence's rows in a block tensor.
Table<Piece> block_table(Rank& rank) {
  const int32_t block_size = block_size_of(rank.problem());
  Pieces pieces;
  int32_t first_row = 0;
  for (const int64_t length : rank.problem().layout.lengths) {
    const auto blocks = static_cast<int32_t>(length / block_size);
    pieces.push_back({.first_row = first_row, .rows = blocks, .length = blocks});
    first_row += blocks;
  }
  return rank.table(std::move(pieces));
}

View block_view(const Rank& rank) { return token_view(rank.tensor("k_blocks"), Format::thd); }

void norm_and_rotate(Rank& rank, NormRotate arguments) {
  const Problem& problem = rank.problem();
  arguments.rope_dim = static_cast<int32_t>(problem.integer("rope_dim"));
  arguments.rope_theta = problem.real("rope_theta");
  arguments.eps = static_cast<float>(problem.real("eps"));
  rank.launch(&Kernels::norm_rotate, arguments);
}

void compress(Rank& rank, const View& k, const float* weight, const View& k_blocks,
              const Table<Piece>& blocks) {
  const Context::Scope scope(rank.context());
  Arrangement keys(rank, Deal::gathered);
  const View all_keys = keys.input(k);
  keys.fetch();
  norm_and_rotate(rank, {.x = all_keys,
                         .y = k_blocks,
                         .x_pieces = keys.table(),
                         .y_pieces = blocks,
                         .weight = weight,
                         .pool = block_size_of(rank.problem())});
}

// All but `q` and `k_blocks`.
SelectBlocks selection_arguments(Rank& rank) {
  return {.blocks = rank.view("blocks"),
          .queries = rank.table(rank.shards().pieces(rank.number())),
          .candidates = block_table(rank),
          .block_size = block_size_of(rank.problem())};
}

void select_from_raw_index(Rank& rank) {
  const Context::Scope scope(rank.context());
  const View index_q = rank.view("index_q");
  const View index_k = rank.view("index_k");
  SelectBlocks selection = selection_arguments(rank);
  selection.q = rank.scratch(index_q);
  selection.k_blocks = rank.scratch(index_k, 1, selection.candidates.rows);
  compress(rank, index_k, rank.weights("index_k_weight"), selection.k_blocks, selection.candidates);
  norm_and_rotate(rank, {.x = index_q,
                         .y = selection.q,
                         .x_pieces = selection.queries,
                         .y_pieces = selection.queries,
                         .weight = rank.weights("index_q_weight")});
  rank.launch(&Kernels::select_blocks, selection);
}

SparseAttentionForward attention_arguments(Rank& rank, Arrangement& keys) {
  return {.q = rank.view("q"),
          .k = keys.input(rank.view("k")),
          .v = keys.input(rank.view("v")),
          .blocks = rank.view("blocks"),
          .o = rank.view("o"),
          .lse = rank.scalars("lse"),
          .queries = rank.table(rank.shards().pieces(rank.number())),
          .keys = keys.table(),
          .block_size = block_size_of(rank.problem()),
          .scale = static_cast<float>(rank.problem().real("scale"))};
}

}  // namespace

void qsa_compress_forward(Rank& rank) {
  compress(rank, rank.view("k"), rank.weights("weight"), block_view(rank), block_table(rank));
}

void qsa_select_forward(Rank& rank) {
  SelectBlocks selection = selection_arguments(rank);
  selection.q = rank.view("q");
  selection.k_blocks = block_view(rank);
  rank.launch(&Kernels::select_blocks, selection);
}

void qsa_attention_forward(Rank& rank) {
  Arrangement keys(rank, Deal::gathered);
  const SparseAttentionForward arguments = attention_arguments(rank, keys);
  keys.fetch();
  rank.launch(&Kernels::sparse_attention_forward, arguments);
}

void qsa_attention_backward(Rank& rank) {
  Arrangement keys(rank, Deal::gathered);
  const SparseAttentionBackward arguments{.forward = attention_arguments(rank, keys),
                                          .d_o = rank.view("do"),
                                          .dq = rank.view("dq"),
                                          .dk = keys.output(rank.view("dk")),
                                          .dv = keys.output(rank.view("dv")),
                                          .deterministic = rank.problem().deterministic};
  keys.fetch();
  rank.launch(&Kernels::sparse_attention_backward, arguments);
  keys.deliver();
}

void qsa_forward(Rank& rank) {
  select_from_raw_index(rank);
  qsa_attention_forward(rank);
}

}  // namespace seamcheck::optimized::parallel
