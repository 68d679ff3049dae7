#pragma once

#include <cstddef>
#include <functional>
#include <set>
#include <string>

#include "optimized/arguments.hpp"
#include "optimized/context.hpp"
#include "optimized/offsets.hpp"

namespace seamcheck {
struct Problem;
}

namespace seamcheck::optimized {

// Queues its work on the context's stream, and gives its scratch back before it returns. It may be
// called with empty tables, and while the context is sizing.
template <class Arguments>
using Kernel = std::function<void(const Arguments&, Context&)>;

// All that the parallel schemes need from a device.
struct Kernels {
  // Throws Unsupported for a dtype or a size that these kernels do not serve.
  std::function<void(const Problem&)> check_support;
  // Copies host bytes in stream order. They may be freed as soon as it returns.
  std::function<void(void* to, const void* from, std::size_t bytes, Context&)> upload;

  Kernel<MoveRows> move_rows;
  Kernel<SumRows> sum_rows;
  Kernel<AttentionForward> attention_forward;
  Kernel<AttentionBackward> attention_backward;
  Kernel<NormRotate> norm_rotate;
  Kernel<SelectBlocks> select_blocks;
  Kernel<SparseAttentionForward> sparse_attention_forward;
  Kernel<SparseAttentionBackward> sparse_attention_backward;
  Kernel<GdnForward> gdn_forward;
  Kernel<GdnBackward> gdn_backward;
  Kernel<ApplyTransition> apply_transition;
  Kernel<ConvForward> conv_forward;
  Kernel<ConvBackward> conv_backward;

  // Without it, even a plan for one rank needs the layout on the host.
  Kernel<ReadOffsets> read_offsets;

  bool on_host = true;  // Whether the kernels' memory is the host's.
  // What the rows of heads must be aligned to, in bytes, except in partition, roll, loss and
  // conv1d.
  int64_t row_alignment = 1;

  // What these kernels serve beyond first_features() of core/features.hpp, such as "rope" or
  // "attention.softcap". A plan that needs another feature is unsupported, and calls no kernel.
  std::set<std::string> features;
  Kernel<SinkGradient> sink_gradient;  // For sinks.
  Kernel<Rope> rope;
  Kernel<LossSums> loss_sums;
  Kernel<LossForward> loss_forward;
  Kernel<LossBackward> loss_backward;
  Kernel<ConvCache> conv_cache;                   // For `xt`.
  Kernel<ConvCacheGradient> conv_cache_gradient;  // For `x0`.
};

struct CudaOptions {
  bool portable = false;  // Uses only the kernels that serve every card from sm_80 on.
};

Kernels cpu_kernels();
// In seamcheck::cuda, which needs nvcc.
Kernels cuda_kernels(const CudaOptions& options = {});

}  // namespace seamcheck::optimized
