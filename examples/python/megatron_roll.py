"""megatron-core's roll_tensor, the shift of multi-token prediction, with no edit to its source."""

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import roll_tensor

import seamcheck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    torch.cuda.current_device = lambda: "cpu"  # Where roll_tensor puts its receive buffers.

TOKENS_LAST = seamcheck.Conventions(tokens_last=True)
COMMON = {"device": DEVICE, "gradients": False, "conventions": TOKENS_LAST}


@seamcheck.implements("roll", **COMMON)
def batched(x, cp_group):
    return roll_tensor(x, shifts=-1, dims=-1, cp_group=cp_group)


@seamcheck.implements("roll", **COMMON)
def any_shift(x, cp_group, shift):
    return roll_tensor(x, shifts=shift, dims=-1, cp_group=cp_group)


@seamcheck.implements("roll", padding="shift", **COMMON)
def packed(x, cp_group, cu_seqlens, cu_seqlens_padded):
    params = PackedSeqParams(
        qkv_format="thd", cu_seqlens_q=cu_seqlens, cu_seqlens_q_padded=cu_seqlens_padded
    )
    return roll_tensor(x, shifts=-1, dims=-1, cp_group=cp_group, packed_seq_params=params)
