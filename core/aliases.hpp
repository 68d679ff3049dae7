// What PyTorch, transformers, FlashAttention, Transformer Engine, flash-linear-attention and
// Megatron call our tensors, offsets and options.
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
    {"query_layer", "q"},
    {"query_states", "q"},
    {"key", "k"},
    {"key_layer", "k"},
    {"key_states", "k"},
    {"value", "v"},
    {"value_layer", "v"},
    {"value_states", "v"},
    {"tensor", "x"},
    {"input", "x"},
    {"hidden_states", "x"},
    {"indices", "blocks"},
    {"block_indices", "blocks"},
    {"topk_indices", "blocks"},
    {"initial_state", "h0"},
    {"initial_states", "x0"},
    {"s_aux", "sinks"},
    {"sink", "sinks"},
    {"learnable_sink", "sinks"},
    {"softmax_offset", "sinks"},
    {"position_ids", "positions"},
    {"loss_mask", "mask"},
    {"attn_logit_softcapping", "softcap", true},
    {"logits_soft_cap", "softcap", true},
    {"logit_cap", "softcap", true},
    {"soft_cap", "softcap", true},
    {"is_causal", "causal"},
    {"softmax_scale", "scale"},
    {"sm_scale", "scale"},
    {"scaling", "scale"},
    {"window_size_left", "window_left"},
    {"window_size_right", "window_right"},
    {"shifts", "shift"},
    {"use_qk_l2norm_in_kernel", "l2norm"},
    {"qkv_format", "format"},
    {"cu_seqlens_q", "cu_seqlens", true},
    {"cu_seqlens_q_padded", "cu_seqlens_padded", true},
    {"cu_seqlens_kv", "cu_seqlens_k", true},
    {"cu_seqlens_kv_padded", "cu_seqlens_k_padded", true},
    {"offsets", "cu_seqlens"},
    {"query_start_loc", "cu_seqlens"},
    {"cu_seq_q", "cu_seqlens"},
    {"cu_seq_k", "cu_seqlens_k"},
    {"cu_seq_lens_q", "cu_seqlens"},
    {"cu_seq_lens_k", "cu_seqlens_k"},
    {"max_seqlen_q", "max_seqlen"},
    {"max_seqlen_kv", "max_seqlen_k"},
    {"max_q", "max_seqlen"},
    {"max_k", "max_seqlen_k"},
    {"max_length_q", "max_seqlen"},
    {"max_length_k", "max_seqlen_k"},
    {"cp_group", "group"},
};

// Their arguments that choose how a result is computed or returned, and not what it should be.
inline constexpr std::string_view kHarmlessArguments[] = {
    "backend",
    "checkpoint_core_attention",
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "deterministic",
    "dtype",
    "enable_gqa",
    "fast_zero_fill",
    "kernel_options",
    "max_seqlen",
    "max_seqlen_k",
    "num_splits",
    "out",
    "output_final_state",
    "pack_gqa",
    "pad_between_seqs",
    "qkv_interleave_dim",
    "return_attn_probs",
    "return_aux",
    "return_lse",
    "return_softmax_lse",
    "sm_margin",
    "te_forward_mask_type",
    "total_tokens",
};

}  // namespace seamcheck
