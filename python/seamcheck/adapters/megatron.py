"""megatron-core's handling of context parallelism, and mcore-bridge's sparse attention.

Ran with megatron-core 0.16.1 and 0.21.0, and with mcore-bridge 1.8.0.
"""

import functools
import inspect
import logging
import sys
import types
from typing import Any

from ..declaring.case import Case
from ..declaring.conventions import Conventions
from .catalogue import HALVES, Library, has_tokens, torch_device
from .importing import resolve_alone


def _device() -> tuple[str, str]:
    import torch

    device, hardware = torch_device()
    if device == "cpu":
        torch.cuda.current_device = lambda: "cpu"  # Megatron makes its buffers there.
    return device, hardware


MEGATRON = Library(("megatron-core", "torch"), _device)

_ROLL: dict[str, Any] = {
    "kernel": "megatron.core.transformer.multi_token_prediction.roll_tensor",
    "op": "roll",
    "note": "It is documented for a shift of -1 alone.",
    "gradients": False,
    "max_ranks": 4,
    "conventions": Conventions(tokens_last=True),
}


def _if_taken(kernel: Any, **keywords: Any) -> dict[str, Any]:
    """Those that this version has."""
    taken = inspect.signature(kernel).parameters
    return {name: value for name, value in keywords.items() if name in taken}


@functools.cache
def _config(**fields: Any) -> Any:
    from megatron.core.transformer import TransformerConfig

    return TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, **fields)


def _pack(cu_seqlens: Any, cu_seqlens_padded: Any) -> Any:
    from megatron.core.packed_seq_params import PackedSeqParams

    return PackedSeqParams("thd", cu_seqlens_q=cu_seqlens, cu_seqlens_q_padded=cu_seqlens_padded)


@MEGATRON.adapter("megatron:roll", **_ROLL)
def roll(kernel: Any, x: Any, group: Any) -> Any:
    return kernel(x, shifts=-1, dims=-1, cp_group=group)


def _packed_roll_serves(case: Case) -> bool | str:
    if case.layout.tail:
        return "rows past the last sequence are documented to roll as one more"
    is_zigzag = case.cp > 1 and case.partition == "zigzag"
    if case.layout.is_padded and case.padding != ("shift" if is_zigzag else "fill"):
        return "padding is shifted in zigzag shards, and filled otherwise"
    return has_tokens(case)


@MEGATRON.adapter("megatron:roll-packed", where=_packed_roll_serves, **_ROLL)
def roll_packed(
    kernel: Any, x: Any, cu_seqlens: Any, cu_seqlens_padded: Any, padding: str, group: Any
) -> Any:
    pack = _pack(cu_seqlens, cu_seqlens_padded)
    return kernel(x, shifts=-1, dims=-1, cp_group=group, packed_seq_params=pack)


@MEGATRON.adapter(
    "megatron:roll-contiguous", partitions="contiguous", where=_packed_roll_serves, **_ROLL
)
def roll_contiguous(
    kernel: Any, x: Any, cu_seqlens: Any, cu_seqlens_padded: Any, fill: float, group: Any
) -> Any:
    pack = _pack(cu_seqlens, cu_seqlens_padded)
    return kernel(x, -1, -1, group, pack, cp_layout="contiguous", fill_value=fill)


@MEGATRON.adapter(
    "megatron:split",
    "megatron.core.utils.get_batch_on_this_cp_rank",
    "partition",
    note="Its split of a pack is Transformer Engine's, and is not called.",
    gradients=False,
    max_ranks=4,
    padded=True,
)
def split(kernel: Any, x: Any, group: Any) -> Any:
    return kernel({"tokens": x}, cp_group=group, **_if_taken(kernel, dynamic_cp=False))["tokens"]


@MEGATRON.adapter(
    "megatron:rope",
    "megatron.core.models.common.embeddings.rope_utils.apply_rotary_pos_emb",
    "rope",
    note="This is the unfused path, on a pack.",
    max_ranks=4,
    conventions=Conventions(padding_as_tokens=True),
)
def rope(
    kernel: Any,
    x: Any,
    inv_freq: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    factor: float,
    pairs: str,
    group: Any,
) -> Any:
    from megatron.core.models.common.embeddings import RotaryEmbedding

    config = _config(rotary_interleaved=pairs == "adjacent", apply_rope_fusion=False)
    embedding = RotaryEmbedding(2 * len(inv_freq), 1, pairs == "adjacent", cp_group=group)
    embedding.inv_freq = inv_freq
    angles = embedding.get_emb(max_seqlen)
    longest = _if_taken(kernel, max_seqlen=max_seqlen)
    return kernel(x, angles, config, cu_seqlens, mscale=factor, cp_group=group, **longest)


def _step_loss(kernel: Any, x: Any, mask: Any, is_real: Any, cp: int, per_token: bool) -> Any:
    """The loss function that it calls is the trainer's, which gives a sum and a count."""
    import torch

    counts = is_real if mask is None else is_real & (mask != 0)

    def sum_and_count(losses: Any) -> Any:
        return torch.where(counts, losses.float(), 0).sum(), counts.sum(), {}

    config = _config(calculate_per_token_loss=per_token)
    return kernel(None, x, sum_and_count, config, None, False, 1, [], cp, True)


_LOSS: dict[str, Any] = {
    "kernel": "megatron.core.pipeline_parallel.schedules.forward_step_calc_loss",
    "op": "loss",
    "max_ranks": 4,
}


@MEGATRON.adapter(
    "megatron:loss",
    note="This is the default, without calculate_per_token_loss.",
    conventions=Conventions(loss="mean", gradients="averaged"),
    **_LOSS,
)
def loss(kernel: Any, x: Any, mask: Any, is_real: Any, group: Any) -> Any:
    return _step_loss(kernel, x, mask, is_real, group.size(), per_token=False)[0]


@MEGATRON.adapter(
    "megatron:loss-per-token",
    note="The adapter divides by the count of all ranks, as finalize_model_grads would.",
    conventions=Conventions(loss="share"),
    **_LOSS,
)
def loss_per_token(kernel: Any, x: Any, mask: Any, is_real: Any, group: Any) -> Any:
    import torch.distributed as dist

    total, count = _step_loss(kernel, x, mask, is_real, group.size(), per_token=True)
    dist.all_reduce(count, group=group)
    return total / count.clamp(min=1), count


def _resolve_bridge(name: str) -> Any:
    """The kernel's module takes two helpers, and would import all of Megatron with them."""
    helpers: Any = types.SimpleNamespace(get_logger=logging.getLogger, get_env_args=None)
    sys.modules.setdefault("mcore_bridge.utils", helpers)
    try:
        return resolve_alone(name)
    finally:
        if sys.modules["mcore_bridge.utils"] is helpers:
            del sys.modules["mcore_bridge.utils"]


@Library(("mcore-bridge", "triton", "torch"), resolve=_resolve_bridge).adapter(
    "mcore-bridge",
    "mcore_bridge.model.modules.kernels.qsa_kernels.qsa_sparse_attention",
    "qsa_attention",
    needs_gpu=True,
    note="The adapter imports the kernel's module alone, so it needs no Transformer Engine.",
    dtypes=HALVES[0],
    d=128,
    dv=128,
    hq=4,
    hkv=2,
    block_size=4,
    conventions=Conventions(blocks="tokens", ids_from="pack"),
)
def sparse_attention(
    kernel: Any, q: Any, k: Any, v: Any, blocks: Any, cu_seqlens: Any, scale: float, block_size: int
) -> Any:
    return kernel(q, k, v, blocks.long(), scale, block_size, cu_seqlens)
