// What each local kernel computes, on the CPU and on CUDA alike.
//
// A kernel reads and writes the rows of its pieces alone: padding is the caller's to fill, and may
// hold NaN. Where it takes two tables, their pieces pair up by index. Tensors have the data type
// (bf16 or fp16; also fp32 on the CPU) unless a comment says otherwise. CUDA needs the rows of
// heads to be aligned to 16 bytes, except in MoveRows, SumRows and the convolution.
#pragma once

#include <cstdint>

#include "optimized/piece.hpp"

namespace seamcheck::optimized {

// Row i goes from token from_row + i * from_step to token to_row + i * to_step.
struct RowRun {
  static constexpr int32_t kFill = -1;  // As `from_row`: the rows get the fill value.

  int32_t from_batch = 0;
  int32_t from_row = 0;
  int32_t from_step = 1;
  int32_t to_batch = 0;
  int32_t to_row = 0;
  int32_t to_step = 1;
  int32_t rows = 0;
  int32_t offset = 0;  // The sum of `rows` over the table's earlier runs.
};

// Views of one type are copied bit for bit; fp32 also converts to and from bf16 and fp16. The views
// have the same heads and dim, and no two rows have one destination.
struct MoveRows {
  View from;  // Absent if all runs are fills.
  View to;
  Table<RowRun> runs;
  uint64_t fill_bits = 0;  // One element of `to`, in the low bytes.
  bool add = false;        // Adds to `to`, which is fp32. There are then no fills.
};

// The sum of all elements, in a fixed order.
struct SumRows {
  View x;                 // Any type.
  void* total = nullptr;  // int64 for integers, fp64 for fp64, else fp32.
};

// A row that sees no key gets o = 0 and lse = -inf.
struct AttentionForward {
  View q, k, v;
  View o;    // The data type or fp32.
  View lse;  // fp32.
  Table<Piece> queries, keys;
  Mask mask;
  float scale = 1;
  bool merge = false;  // `o` (fp32) and `lse` hold a result over other keys, to be extended.
};

// `o` and `lse` are the final results, over all keys.
struct AttentionBackward {
  View q, k, v, o, lse, d_o;
  View dq, dk, dv;  // Each the data type or fp32.
  Table<Piece> queries, keys;
  Mask mask;
  float scale = 1;
  bool add = false;  // Adds to the gradients, which are all fp32.
  bool deterministic = false;
};

// Output row j is the mean of input rows pool * j .. pool * j + pool - 1, RMS-normed with gain
// 1 + weight and rotated at the first of their positions. Each head is treated alone.
struct NormRotate {
  View x, y;
  Table<Piece> x_pieces, y_pieces;
  const float* weight = nullptr;  // [dim]
  int32_t pool = 1;
  int32_t rope_dim = 0;
  double rope_theta = 1;
  float eps = 0;
};

// Keeps each query's best `blocks.dim` candidates, ties to the lower id, and pads the row with -1.
struct SelectBlocks {
  View q;
  View k_blocks;  // One head.
  View blocks;    // int32, one head.
  Table<Piece> queries;
  Table<Piece> candidates;  // The rows of `k_blocks`: all blocks of each sequence.
  int32_t block_size = 1;
};

// Ids outside a query's candidates are skipped like -1.
struct SparseAttentionForward {
  View q, k, v;
  View blocks;  // int32, one head.
  View o;
  View lse;  // fp32.
  Table<Piece> queries;
  Table<Piece> keys;  // Whole sequences.
  int32_t block_size = 1;
  float scale = 1;
};

struct SparseAttentionBackward {
  SparseAttentionForward forward;  // With its results.
  View d_o, dq;
  View dk, dv;  // The data type or fp32. Every key's row is written.
  bool deterministic = false;
};

// The recurrence runs over each piece's rows in order, and ignores positions. A state is an fp32
// view with one batch row, a token for each piece of the table, and dim = K * V.
struct GdnForward {
  View q, k;
  View v;        // If absent it is 0, which from h0 = I gives the M of S -> M S + B as `ht`.
  View g, beta;  // fp32.
  View h0;       // If absent it is 0.
  View o;        // If absent, `q` is not read.
  View ht;       // Optional.
  Table<Piece> pieces;
  float scale = 1;
  bool l2norm = false;
};

struct GdnBackward {
  View q, k, v, g, beta, h0, d_o;
  View dht;         // If absent it is 0.
  View dq, dk, dv;  // If these and the next two are absent, `v` and `h0` are not read.
  View dg, dbeta;   // fp32.
  View dh0;         // Optional.
  Table<Piece> pieces;
  float scale = 1;
  bool l2norm = false;
  bool deterministic = false;
};

// out = M s + b for each token and head, in fp32. All four are shaped like states; M is K x K.
struct ApplyTransition {
  View m, s, b;
  View out;  // May be `b`, but not `s`.
  int32_t key_dim = 0;
  bool transpose = false;  // Uses M^T, which carries a state's gradient back.
};

// Each piece holds consecutive positions. A halo view has a batch row for each piece and
// width - 1 tokens; only those at real positions are read, so whole sequences need no halo.
struct ConvForward {
  View x;         // One head of C channels.
  View x_before;  // Token j has position first_position - (width - 1) + j.
  View y;
  Table<Piece> pieces;
  const float* weight = nullptr;  // [C, width]
  const float* bias = nullptr;    // [C], or null.
  int32_t width = 1;
  bool silu = false;
};

struct ConvBackward {
  ConvForward forward;  // Its `y` is not read.
  View dy;
  View x_after, dy_after;  // Token j has position first_position + rows + j.
  View dx;
  // Sums over the pieces' own rows of `dy`, in a fixed order. `dbias` is null if `bias` is.
  float* dweight = nullptr;
  float* dbias = nullptr;
};

}  // namespace seamcheck::optimized
