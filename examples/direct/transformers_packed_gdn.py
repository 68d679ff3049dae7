"""transformers' fallback for the gated delta rule takes `cu_seqlens`, and ignores it."""

import sys

import torch
import transformers
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 8, 1, 16)
inputs = q, k, v, torch.full((1, 8, 1), -0.01), torch.full((1, 8, 1), 0.5)


def run(q, k, v, g, beta, **more):
    options = {"g": g, "beta": beta, "use_qk_l2norm_in_kernel": True, **more}
    return torch_chunk_gated_delta_rule(q, k, v, **options)[0]


print(f"transformers {transformers.__version__}:", end=" ")
alone = run(*(x[:, 5:] for x in inputs))
try:
    packed = run(*inputs, cu_seqlens=torch.tensor([0, 5, 8]))[:, 5:]
except Exception as error:
    print(f"it refuses the pack: {error}")
    sys.exit(0 if "packed sequences" in str(error) else 2)
error = float((packed - alone).norm() / alone.norm())
print(f"the second sequence of a pack differs from itself alone by {error:.0%}")
sys.exit(error > 1e-4)
