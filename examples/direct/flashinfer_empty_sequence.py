"""FlashInfer's gated delta rule leaves the final state of an empty sequence unwritten."""

import sys

import torch
from flashinfer.gdn_prefill import chunk_gated_delta_rule

torch.manual_seed(0)
q, k, v = torch.randn(3, 5, 1, 128, dtype=torch.bfloat16, device="cuda") / 11
v = v.repeat(1, 2, 1)
h0 = torch.randn(2, 2, 128, 128, device="cuda")
cu_seqlens = torch.tensor([0, 0, 5], device="cuda")  # Its manual calls the empty one legal.

# The allocator hands this block out again, for the final state.
torch.full_like(h0, 7)
_, ht = chunk_gated_delta_rule(
    q, k, v, initial_state=h0, output_final_state=True, cu_seqlens=cu_seqlens
)
print("an empty sequence starts from", h0[0, 0, 0, :3].tolist())
print("and ends with", ht[0, 0, 0, :3].tolist())
sys.exit(not torch.equal(ht[0], h0[0]))
