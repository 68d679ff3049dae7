// What each local kernel computes, on the CPU and on CUDA alike.
//
// A kernel reads and writes the rows of its pieces alone: padding is the caller's to fill, and may
// hold NaN. Where it takes two tables, their pieces pair up by index. Tensors have the data type
// (bf16 or fp16; also fp32 on the CPU) unless a comment says otherwise. CUDA needs the rows of
// heads to be aligned to 16 bytes, except in MoveRows, SumRows, the loss and the convolution.
//
// A kernel that does not list an option in Kernels::features always finds it at its default.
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

// A row that sees no key gets o = 0, and lse = -inf or its sink. The order is scale, softcap, mask
// and softmax.
struct AttentionForward {
  View q, k, v;
  View o;    // The data type or fp32.
  View lse;  // fp32.
  Table<Piece> queries, keys;
  Mask mask;
  float scale = 1;
  bool merge = false;  // `o` (fp32) and `lse` hold a result over other keys, to be extended.

  float softcap = 0;  // Unless it is 0, a scaled score u becomes softcap * tanh(u / softcap).
  // int32 (lo, hi) for each query, in one head: it sees only keys at positions lo <= j < hi, and
  // of those only what `mask` allows. Any values may come, in any order. See keys_within().
  View key_range;
  // [heads of q], or null, as it is under `merge`. One more logit in each row, neither scaled nor
  // capped, whose value is 0. `lse` includes it.
  const float* sinks = nullptr;
};

// `o` and `lse` are the final results, over all keys and the sink, which is needed no further.
struct AttentionBackward {
  View q, k, v, o, lse, d_o;
  View dq, dk, dv;  // Each the data type or fp32.
  Table<Piece> queries, keys;
  Mask mask;
  float scale = 1;
  bool add = false;  // Adds to the gradients, which are all fp32.
  bool deterministic = false;

  float softcap = 0;
  View key_range;
};

// dsinks[h] = -sum of exp(sinks[h] - lse) (d_o . o) over the pieces' rows, in a fixed order, for
// dense and sparse attention alike. With no rows it is 0.
struct SinkGradient {
  View o, lse, d_o;
  Table<Piece> queries;
  const float* sinks = nullptr;
  float* dsinks = nullptr;
};

// Pair i of each head turns by position * inv_freq[i], and is multiplied by `factor`. The pairs
// fill 2 * `pairs` channels from `first_channel` on, and the other channels are copied.
struct Rope {
  View x, y;
  // int32, one head. Pair i reads column axis[i], or 0 without `axis`; a column that is not there
  // is treated as bad offsets are. If absent, the pieces give the positions.
  View positions;
  Table<Piece> pieces;
  const float* inv_freq = nullptr;  // [pairs]
  const int32_t* axis = nullptr;    // [pairs], or null.
  int32_t pairs = 0;
  int32_t first_channel = 0;
  bool adjacent = false;  // Pair i is channels 2i and 2i + 1, not i and i + pairs.
  bool inverse = false;   // Turns the other way, which is the backward pass.
  float factor = 1;
};

enum class Reduction { token_mean, sum, sequence_mean, sequence_sum };

// For each piece, the sum of `x` over the rows that count, in a fixed order, and their number. A
// row that does not count adds nothing, whatever it holds.
struct LossSums {
  View x;     // One element a token, of the data type or fp32. If absent, the sums are 0.
  View mask;  // One element a token, of any type. A row counts unless it is 0. Optional.
  Table<Piece> pieces;
  double* sums = nullptr;  // [pieces, 2]: the sum, then the count.
};

// What LossSums gave on every rank. The loss is the sum over sequences of sum(i) * weight(i, ...).
struct LossParts {
  const double* sums = nullptr;  // [sequences, ranks, 2]
  int32_t sequences = 0;
  int32_t ranks = 1;
  Reduction reduction = Reduction::token_mean;

  SEAMCHECK_HOST_DEVICE double sum(int64_t sequence) const { return over_ranks(sequence, 0); }
  SEAMCHECK_HOST_DEVICE double count(int64_t sequence) const { return over_ranks(sequence, 1); }

  // `tokens` is the sum of all counts, and `counted` the number of sequences where it is not 0.
  SEAMCHECK_HOST_DEVICE double weight(int64_t sequence, double tokens, double counted) const {
    const double own = count(sequence);
    if (own == 0) return 0;
    if (reduction == Reduction::sum) return 1;
    if (reduction == Reduction::token_mean) return 1 / tokens;
    return 1 / (reduction == Reduction::sequence_sum ? counted : counted * own);
  }

  SEAMCHECK_HOST_DEVICE double over_ranks(int64_t sequence, int column) const {
    double total = 0;
    for (int32_t rank = 0; rank < ranks; ++rank)
      total += sums[(sequence * ranks + rank) * 2 + column];
    return total;
  }
};

struct LossForward {
  LossParts parts;
  float* loss = nullptr;
  int32_t* count = nullptr;
};

// dx = *dloss * weight of the sequence where a row counts, and 0 in the piece's other rows.
struct LossBackward {
  LossParts parts;
  View mask, dx;        // As `mask` and `x` of LossSums.
  Table<Piece> pieces;  // One for each sequence.
  const float* dloss = nullptr;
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
  // fp32, a scalar for each head of `q`, of any sign. Multiplies that head's max(0, q . k).
  View weights;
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
  float softcap = 0;  // This and the next are as in AttentionForward.
  const float* sinks = nullptr;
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
  View g, beta;  // fp32. If `g` has dim K, each row of the state has its own decay (KDA).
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
  View dg, dbeta;   // fp32, shaped like `g` and `beta`.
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
// A cache is dense: the data type, one batch row, a token for each piece, C heads and dim = width
// - 1.
struct ConvForward {
  View x;         // One head of C channels.
  View x_before;  // Token j has position first_position - (width - 1) + j.
  View y;
  Table<Piece> pieces;
  const float* weight = nullptr;  // [C, width]
  const float* bias = nullptr;    // [C], or null.
  int32_t width = 1;
  bool silu = false;
  View x0;  // A cache, in place of the zeros: element j has position j - (width - 1). Optional.
};

struct ConvBackward {
  ConvForward forward;  // Its `y` is not read.
  View dy;
  View x_after, dy_after;  // Token j has position first_position + rows + j.
  View dx;
  // Sums over the pieces' own rows of `dy`, in a fixed order. `dbias` is null if `bias` is.
  float* dweight = nullptr;
  float* dbias = nullptr;
  // An optional cache. Element j is added, before rounding, to the `dx` of position
  // length - (width - 1) + j, if the piece holds that.
  View dxt;
};

// Element j of `xt` is a copy of the input at position length - (width - 1) + j. Before position 0
// that is in `x0`, or is 0. Each piece holds at least the last width - 1 tokens of its sequence.
struct ConvCache {
  View x;
  View x0, xt;  // Caches, which do not overlap. `x0` is optional.
  Table<Piece> pieces;
};

// The gradient of `x0`: through the first width - 1 outputs, and through the part of `xt` that is
// a copy of it. Each piece starts at position 0, and holds at least the first width - 1 tokens.
struct ConvCacheGradient {
  ConvForward forward;  // With `x0`, and without `x_before` and `y`.
  View dy;
  View dxt, dx0;  // Caches. `dxt` is optional.
};

}  // namespace seamcheck::optimized
