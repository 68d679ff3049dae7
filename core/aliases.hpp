// What PyTorch, FlashAttention, Transformer Engine, flash-linear-attention and Megatron call our
// tensors, offsets and options.
#pragma once

#include <string_view>

namespace seamcheck {

struct Alias {
  std::string_view theirs;
  std::string_view ours;
  bool in_files = false;  // A case file may use it too, and not only a function's arguments.
};

inline constexpr Alias kAliases[] = {
    {"query", "q"},
    {"key", "k"},
    {"value", "v"},
    {"tensor", "x"},
    {"is_causal", "causal"},
    {"softmax_scale", "scale"},
    {"shifts", "shift"},
    {"initial_state", "h0"},
    {"use_qk_l2norm_in_kernel", "l2norm"},
    {"cu_seqlens_q", "cu_seqlens", true},
    {"cu_seqlens_q_padded", "cu_seqlens_padded", true},
    {"cu_seqlens_kv", "cu_seqlens_k", true},
    {"cu_seqlens_kv_padded", "cu_seqlens_k_padded", true},
    {"cp_group", "group"},
};

}  // namespace seamcheck
