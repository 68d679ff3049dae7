"""The layers of the Qwen hybrids that mix tokens, over a pack.

Each function stands in for a module's method. In a call with a cache it calls the module's own.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from transformers.integrations.accelerate import force_accelerate_hooks

from .._arguments import Tensor, name_of, refuse
from .._ops import ops
from ..recurrent import causal_conv1d, chunk_gated_delta_rule
from ..rows import roll
from ..sparse import qsa_attention, qsa_select
from .methods import StandIn
from .pack import CACHED, Pack, require_pack

# Offloaded weights come back only when their module is called, and we never call this one.
_with_convolution_weights: Callable[[StandIn], StandIn] = force_accelerate_hooks("conv1d")


def gated_delta_net(
    layer: Any,
    own: Any,
    hidden_states: Tensor,
    *rest: Any,
    seamcheck_pack: Any = None,
    **others: Any,
) -> Tensor:
    if (pack := require_pack(layer, seamcheck_pack)) is None:
        return own(hidden_states, *rest, **others)
    return _delta_net_over(layer, hidden_states, pack)


@_with_convolution_weights
def _delta_net_over(layer: Any, hidden_states: Tensor, pack: Pack) -> Tensor:
    pack.refuse_holes(layer)
    x = pack.rows(hidden_states)[None]
    if hasattr(layer, "in_proj_qkvz"):
        *parts, z, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        )
        qkv = torch.cat([part.flatten(2) for part in parts], dim=-1)
    else:
        qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x)
        b, a = layer.in_proj_b(x), layer.in_proj_a(x)
    taps = layer.conv1d.weight.squeeze(1)
    qkv, _ = causal_conv1d(qkv, taps, layer.conv1d.bias, activation=layer.activation, **pack.layout)
    q, k, v = qkv.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=-1)
    o, _ = chunk_gated_delta_rule(
        q.unflatten(-1, (-1, layer.head_k_dim)),
        k.unflatten(-1, (-1, layer.head_k_dim)),
        v.unflatten(-1, (-1, layer.head_v_dim)),
        -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias),
        b.float().sigmoid(),
        use_qk_l2norm_in_kernel=True,
        max_seqlen=pack.longest,
        **pack.layout,
    )
    gated = layer.norm(o.reshape(-1, layer.head_v_dim), z.reshape(-1, layer.head_v_dim))
    return layer.out_proj(pack.batch(gated.reshape(-1, layer.value_dim)))


def rotation_of(layer: Any) -> Any:
    return sys.modules[type(layer).__module__].apply_rotary_pos_emb


def _block_starts(pack: Pack, block_size: int, tokens: int, device: torch.device) -> Tensor:
    """The first row of each complete block, and then other rows, up to the most blocks possible."""
    offsets = pack.cu_seqlens.to(device, non_blocking=True)
    padded = offsets if pack.cu_seqlens_padded is None else pack.cu_seqlens_padded
    first_blocks = F.pad((offsets.diff() // block_size).cumsum(0), (1, 0))
    blocks = torch.arange(tokens // block_size, device=device)
    sequences = torch.searchsorted(first_blocks[1:], blocks, right=True)
    starts = padded.to(device, non_blocking=True)[sequences]
    return (starts + (blocks - first_blocks[sequences]) * block_size).clamp(max=tokens - block_size)


def _select(indexer: Any, rotate: Any, x: Tensor, cos: Tensor, sin: Tensor, pack: Pack) -> Tensor:
    """It turns by the model's own tables, and so serves scaled and multimodal positions too."""
    size = indexer.compress_ratio
    heads = indexer.index_qk_proj(x).unflatten(-1, (-1, indexer.index_head_dim))
    q = rotate(indexer.q_layernorm(heads[:, :-1]), cos=cos, sin=sin, unsqueeze_dim=1)
    keys = heads[:, -1]
    if pack.group is not None:  # A block may lie on several ranks. This adjoint gathers the shards.
        keys, cos, sin = ops.partition_backward(
            torch.cat([keys, cos, sin], dim=-1),
            pack.cu_seqlens,
            pack.cu_seqlens_padded,
            group=name_of(pack.group),
            partition=pack.partition,
        ).split([keys.shape[-1], cos.shape[-1], sin.shape[-1]], dim=-1)
    starts = _block_starts(pack, size, len(keys), x.device)
    pooled = keys[starts[:, None] + torch.arange(size, device=x.device)].float().mean(1)
    pooled = indexer.k_layernorm(pooled.to(heads.dtype))
    k_blocks = rotate(pooled[:, None], cos=cos[starts], sin=sin[starts], unsqueeze_dim=1)[:, 0]
    return qsa_select(
        q,
        k_blocks,
        block_size=size,
        topk=indexer.token_budget // size,
        max_seqlen=pack.longest,
        **pack.layout,
    )


