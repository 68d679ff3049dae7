"""Megatron's `roll_tensor` takes a padded pack's real offsets for addresses."""

import sys

import megatron.core
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.multi_token_prediction import roll_tensor

tokens = torch.tensor([[1, 2, 3, 0, 4, 5, 6, 7]])  # The first of two sequences is padded.
real, padded = torch.tensor([0, 3, 7]), torch.tensor([0, 4, 8])
pack = PackedSeqParams("thd", cu_seqlens_q=real, cu_seqlens_q_padded=padded)
got = roll_tensor(tokens, shifts=-1, dims=-1, packed_seq_params=pack)[0][0].tolist()
expected = [2, 3, 0, 0, 5, 6, 7, 0]
print(f"megatron-core {megatron.core.__version__}: got {got}, expected {expected}")
sys.exit(got != expected)
