"""Our entries in transformers' AttentionInterface."""

import functools
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from ...core.errors import Unsupported
from .._arguments import Tensor, refuse
from ..attention import flash_attn_varlen_func
from .pack import require_pack

# By the implementation that serves a call with a cache.
IMPLEMENTATIONS = {"sdpa": "seamcheck", "eager": "seamcheck_eager"}
_POSITIONS = ("position_ids", "cache_position", "position_embeddings")


def _has_window(layer: Any) -> bool:
    config = layer.config
    if kinds := getattr(config, "layer_types", None):
        return kinds[layer.layer_idx] == "sliding_attention"
    return bool(getattr(config, "sliding_window", None))


def needs_eager(layer: Any) -> bool:
    """sdpa has neither a softcap nor sinks."""
    has_softcap = bool(getattr(layer, "attn_logit_softcapping", None))
    return has_softcap or getattr(layer, "sinks", None) is not None


def _attention(
    otherwise: str,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    seamcheck_pack: Any = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    is_stand_in = attention_mask is not None and attention_mask.shape[0] == 0
    if (pack := require_pack(layer, seamcheck_pack)) is None:
        if is_stand_in:
            raise Unsupported(f"{type(layer).__name__} does not pass its keywords to attention")
        if otherwise == "sdpa" and (keywords.get("softcap") or keywords.get("s_aux") is not None):
            raise Unsupported(
                "sdpa would drop the softcap or the sinks in a call with a cache; "
                "set the model's attention to eager, and call patch again"
            )
        eager = getattr(sys.modules[type(layer).__module__], "eager_attention_forward", None)
        own = AttentionInterface().get_interface(otherwise, eager)
        return own(layer, query, key, value, attention_mask, **keywords)

    if "sliding_window" not in keywords and _has_window(layer):
        raise Unsupported(f"{type(layer).__name__} does not pass its sliding_window to attention")
    window, is_causal = keywords.pop("sliding_window", None), keywords.pop("is_causal", None)
    sinks = keywords.pop("s_aux", None)
    if window:
        pack.refuse_holes(layer)
    refuse(
        attention_mask=attention_mask is not None and not is_stand_in,
        attention_dropout=bool(keywords.get("dropout")),
        is_causal=not (layer.is_causal if is_causal is None else is_causal),
        # Such as a bias or a selection, which the layer has added.
        **{
            name: torch.is_tensor(given) and name not in _POSITIONS + pack.from_caller
            for name, given in keywords.items()
        },
    )
    q, k, v = (pack.rows(heads.transpose(1, 2)) for heads in (query, key, value))
    o = flash_attn_varlen_func(
        q,
        k,
        v,
        pack.cu_seqlens,
        pack.cu_seqlens,
        pack.longest,
        pack.longest,
        softmax_scale=keywords.get("scaling"),
        causal=True,
        window_size=(window - 1 if window else -1, -1),
        softcap=keywords.get("softcap") or 0.0,
        sinks=sinks,
        cu_seqlens_q_padded=pack.cu_seqlens_padded,
        cu_seqlens_k_padded=pack.cu_seqlens_padded,
        **pack.sharding,
    )
    return pack.batch(o), None


for _otherwise, _name in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, functools.partial(_attention, _otherwise))
    AttentionMaskInterface.register(_name, AttentionMaskInterface()[_otherwise])