def sparse_attention(
    layer: Any,
    own: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    *rest: Any,
    seamcheck_pack: Any = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if (pack := require_pack(layer, seamcheck_pack)) is None:
        others["seamcheck_pack"] = CACHED
        return own(hidden_states, position_embeddings, *rest, **others)
    pack.refuse_holes(layer)
    refuse(attention_dropout=layer.training and layer.attention_dropout > 0)
    x, rotate = pack.rows(hidden_states), rotation_of(layer)
    cos, sin = (pack.rows(table.expand(*pack.shape, -1)) for table in position_embeddings)
    q, gate = layer.q_proj(x).unflatten(-1, (-1, 2 * layer.head_dim)).chunk(2, dim=-1)
    k = layer.k_norm(layer.k_proj(x).unflatten(-1, (-1, layer.head_dim)))
    q, k = rotate(layer.q_norm(q), k, cos, sin, unsqueeze_dim=1)
    with torch.no_grad():
        blocks = _select(layer.indexer, rotate, x, cos, sin, pack)
    o, _ = qsa_attention(
        q,
        k,
        layer.v_proj(x).unflatten(-1, (-1, layer.head_dim)),
        blocks,
        block_size=layer.indexer.compress_ratio,
        scale=layer.scaling,
        max_seqlen=pack.longest,
        **pack.layout,
    )
    return layer.o_proj(pack.batch((o * gate.sigmoid()).flatten(1))), None


# The per-layer embedding looks back too, with n-grams and a dilated convolution. It is given no
# keywords, so the pack comes with its token ids, and goes on to its parts in place of the cache.


def hand_pack_to_embedding(layer: Any, args: Any, keywords: dict[str, Any]) -> Any:
    if not isinstance(pack := keywords.get("seamcheck_pack"), Pack):
        return None
    return args, {**keywords, "ple_input_ids": (keywords["ple_input_ids"], pack)}


def layer_embedding(
    layer: Any, own: Any, hidden_states: Tensor, ids: Any, *rest: Any, **others: Any
) -> Any:
    if isinstance(ids, tuple):
        return own(hidden_states, *ids)
    return own(hidden_states, ids, *rest, **others)


def ngram_embedding(layer: Any, own: Any, ids: Tensor, pack: Any, **others: Any) -> Tensor:
    if not isinstance(pack, Pack):
        return own(ids, pack, **others)
    rows = pack.rows(ids)
    shifts = range(layer.ngram_size - 1, -1, -1)
    ngrams = [roll(rows, shift=shift, fill=layer.eos_token_id, **pack.layout) for shift in shifts]
    return pack.batch(own(torch.stack(ngrams, dim=1), None)[:, -1])


@_with_convolution_weights
def dilated_convolution(layer: Any, own: Any, x: Tensor, pack: Any, **others: Any) -> Tensor:
    if not isinstance(pack, Pack):
        return own(x, pack, **others)
    gap = layer.conv1d.dilation[0] - 1
    taps = F.pad(layer.conv1d.weight.transpose(1, 2), (gap, 0)).flatten(1)[:, gap:]
    y, _ = causal_conv1d(
        pack.rows(x)[None], taps, layer.conv1d.bias, activation="silu", **pack.layout
    )
    return pack.batch(y[0])


def is_delta_net(module: Any) -> bool:
    return re.fullmatch(r"Qwen\w+GatedDeltaNet", type(module).__name__) is not None


def replacements(module: Any) -> list[tuple[Any, dict[str, StandIn]]]:
    """For a layer of a Qwen hybrid: each module, and what stands in for its methods."""
    name = type(module).__name__
    if is_delta_net(module):
        return [(module, {"forward": gated_delta_net})]
    if re.fullmatch(r"Qwen\w+Attention", name) and hasattr(module, "indexer"):
        return [(module, {"forward": sparse_attention})]
    if re.fullmatch(r"Qwen\w+PLELayer", name):
        return [
            (module, {"forward": layer_embedding, "_short_conv": dilated_convolution}),
            (module.ple_embedding, {"forward": ngram_embedding}),
        ]
    return []
