"""Dense attention, with the arguments of flash-attention 2."""

from typing import Any

from ..core.errors import InvalidInput
from ._arguments import Tensor, autocast, index, name_of, refuse, wide
from ._ops import ops


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: tuple[int, int],
    sinks: Tensor | None,
    key_range: Tensor | None,
    return_attn_probs: bool,
    **arguments: Any,
) -> Any:
    left, right = window_size
    o, lse = ops.attention(
        *autocast(q, k, v),
        wide(sinks),
        index("key_range", key_range),
        window_left=left if left >= 0 else -1,
        window_right=right if right >= 0 else -1,
        **arguments,
    )
    return (o, lse.transpose(-1, -2), None) if return_attn_probs else o


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    key_range: Tensor | None = None,
    seqlens: Tensor | None = None,
    seqlens_k: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Any:
    """Attention over q `[B, S, Hq, D]`, k `[B, Sk, Hkv, D]` and v `[B, Sk, Hkv, Dv]`.

    It returns `o`, or with `return_attn_probs`, `(o, lse [B, Hq, S], None)`.
    """
    if dropout_p != 0 or alibi_slopes is not None:
        refuse(dropout_p=dropout_p != 0, alibi_slopes=True)
    return _attend(
        q,
        k,
        v,
        window_size,
        sinks,
        key_range,
        return_attn_probs,
        seqlens=seqlens,
        seqlens_k=None if seqlens_k is seqlens and k.shape[1] == q.shape[1] else seqlens_k,
        scale=softmax_scale,
        causal=bool(causal),
        softcap=softcap,
        deterministic=bool(deterministic),
        group=name_of(group),
        partition=partition,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    key_range: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Any:
    """Attention within each sequence of q `[T, Hq, D]`, k `[Tk, Hkv, D]` and v `[Tk, Hkv, Dv]`.

    It returns `o`, or with `return_attn_probs`, `(o, lse [Hq, T], None)`.
    """
    if dropout_p != 0 or alibi_slopes is not None or block_table is not None:
        refuse(dropout_p=dropout_p != 0, alibi_slopes=alibi_slopes is not None, block_table=True)
    if (cu_seqlens_q_padded is None) != (cu_seqlens_k_padded is None):
        raise InvalidInput("give both cu_seqlens_q_padded and cu_seqlens_k_padded, or neither")
    is_self_attention = (
        cu_seqlens_k is cu_seqlens_q
        and cu_seqlens_k_padded is cu_seqlens_q_padded
        and k.shape[0] == q.shape[0]
    )
    return _attend(
        q,
        k,
        v,
        window_size,
        sinks,
        key_range,
        return_attn_probs,
        cu_seqlens=cu_seqlens_q,
        cu_seqlens_padded=cu_seqlens_q_padded,
        cu_seqlens_k=None if is_self_attention else cu_seqlens_k,
        cu_seqlens_k_padded=None if is_self_attention else cu_seqlens_k_padded,
        max_seqlen=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        scale=softmax_scale,
        causal=bool(causal),
        softcap=softcap,
        deterministic=bool(deterministic),
        group=name_of(group),
        partition=partition,
    )
