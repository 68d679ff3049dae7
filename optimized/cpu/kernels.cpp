#include "optimized/kernels.hpp"

#include <cstring>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "optimized/cpu/entries.hpp"

namespace seamcheck::optimized {
namespace {

void check_support(const Problem& problem) {
  const DType dtype = problem.dtype;
  if (dtype == DType::bf16 || dtype == DType::fp16 || dtype == DType::fp32) return;
  if (problem.signature().moves_rows) return;
  throw Unsupported("the CPU kernels compute " + problem.op +
                    " in fp32, for bf16, fp16 and fp32 data, not " + to_string(dtype));
}

// Spelled out, so that an option which joins a signature is not served before it is written here.
std::set<std::string> features() {
  return {"attention.softcap",
          "attention.sinks",
          "attention.key_range",
          "qsa_attention.softcap",
          "qsa_attention.sinks",
          "qsa_select.weights",
          "gdn.g_per=channel",
          "conv1d.x0",
          "conv1d.xt",
          "conv1d.dxt",
          "rope",
          "rope.positions",
          "rope.axis",
          "rope.factor",
          "rope.pairs=adjacent",
          "rope.channels=last",
          "loss",
          "loss.mask",
          "loss.shift",
          "loss.reduction=sum",
          "loss.reduction=sequence_mean",
          "loss.reduction=sequence_sum"};
}

void upload(void* to, const void* from, std::size_t bytes, Context& context) {
  if (!context.sizing() && bytes > 0) std::memcpy(to, from, bytes);
}

template <class Arguments>
Kernel<Arguments> without_workspace(void (*kernel)(const Arguments&)) {
  return [kernel](const Arguments& args, Context& context) {
    if (!context.sizing()) kernel(args);
  };
}

}  // namespace

Kernels cpu_kernels() {
  return {.check_support = check_support,
          .upload = upload,
          .move_rows = without_workspace(cpu::move_rows),
          .sum_rows = without_workspace(cpu::sum_rows),
          .attention_forward = without_workspace(cpu::attention_forward),
          .attention_backward = cpu::attention_backward,
          .norm_rotate = without_workspace(cpu::norm_rotate),
          .select_blocks = without_workspace(cpu::select_blocks),
          .sparse_attention_forward = without_workspace(cpu::sparse_attention_forward),
          .sparse_attention_backward = cpu::sparse_attention_backward,
          .gdn_forward = without_workspace(cpu::gdn_forward),
          .gdn_backward = cpu::gdn_backward,
          .apply_transition = without_workspace(cpu::apply_transition),
          .conv_forward = without_workspace(cpu::conv_forward),
          .conv_backward = without_workspace(cpu::conv_backward),
          .read_offsets = without_workspace(cpu::read_offsets),
          .features = features(),
          .sink_gradient = without_workspace(cpu::sink_gradient),
          .rope = without_workspace(cpu::rope),
          .loss_sums = without_workspace(cpu::loss_sums),
          .loss_forward = without_workspace(cpu::loss_forward),
          .loss_backward = without_workspace(cpu::loss_backward),
          .conv_cache = without_workspace(cpu::conv_cache),
          .conv_cache_gradient = without_workspace(cpu::conv_cache_gradient)};
}

}  // namespace seamcheck::optimized
