"""FlashAttention, and the rings that are built on it.

Ran with flash-attn 2.8.3, flash-attn-4 4.0.0b43, ring-flash-attn 0.1.8 and yunchang 0.6.4.
"""

from typing import Any

from ..declaring.conventions import Conventions
from .catalogue import HALVES, Library
from .importing import resolve_alone
from .pytorch import flash_serves

_PACKED: dict[str, Any] = {
    "needs_gpu": True,
    "dtypes": HALVES,
    "where": flash_serves,
    "conventions": Conventions(padding_as_tokens=True, lse_heads_first=True),
}


@Library(("flash-attn", "torch")).adapter(
    "flash-attn",
    "flash_attn.flash_attn_varlen_func",
    "attention",
    d=range(1, 257),
    deterministic=True,
    **_PACKED,
)
def second(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens: Any,
    cu_seqlens_k: Any,
    max_seqlen: int,
    max_seqlen_k: int,
    is_causal: bool,
    window_size: tuple[int, int],
    scale: float,
    softcap: float,
    deterministic: bool,
) -> Any:
    return kernel(
        *(q, k, v, cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k),
        softmax_scale=scale,
        causal=is_causal,
        window_size=window_size,
        softcap=softcap,
        deterministic=deterministic,
        return_attn_probs=True,
    )[:2]


@Library(("flash-attn-4", "torch")).adapter(
    "flash-attn-4",
    "flash_attn.cute.flash_attn_varlen_func",
    "attention",
    note="Each size compiles anew, so the adapter keeps to one.",
    refusal="not supported|not yet supported",
    d=128,
    hq=4,
    hkv=2,
    deterministic=True,
    **_PACKED,
)
def fourth(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens: Any,
    cu_seqlens_k: Any,
    max_seqlen: int,
    max_seqlen_k: int,
    is_causal: bool,
    window_size: tuple[int, int],
    scale: float,
    softcap: float,
    sinks: Any,
    deterministic: bool,
) -> Any:
    return kernel(
        *(q, k, v),
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen,
        max_seqlen_k=max_seqlen_k,
        softmax_scale=scale,
        causal=is_causal,
        window_size=tuple(None if side < 0 else side for side in window_size),
        softcap=softcap,
        learnable_sink=sinks,
        deterministic=deterministic,
        return_lse=True,
    )


@Library(("ring-flash-attn", "flash-attn", "torch"), resolve=resolve_alone).adapter(
    "ring-flash-attn",
    "ring_flash_attn.zigzag_ring_flash_attn_varlen.zigzag_ring_flash_attn_varlen_func",
    "attention",
    needs_gpu=True,
    note="Its zigzag ring is documented as causal only, with no window. The package does not "
    "import beside transformers 5, so the adapter imports the ring's module alone.",
    dtypes=HALVES,
    d=range(8, 257, 8),
    causal=True,
    cp=[2, 3, 4],
    where=flash_serves,
    conventions=Conventions(padding_as_tokens=True, local_offsets=True),
)
def zigzag_ring(
    kernel: Any, q: Any, k: Any, v: Any, cu_seqlens: Any, max_seqlen: int, scale: float, group: Any
) -> Any:
    return kernel(q, k, v, cu_seqlens, max_seqlen, softmax_scale=scale, causal=True, group=group)


@Library(("yunchang", "torch")).adapter(
    "yunchang",
    "yunchang.ring.ring_flash_attn_func",
    "attention",
    note="This is its ring with AttnType.TORCH_MATH, which has no backward pass.",
    gradients=False,
    cp=[1, 2, 3, 4],
    partitions="contiguous",
    where=lambda case: flash_serves(case) if case.hq == case.hkv else "it has no grouped heads",
    conventions=Conventions(padding_as_tokens=True),
)
def ring(kernel: Any, q: Any, k: Any, v: Any, is_causal: bool, scale: float, group: Any) -> Any:
    from yunchang.kernels import AttnType

    options = {"softmax_scale": scale, "causal": is_causal, "attn_type": AttnType.TORCH_MATH}
    return kernel(q, k, v, group=group, **options)
