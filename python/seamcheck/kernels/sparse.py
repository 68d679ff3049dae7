"""Sparse attention, with the names and shapes of our ops.

With `cu_seqlens` the tensors start with one axis of tokens, and otherwise with batch and tokens.
"""

from typing import Any

from ._arguments import Tensor, autocast, index, name_of, wide
from ._ops import ops


def qsa_compress(
    k: Tensor,
    weight: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    block_size: int = 4,
    rope_dim: int = 64,
    rope_theta: float = 1e7,
    eps: float = 1e-6,
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Tensor:
    """The blocks of all sequences, followed by rows of 0. They have no gradient."""
    return ops.qsa_compress(
        *autocast(k.detach()),
        wide(weight.detach()),
        cu_seqlens,
        cu_seqlens_padded,
        seqlens,
        block_size=block_size,
        rope_dim=rope_dim,
        rope_theta=rope_theta,
        eps=eps,
        group=name_of(group),
        partition=partition,
    )


def qsa_select(
    q: Tensor,
    k_blocks: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    block_size: int = 4,
    topk: int = 512,
    weights: Tensor | None = None,
    max_seqlen: int | None = None,
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Tensor:
    """The ids of each query's best blocks. `k_blocks` may have rows to spare."""
    return ops.qsa_select(
        *autocast(q, k_blocks),
        wide(weights),
        cu_seqlens,
        cu_seqlens_padded,
        seqlens,
        max_seqlen,
        block_size=block_size,
        topk=topk,
        group=name_of(group),
        partition=partition,
    )


def qsa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    block_size: int = 4,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    max_seqlen: int | None = None,
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> tuple[Tensor, Tensor]:
    """Returns `o` and `lse`."""
    return ops.qsa_attention(
        *autocast(q, k, v),
        index("blocks", blocks),
        wide(sinks),
        cu_seqlens,
        cu_seqlens_padded,
        seqlens,
        max_seqlen,
        block_size=block_size,
        scale=scale,
        softcap=softcap,
        deterministic=bool(deterministic),
        group=name_of(group),
        partition=partition,
    )


def qsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    index_q_weight: Tensor,
    index_k_weight: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    block_size: int = 4,
    topk: int = 512,
    scale: float | None = None,
    rope_dim: int = 64,
    rope_theta: float = 1e7,
    eps: float = 1e-6,
    deterministic: bool = False,
    max_seqlen: int | None = None,
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> tuple[Tensor, Tensor, Tensor]:
    """The whole layer. It returns `blocks`, `o` and `lse`, and the indexer gets no gradient."""
    o, lse, blocks = ops.qsa(
        *autocast(q, k, v, index_q.detach(), index_k.detach()),
        wide(index_q_weight.detach()),
        wide(index_k_weight.detach()),
        cu_seqlens,
        cu_seqlens_padded,
        seqlens,
        max_seqlen,
        block_size=block_size,
        topk=topk,
        scale=scale,
        rope_dim=rope_dim,
        rope_theta=rope_theta,
        eps=eps,
        deterministic=bool(deterministic),
        group=name_of(group),
        partition=partition,
    )
    return blocks, o, lse
