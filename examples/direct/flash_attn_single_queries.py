"""With grouped heads, FlashAttention-2 raises on a pack whose sequences have one query or none."""

import sys

import flash_attn
import torch


def attend(offsets, key_heads):
    q = torch.randn(offsets[-1], 2, 64, dtype=torch.bfloat16, device="cuda")
    k = q[:, :key_heads].contiguous()
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device="cuda")
    flash_attn.flash_attn_varlen_func(q, k, k, cu_seqlens, cu_seqlens, 1, 1)


attend([0, 1, 2], key_heads=1)
attend([0, 1, 1], key_heads=2)
print(f"flash-attn {flash_attn.__version__}, sequences of 1 and 0 tokens:", end=" ")
try:
    attend([0, 1, 1], key_heads=1)
except RuntimeError as error:
    print(error)
    sys.exit(1)
print("they are taken")
