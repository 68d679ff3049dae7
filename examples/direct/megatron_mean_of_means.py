"""By default, Megatron divides each cp rank's loss by that rank's own count of tokens."""

import sys

import megatron.core
import torch
from megatron.core.pipeline_parallel.schedules import forward_step_calc_loss
from megatron.core.transformer import TransformerConfig

config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)


def gradient(*masks):
    """Of the step's loss by each token's loss, after the trainer's average over the ranks."""
    weights = []
    for mask in map(torch.tensor, masks):

        def sum_and_count(losses, mask=mask):
            return (losses * mask).sum(), mask.sum(), {}

        losses = torch.ones(len(mask), requires_grad=True)
        arguments = None, losses, sum_and_count, config, None, False, 1, [], len(masks), True
        forward_step_calc_loss(*arguments)[0].backward()
        weights += (losses.grad[mask != 0] / len(masks)).tolist()
    return [round(weight, 3) for weight in weights]


# One sequence, whose first three tokens are a prompt. Zigzag gives rank 0 the two ends.
whole, sharded = gradient([0, 0, 0, 1, 1, 1, 1, 1]), gradient([0, 0, 1, 1], [0, 1, 1, 1])
print(f"megatron-core {megatron.core.__version__}: tokens weigh {whole} at cp 1, {sharded} at cp 2")
sys.exit(whole != sharded)
