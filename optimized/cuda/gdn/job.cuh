// The gated delta rule in chunks of 64 tokens: what its kernels hand to each other.
//
// Within a chunk, G is the running sum of g, D_ij = exp(G_i - G_j), entry_i = exp(G_i) and
// exit_i = exp(G_last - G_i). With L the part of (K K^T) * D below the diagonal, P the lower
// triangle of (Q K^T) * D, S the state at the chunk's start and dS the gradient of that at its end:
//
//     r      = (I + L beta)^-1 (V - entry K S)
//     O      = scale (entry Q S + P beta r)
//     next S = entry_last S + K^T exit beta r
//
//     w           = (I + beta L)^-T (scale P^T dO + exit K dS)
//     previous dS = entry_last dS + scale Q^T entry dO - K^T entry beta w
//
// Only S and dS are serial, and their columns are independent. See docs/internals/delta-rule.md.
#pragma once

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/cuda/common/tables.cuh"
#include "optimized/cuda/gdn/blocks.cuh"

namespace seamcheck::optimized::cuda::gdn {

constexpr int kChunk = 64;
constexpr int kSlice = 64;  // Columns of keys or values that are worked on together.
constexpr int kBlocks = 4;  // Along a chunk, or a slice.

constexpr float kNormEpsilon = 1e-6F;

// Even a piece of one token takes a chunk's scratch, so pieces go in batches that reuse it.
constexpr int32_t kPiecesPerBatch = 1024;
// About as many blocks of a scan fill a large card. It is a constant, so that results do not
// depend on the card's size.
constexpr int32_t kBusyBlocks = 128;

// A piece too long for the number of heads is cut into segments, which are scanned side by side.
// Cuts make no more than kBusyBlocks more segments than there are pieces.
constexpr int32_t kMostSegments = kPiecesPerBatch + kBusyBlocks;
constexpr int32_t kUncut = 1 << 30;

// Pieces are cut if the longest would keep the card waiting, though a cut triples the work.
SEAMCHECK_HOST_DEVICE inline int32_t segment_rows_for(int32_t longest, int32_t even_share) {
  return longest > int64_t{3} * even_share ? even_share : kUncut;
}
// An empty piece has one too.
SEAMCHECK_HOST_DEVICE inline int32_t segments_of(const Piece& piece, int32_t segment_rows) {
  return (piece.rows - 1) / segment_rows + 1;
}

struct Segments {
  int32_t rows;
  int32_t count;  // They are numbered as in tables.cuh, so some are idle.
  int32_t busy;
  int32_t most_chunks, all_chunks;
};

// What the card works out for a batch of several pieces.
struct Schedule {
  Segments segments;
  uint16_t longest_first[kMostSegments];
  Piece pieces[kPiecesPerBatch];  // With offsets from 0.
};

enum Direction { kForward, kBackward };

// Rows that a short chunk lacks have g = 0 and beta = 0, and zeros in every tile.
struct alignas(16) Gates {
  float entry[kChunk], exit[kChunk], beta[kChunk];
  // G / ln 2 in two parts, so that slow gates after a hard reset keep their digits.
  float log_high[kChunk], log_low[kChunk];
  // In fp16, S and r are held times gains[kForward], and dS and w times gains[kBackward].
  float gains[2];

  __device__ __forceinline__ float decay(int from, int to) const {
    return fast_exp2((log_high[to] - log_high[from]) + (log_low[to] - log_low[from]));
  }
  __device__ __forceinline__ float whole_decay() const { return entry[kChunk - 1]; }

  template <class T>
  __device__ __forceinline__ float gain(Direction direction) const {
    return std::is_same_v<T, fp16> ? gains[direction] : 1.0F;
  }
};

// What l2norm multiplies a chunk's rows by, if the stages apply it themselves.
struct alignas(16) InverseNorms {
  float q[kChunk], k[kChunk];
};

// Where fp16 puts the size of what a state holds. S stays near its values, and a small beta needs
// room below; dS can add up over a whole sequence, and needs room above.
constexpr int kForwardExponent = 7;
constexpr int kBackwardExponent = 1;

// The power of two that brings `size` to [2^exponent, 2^(exponent + 1)), within reason.
__device__ __forceinline__ float gain_for(float size, int exponent) {
  constexpr int kLimit = 60;  // Products and ratios of two gains stay within fp32.
  const int shift = exponent - ((bits_as<int>(size) >> 23 & 0xFF) - 127);
  return bits_as<float>((max(-kLimit, min(shift, kLimit)) + 127) << 23);
}
__device__ __forceinline__ float inverse_of_gain(float gain) {
  return bits_as<float>((254 << 23) - bits_as<int>(gain));
}

// The blocks on and below the diagonal of a matrix of tokens by tokens.
template <class T>
struct Triangle {
  static constexpr int kCount = kBlocks * (kBlocks + 1) / 2;
  Block<T> blocks[kCount];

  __device__ static constexpr int index(int row, int column) {
    return row * (row + 1) / 2 + column;
  }
  __device__ static constexpr int row_of(int index) {
    return (index >= 1) + (index >= 3) + (index >= 6);
  }
  __device__ static constexpr int column_of(int i) { return i - index(row_of(i), 0); }

