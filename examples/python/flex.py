"""PyTorch's FlexAttention over a pack, with a mask that keeps the sequences apart."""

import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import seamcheck

ON_GPU = torch.cuda.is_available()
torch.compiler.config.recompile_limit = 10_000  # Each shape compiles anew.
attend = torch.compile(flex_attention, dynamic=False) if ON_GPU else flex_attention


@seamcheck.implements(
    "attention",
    formats="thd",
    device="cuda" if ON_GPU else "cpu",
    gradients=ON_GPU,  # It has no backward pass on a CPU.
    where=lambda case: sum(case.layout.lengths) > 0 and (not ON_GPU or min(case.d, case.dv) >= 16),
    conventions=seamcheck.Conventions(heads_first=True, batch_axis=True, finite_padding=True),
)
def flex(q, k, v, sequences, is_real, causal, window_left, window_right, scale):
    tokens = len(sequences)
    left = tokens if window_left < 0 else window_left
    right = 0 if causal else tokens if window_right < 0 else window_right

    def is_visible(batch, head, i, j):
        together = (sequences[i] == sequences[j]) & is_real[i] & is_real[j]
        return together & (j >= i - left) & (j <= i + right)

    mask = create_block_mask(is_visible, None, None, tokens, tokens, device=q.device)
    wanted = AuxRequest(lse=True)
    o, aux = attend(q, k, v, block_mask=mask, scale=scale, enable_gqa=True, return_aux=wanted)
    return o, aux.lse
