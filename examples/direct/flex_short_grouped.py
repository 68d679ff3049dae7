"""FlexAttention does not compile for a short sequence with grouped heads and a block mask."""

import sys

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def attend(tokens):
    q = torch.randn(1, 4, tokens, 64, dtype=torch.bfloat16, device="cuda")
    k = q[:, :2].contiguous()
    causal = create_block_mask(lambda batch, head, i, j: j <= i, None, None, tokens, tokens)
    torch.compile(flex_attention, dynamic=False)(q, k, k, block_mask=causal, enable_gqa=True)


attend(64)
print(f"torch {torch.__version__}: 64 tokens compile, and 68", end=" ")
try:
    attend(68)
except RuntimeError as error:
    print(f"raise {str(error)[:80]}")
    sys.exit(1)
print("do too")
