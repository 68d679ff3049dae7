// Each op's sizes, options and tensors, as api/plan.hpp takes them. Names and meanings are those of
// the op's signature. An optional tensor needs its flag, and without `gradients` a plan has no
// backward pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>

#include "core/communicator.hpp"
#include "optimized/offsets.hpp"

namespace seamcheck::optimized {

// `forward` reads the op's inputs and writes its outputs. `backward` reads the inputs, the outputs'
// gradients and, for attention, `o`, `lse` and `blocks`, and writes the inputs' gradients.
enum class Pass { forward, backward };

// What a pass needs besides its tensors.
struct Run {
  Offsets offsets;      // For a plan with a Capacity.
  Offsets key_offsets;  // If that has `key_tokens`.

  void* workspace = nullptr;  // Aligned to 256 bytes. It holds nothing from one pass to the next.
  std::size_t workspace_bytes = 0;
  void* stream = nullptr;

  const void* tables = nullptr;  // For a plan with a Shard: a copy of tables(), aligned likewise.
  Communicator* communicator = nullptr;  // May be null with one rank.
};

struct AttentionOp {
  DType dtype = DType::bf16;
  int64_t hq = 0, hkv = 0, d = 0;
  std::optional<int64_t> dv;    // d
  std::optional<double> scale;  // 1 / sqrt(d)
  bool causal = false;
  int64_t window_left = -1, window_right = -1;
  bool top_left = false;
  bool gradients = true, deterministic = false;
  double softcap = 0;
  bool sinks = false, key_range = false;  // `sinks` brings `dsinks`.

  struct Tensors {
    View q, k, v, o, lse, d_o, dq, dk, dv, sinks, dsinks, key_range;
  };
};

struct QsaCompressOp {
  DType dtype = DType::bf16;
  int64_t di = 0, block_size = 4, rope_dim = 64;
  double rope_theta = 1e7, eps = 1e-6;

  struct Tensors {
    View k, weight, k_blocks;
  };
};

struct QsaSelectOp {
  DType dtype = DType::bf16;
  int64_t hi = 0, di = 0, block_size = 4, topk = 512;
  bool weights = false;

  struct Tensors {
    View q, k_blocks, blocks, weights;
  };
};

struct QsaAttentionOp {
  DType dtype = DType::bf16;
  int64_t hq = 0, hkv = 0, d = 0;
  std::optional<int64_t> dv;
  std::optional<double> scale;
  int64_t block_size = 4, topk = 512;
  bool gradients = true, deterministic = false;
  double softcap = 0;
  bool sinks = false;

  struct Tensors {
    View q, k, v, blocks, o, lse, d_o, dq, dk, dv, sinks, dsinks;
  };
};

// The three steps above in one.
struct QsaOp {
  DType dtype = DType::bf16;
  int64_t hq = 0, hkv = 0, d = 0;
  std::optional<int64_t> dv;
  std::optional<double> scale;
  int64_t hi = 0, di = 0, block_size = 4, topk = 512, rope_dim = 64;
  double rope_theta = 1e7, eps = 1e-6;
  bool gradients = true, deterministic = false;

  struct Tensors {
    View q, k, v, index_q, index_k, index_q_weight, index_k_weight, blocks, o, lse, d_o, dq, dk, dv;
  };
};

struct GdnOp {
  DType dtype = DType::bf16;
  int64_t hk = 0, hv = 0, k = 0;
  std::optional<int64_t> v;     // k
  std::optional<double> scale;  // 1 / sqrt(k)
  bool l2norm = false;
  bool h0 = false, dht = false;  // `h0` brings `dh0`.
  bool gradients = true, deterministic = false;
  bool channel_decay = false;  // g_per=channel, as in KDA.

  struct Tensors {
    View q, k, v, g, beta, h0, o, ht, d_o, dht, dq, dk, dv, dg, dbeta, dh0;
  };
};

struct Conv1dOp {
  DType dtype = DType::bf16;
  int64_t c = 0, w = 4;
  bool silu = false;
  bool bias = false;
  bool gradients = true;
  bool x0 = false, xt = false, dxt = false;  // `x0` brings `dx0`.

  struct Tensors {
    View x, weight, bias, y, dy, dx, dweight, dbias, x0, xt, dxt, dx0;
  };
};

struct RopeOp {
  DType dtype = DType::bf16;
  int64_t h = 0, d = 0;
  std::optional<int64_t> rope_dim;  // r, which is d by default. `inv_freq` has half as many.
  double factor = 1;
  bool adjacent = false;       // pairs=adjacent
  bool last_channels = false;  // channels=last
  bool positions = false, axis = false;
  int64_t axes = 1;  // The columns of `positions`, if there is an `axis`.
  bool gradients = true;

  struct Tensors {
    View x, inv_freq, positions, axis, y, dy, dx;
  };
};

struct LossOp {
  DType dtype = DType::fp32;
  Reduction reduction = Reduction::token_mean;
  int64_t shift = 0;
  bool mask = false;
  bool gradients = true;

  struct Tensors {
    View x, mask, loss, count, dloss, dx;
  };
};

struct RollOp {
  using Fill = std::variant<int64_t, double>;

  DType dtype = DType::bf16;
  int64_t c = 1, shift = -1;
  Fill fill;
  bool shift_padding = false;
  bool sum = false;
  bool gradients = true;

  struct Tensors {
    View x, y, sum, dy, dx;
  };
};

struct PartitionOp {
  DType dtype = DType::bf16;
  int64_t c = 1;
  bool gradients = true;

  struct Tensors {
    View x, y, dy, dx;
  };
};

}  // namespace seamcheck::optimized
