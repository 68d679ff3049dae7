"""flash-linear-attention, and the other kernels for the gated delta rule.

Ran with fla-core 0.6.2, flash-qla 0.1.3 and flashinfer-python 0.7.8. Each size compiles anew, for
a minute or more, so the adapters keep to one.
"""

import dataclasses
import functools
import os
from typing import Any

from ..declaring.conventions import Conventions
from .catalogue import HALVES, Library
from .tuning import skip_tuning_if_asked


def _prepare_fla() -> None:
    os.environ.setdefault("FLA_FLASH_QLA", "0")  # FlashQLA would take over, and has its own row.
    skip_tuning_if_asked()


FLA = Library(("fla-core", "triton", "torch"), prepare=_prepare_fla, optional=("tilelang",))

_PACK = Conventions(batch_axis=True, padding_as_tokens=True)
_DELTA: dict[str, Any] = {"dtypes": "bf16", "k": 128, "v": 128, "hk": 1, "hv": 2}


@Library(("flash-qla", "torch")).adapter(
    "flash-qla",
    "flash_qla.chunk_gated_delta_rule",
    "gdn",
    needs_gpu=True,
    conventions=_PACK,
    **_DELTA,
)
@FLA.adapter(
    "fla:gdn",
    "fla.ops.gated_delta_rule.chunk_gated_delta_rule",
    "gdn",
    needs_gpu=True,
    note="On Hopper, its backward pass refuses Triton 3.4 to 3.7.0, unless tilelang is installed.",
    refusal="Please upgrade Triton",
    conventions=_PACK,
    **_DELTA,
)
def delta_rule(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    h0: Any,
    cu_seqlens: Any,
    scale: float,
    l2norm: int,
) -> Any:
    return kernel(
        *(q, k, v, g, beta),
        scale=scale,
        initial_state=h0,
        output_final_state=True,
        use_qk_l2norm_in_kernel=bool(l2norm),
        cu_seqlens=cu_seqlens.long(),
    )


_KDA: dict[str, Any] = {"needs_gpu": True, "g_per": "channel", "conventions": _PACK, **_DELTA}
FLA.adapter("fla:kda", "fla.ops.kda.chunk_kda", "gdn", **_KDA)(delta_rule)


@FLA.adapter(
    "fla:kda-bounded",
    "fla.ops.kda.chunk_kda",
    "gdn",
    note="This is the path of safe_gate, for gates of -5 or more.",
    g_floor=-5,
    **_KDA,
)
def bounded_kda(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    h0: Any,
    cu_seqlens: Any,
    scale: float,
    l2norm: int,
) -> Any:
    bounded = functools.partial(kernel, safe_gate=True, lower_bound=-5)
    return delta_rule(bounded, q, k, v, g, beta, h0, cu_seqlens, scale, l2norm)


@Library(("flashinfer-python", "torch")).adapter(
    "flashinfer",
    "flashinfer.gdn_prefill.chunk_gated_delta_rule",
    "gdn",
    needs_gpu=True,
    note="It has no backward pass.",
    gradients=False,
    conventions=Conventions(padding_as_tokens=True, state="vk"),
    **_DELTA,
)
def prefill(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    h0: Any,
    cu_seqlens: Any,
    scale: float,
    l2norm: int,
) -> Any:
    in_log = functools.partial(kernel, gate_domain="log")
    return delta_rule(in_log, q, k, v, g, beta, h0, cu_seqlens, scale, l2norm)


@FLA.adapter(
    "fla:conv",
    "fla.modules.causal_conv1d.causal_conv1d",
    "conv1d",
    needs_gpu=True,
    dtypes=["bf16", "fp32"],
    c=64,
    w=4,
    conventions=dataclasses.replace(_PACK, wide_cache=True),
)
def convolution(
    kernel: Any, x: Any, weight: Any, bias: Any, x0: Any, activation: str, cu_seqlens: Any
) -> Any:
    return kernel(
        *(x, weight, bias),
        initial_state=x0,
        output_final_state=True,
        activation=None if activation == "none" else activation,
        cu_seqlens=cu_seqlens.long(),
    )


@FLA.adapter(
    "fla:attention",
    "fla.ops.attn.parallel_attn",
    "attention",
    needs_gpu=True,
    note="It is causal only.",
    dtypes=HALVES[0],
    causal=True,
    d=128,
    dv=128,
    hq=4,
    hkv=2,
    conventions=_PACK,
)
def attention(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    sinks: Any,
    cu_seqlens: Any,
    sliding_window: int | None,
    scale: float,
) -> Any:
    options = {"scale": scale, "window_size": sliding_window, "sink_bias": sinks}
    return kernel(q, k, v, cu_seqlens=cu_seqlens.long(), **options)


@FLA.adapter(
    "fla:dsa",
    "fla.ops.dsa.naive.naive_dsa_indexer",
    "qsa_select",
    block_size=1,
    conventions=Conventions(batch_axis=True),
)
def indexer(kernel: Any, q: Any, k_blocks: Any, weights: Any, cu_seqlens: Any, topk: int) -> Any:
    return kernel(q, k_blocks[None], weights, topk, activation="relu", cu_seqlens=cu_seqlens)
