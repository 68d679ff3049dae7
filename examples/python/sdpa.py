"""PyTorch's scaled_dot_product_attention."""

import torch
from torch.nn.functional import scaled_dot_product_attention

import seamcheck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@seamcheck.implements(
    "attention",
    device=DEVICE,
    conventions=seamcheck.Conventions(heads_first=True, padding_as_tokens=True),
)
def sdpa(q, k, v, causal, scale):
    return scaled_dot_product_attention(
        q, k, v, is_causal=bool(causal), scale=scale, enable_gqa=True
    )


@seamcheck.implements(
    "attention",
    device=DEVICE,
    conventions=seamcheck.Conventions(heads_first=True, batch_axis=True),
)
def sdpa_per_sequence(q, k, v, cu_seqlens, cu_seqlens_padded, causal, scale):
    o = q.new_zeros(*q.shape[:-1], v.shape[-1])
    for start, length in zip(cu_seqlens_padded.tolist(), cu_seqlens.diff().tolist(), strict=False):
        if length > 0:
            rows = slice(start, start + length)
            o[:, :, rows] = sdpa(q[:, :, rows], k[:, :, rows], v[:, :, rows], causal, scale)
    return o