  __device__ Block<T>& at(int row, int column) { return blocks[index(row, column)]; }
  __device__ const Block<T>& at(int row, int column) const { return blocks[index(row, column)]; }
};

// A slice of values by the chunk's tokens, or by a slice of keys.
template <class T>
struct Square {
  Block<T> blocks[kBlocks][kBlocks];
};

// The gradients of Q K^T and K K^T, summed over the value heads of a key head.
template <class T>
struct PairGradients {
  Triangle<T> qk, kk;
  float inverse_gain;
};

// dg_t is the sum, over every path through the recurrence that crosses gate t, of what the path
// adds to the loss. These are the paths that pass a slice of the states at the chunk's edges.
struct EdgePaths {
  float from_start[kChunk];  // From S to token i: they cross the gates up to i.
  float to_end[kChunk];      // From token i to the next S: they cross the gates after i.
  float through[kBlocks];    // From S to the next S, in parts.
};

// Scratch with `width` objects for each chunk, or segment, and head.
template <class Object>
struct PerChunk {
  Object* data = nullptr;
  int32_t heads = 0;
  int32_t width = 1;

  SEAMCHECK_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  __device__ Object& operator()(int64_t chunk, int32_t head, int32_t part = 0) const {
    return data[(chunk * heads + head) * width + part];
  }
};

// What a scan reads and leaves.
template <class T>
struct ScanScratch {
  bool runs = false;
  PerChunk<Triangle<T>> solver;  // (I + L beta)^-1, or (I + beta L)^-1. Each block is transposed.
  PerChunk<Square<T>> states;    // S^T or dS^T, by value slice and then key slice. Optional.
  PerChunk<Square<T>> solved;    // r^T or w^T, by value slice. Goes with `states`.

  // By segment, if pieces are cut. Segment s takes the state X to factors^T X + carried.
  PerChunk<float> factors;  // K x K.
  PerChunk<float> carried;  // K x V. Once the segments are chained, it is the state that leaves s.
};

struct Chunk {
  Piece piece;
  int32_t number;  // In the scratch. Some numbers are idle, and have no rows.
  int32_t first_row;

  __device__ int32_t rows() const { return piece.rows - first_row; }  // May exceed kChunk.

  template <class T>
  __device__ T* at(const View& view, int32_t row, int32_t head) const {
    return row_of<T>(view, piece, first_row + row, head);
  }
  // An absent view gives zeros.
  template <class T>
  __device__ Rows<T> rows_of(const View& view, int32_t head, int32_t column) const {
    return {at<T>(view, 0, head) + column, view.token_stride, rows(), view.dim - column};
  }
};

// Both passes, over some neighbouring pieces. The portable stages get `q` and `k` normalised.
template <class T>
struct Job : GdnBackward {
  View o, ht;
  int32_t key_heads, value_heads, group;
  int32_t key_dim, value_dim;
  int32_t key_slices, value_slices;
  // The host has only bounds. They size grids and scratch, and schedule a single piece well enough.
  int32_t chunks;
  Segments most_segments;
  const Schedule* schedule;  // Null for a single piece.

  PerChunk<Gates> gates;
  PerChunk<Triangle<T>> scores;  // P. Absent if `q` is not read.
  ScanScratch<T> scans[2];       // By Direction.
  PerChunk<PairGradients<T>> pair_gradients;
  PerChunk<float>
      inner_paths;  // Paths between the chunk's tokens: those that end, less that start.
  PerChunk<EdgePaths> edge_paths;

  // Only for the stages of fused.cuh.
  View given[2];  // q and k before l2norm.
  PerChunk<InverseNorms> inverse_norms;
  View homes[4];          // By fused::Home. The scratch among them has the pieces' rows in a run.
  uint32_t* taken_tasks;  // By Goal.

  __device__ Chunk chunk(int32_t number) const {
    const TablePlace place = find_tile(pieces, kChunk, number);
    return {pieces.device[place.entry], number, place.row};
  }
  __device__ Chunk chunk_of(const Piece& piece, int32_t index, int32_t within) const {
    return {piece, first_tile(piece, index, kChunk) + within, within * kChunk};
  }

  __device__ Segments segments() const { return schedule ? schedule->segments : most_segments; }

  // What a scan takes in along the way, starts from and ends with.
  __device__ const View& source(Direction way) const { return way == kForward ? v : d_o; }
  __device__ const View& start(Direction way) const { return way == kForward ? h0 : dht; }
  __device__ const View& end(Direction way) const { return way == kForward ? ht : dh0; }
};

// What the scans of one launch give.
enum class Goal {
  summaries,  // `factors` and `carried`.
  outputs,    // o and ht.
  states,     // ht and dh0, and what the gradients need.
};

// The stages, in their order.
void make_schedule(const Table<Piece>& pieces, int32_t even_share, Schedule* schedule,
                   Context& context);
template <class T>
void normalize(const View& x, const View& unit, const Table<Piece>& pieces, Context& context);
template <class T>
void prepare_chunks(const Job<T>& job, Context& context);
void choose_gains(const Job<fp16>& job, Direction direction, Context& context);
template <class T>
void scan(const Job<T>& job, Goal goal, Context& context);
template <class T>
void chain_segments(const Job<T>& job, Context& context);
template <class T>
void differentiate_pairs(const Job<T>& job, Context& context);
template <class T>
void differentiate_keys(const Job<T>& job, Context& context);
// `d_unit` is fp32.
template <class T>
void differentiate_norm(const View& x, const View& d_unit, const View& dx,
                        const Table<Piece>& pieces, Context& context);

}  // namespace seamcheck::optimized::cuda::gdn
