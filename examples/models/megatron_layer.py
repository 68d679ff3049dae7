"""A megatron-core transformer layer from its local spec, checked with padding on either side.

Its packed and context-parallel paths need Transformer Engine, which this example does without.
"""

import contextlib
import sys

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.spec_utils import build_module
from megatron.core.transformer.transformer_config import TransformerConfig

import seamcheck

WIDTH = 64
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(group):
    """Seamcheck starts torch.distributed for a function that takes `group`."""
    parallel_state.initialize_model_parallel()
    if DEVICE == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    else:  # Its attention asks for a card twice: for a buffer, and for dropout's random numbers.
        torch.cuda.current_device = lambda: "cpu"
        tensor_parallel.get_cuda_rng_tracker().fork = contextlib.nullcontext
    config = TransformerConfig(
        num_layers=1,
        hidden_size=WIDTH,
        num_attention_heads=4,
        hidden_dropout=0,
        attention_dropout=0,
        init_method_std=WIDTH**-0.5,
        use_cpu_initialization=True,
        sequence_parallel=False,
    )
    return build_module(get_gpt_layer_local_spec(), config=config).to(DEVICE)


def forward(layer, x, is_real):
    """x is [batch, length, width]. Megatron puts the batch second, and masks with True."""
    is_earlier = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    hidden = ~(is_earlier & is_real[:, None, None, :])
    output, _ = layer(x.transpose(0, 1).contiguous(), attention_mask=hidden)
    return output.transpose(0, 1)


if __name__ == "__main__":
    conventions = seamcheck.Conventions(batch_axis=True)
    result = seamcheck.check_model(build, forward, width=WIDTH, conventions=conventions)
    print(result)
    sys.exit(result.exit_code)
