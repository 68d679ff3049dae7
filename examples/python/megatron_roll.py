"""megatron-core's roll_tensor: through its adapters, and with shifts that it does not promise."""

from megatron.core.transformer.multi_token_prediction import roll_tensor

import seamcheck
from seamcheck import adapters

batched = adapters.load("megatron:roll")
packed = adapters.load("megatron:roll-packed")


@seamcheck.implements(
    "roll",
    device=batched.declaration.device,
    gradients=False,
    conventions=seamcheck.Conventions(tokens_last=True),
)
def any_shift(x, cp_group, shift):
    return roll_tensor(x, shifts=shift, dims=-1, cp_group=cp_group)
