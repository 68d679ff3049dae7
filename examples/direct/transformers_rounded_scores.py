"""Eager attention in transformers holds its scores in bf16, which a fused kernel does not."""

import sys
from types import SimpleNamespace

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

torch.manual_seed(0)
q, k, v = torch.randn(3, 1, 1, 64, 64).bfloat16()
q = q * 16  # The scores then reach about 60.
module = SimpleNamespace(num_key_value_groups=1, training=False)

exact = scaled_dot_product_attention(q.double(), k.double(), v.double())
eager = eager_attention_forward(module, q, k, v, None, scaling=64**-0.5)[0].transpose(1, 2)
fused = scaled_dot_product_attention(q, k, v)
errors = [float((o - exact).norm() / exact.norm()) for o in (eager, fused)]
print(f"transformers {transformers.__version__}: eager is off by {errors[0]:.2%},", end=" ")
print(f"and scaled_dot_product_attention by {errors[1]:.2%}")
sys.exit(errors[0] > 4 * errors[1])
