"""FlashQLA raises on a pack that has an empty sequence."""

import sys

import torch
from flash_qla import chunk_gated_delta_rule

torch.manual_seed(0)
q, k = torch.randn(2, 1, 5, 1, 128, dtype=torch.bfloat16, device="cuda") / 11
v = torch.randn(1, 5, 2, 128, dtype=torch.bfloat16, device="cuda")
g, beta = torch.rand(2, 1, 5, 2, device="cuda")
cu_seqlens = torch.tensor([0, 0, 5], device="cuda")
try:
    chunk_gated_delta_rule(q, k, v, -g, beta, output_final_state=True, cu_seqlens=cu_seqlens)
except ValueError as error:
    sys.exit(f"sequences of 0 and 5 tokens: {error!r}")
print("sequences of 0 and 5 tokens are taken")
