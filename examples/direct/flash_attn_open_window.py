"""With more queries than keys, FlashAttention-2 closes a window that is open to the right."""

import sys

import flash_attn
import torch

queries, keys, left = 8, 4, 1
q = torch.zeros(1, queries, 1, 64, dtype=torch.bfloat16, device="cuda")
v = torch.arange(1, keys + 1).to(q).view(1, keys, 1, 1).repeat(1, 1, 1, 64)
got = flash_attn.flash_attn_func(q, q[:, :keys], v, window_size=(left, -1))[0, :, 0, 0].tolist()

# All scores are 0, so a query gets the mean of the values from its window's left edge on.
edges = [max(i + keys - queries - left, 0) for i in range(queries)]
expected = [(edge + 1 + keys) / 2 for edge in edges]
print(f"flash-attn {flash_attn.__version__}: got {got}, expected {expected}")
sys.exit(got != expected)
