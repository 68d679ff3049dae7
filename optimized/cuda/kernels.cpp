#include "optimized/kernels.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "core/error.hpp"
#include "core/features.hpp"
#include "core/problem.hpp"
#include "optimized/cuda/attention/attention.hpp"
#include "optimized/cuda/attention/hopper/hopper.hpp"
#include "optimized/cuda/common/runtime.hpp"
#include "optimized/cuda/conv1d/conv1d.hpp"
#include "optimized/cuda/gdn/gdn.hpp"
#include "optimized/cuda/loss/loss.hpp"
#include "optimized/cuda/qsa/hopper/select.hpp"
#include "optimized/cuda/qsa/hopper/sparse.hpp"
#include "optimized/cuda/qsa/qsa.hpp"
#include "optimized/cuda/rope/rope.hpp"
#include "optimized/cuda/rows/rows.hpp"

namespace seamcheck::optimized {
namespace {

constexpr std::array<std::string_view, 5> kHeadSizes = {"d", "dv", "di", "k", "v"};
constexpr int64_t kHeadSizeUnit = 8;
constexpr int64_t kLargestHeadSize = 256;
// Tensor-core kernels load rows 16 bytes at a time.
constexpr int64_t kRowAlignment = 16;

void check_support(const Problem& problem) {
  if (problem.signature().moves_rows) return;
  if (problem.op == "loss" && problem.dtype == DType::fp32) return;
  if (problem.dtype != DType::bf16 && problem.dtype != DType::fp16) {
    throw Unsupported(fmt::format("the CUDA kernels compute {} for bf16 and fp16 data, not {}",
                                  problem.op, to_string(problem.dtype)));
  }
  for (const ParameterSpec& parameter : problem.signature().parameters) {
    if (std::ranges::find(kHeadSizes, parameter.name) == kHeadSizes.end()) continue;
    const int64_t size = problem.integer(parameter.name);
    if (size % kHeadSizeUnit == 0 && size <= kLargestHeadSize) continue;
    throw Unsupported(fmt::format(
        "the CUDA kernels need a head size that is a multiple of {} up to {}, not {}={}",
        kHeadSizeUnit, kLargestHeadSize, parameter.name, size));
  }
}

Features added_features() {
  Features features = {
      "attention.softcap",   "attention.sinks",    "attention.key_range", "qsa_attention.softcap",
      "qsa_attention.sinks", "qsa_select.weights", "conv1d.x0",           "conv1d.xt",
      "conv1d.dxt"};
  for (const char* op : {"rope", "loss"}) features.merge(features_of(signature_of(op)));
  return features;
}

// Hopper's attention serves only some arguments, and takes more workspace than the portable one.
template <class Arguments>
Kernel<Arguments> by_arguments([[maybe_unused]] const CudaOptions& options,
                               void (*portable)(const Arguments&, Context&)) {
#ifdef SEAMCHECK_HOPPER
  if (!options.portable) {
    return [=](const Arguments& arguments, Context& context) {
      if (cuda::hopper::serves(arguments)) return cuda::hopper::attention(arguments, context);
      portable(arguments, context);
    };
  }
#endif
  return portable;
}

void select_on_any_card(const SelectBlocks& arguments, Context& context) {
#ifdef SEAMCHECK_HOPPER
  if (cuda::hopper::serves(arguments)) return cuda::hopper::select_blocks(arguments, context);
#endif
  cuda::select_blocks(arguments, context);
}

}  // namespace

Kernels cuda_kernels(const CudaOptions& options) {
  return {.check_support = check_support,
          .upload = cuda::upload,
          .move_rows = cuda::move_rows,
          .sum_rows = cuda::sum_rows,
          .attention_forward = by_arguments(options, cuda::attention_forward),
          .attention_backward = by_arguments(options, cuda::attention_backward),
          .norm_rotate = cuda::norm_rotate,
          .select_blocks = options.portable ? cuda::select_blocks : select_on_any_card,
          .sparse_attention_forward = by_arguments(options, cuda::sparse_attention_forward),
          .sparse_attention_backward = by_arguments(options, cuda::sparse_attention_backward),
          .gdn_forward = options.portable ? cuda::gdn_forward : cuda::gdn_forward_on_hopper,
          .gdn_backward = options.portable ? cuda::gdn_backward : cuda::gdn_backward_on_hopper,
          .apply_transition = cuda::apply_transition,
          .conv_forward = cuda::conv_forward,
          .conv_backward = cuda::conv_backward,
          .read_offsets = cuda::read_offsets,
          .on_host = false,
          .row_alignment = kRowAlignment,
          .features = added_features(),
          .sink_gradient = cuda::sink_gradient,
          .rope = cuda::rope,
          .loss_sums = cuda::loss_sums,
          .loss_forward = cuda::loss_forward,
          .loss_backward = cuda::loss_backward,
          .conv_cache = cuda::conv_cache,
          .conv_cache_gradient = cuda::conv_cache_gradient};
}

}  // namespace seamcheck::optimized
