"""PyTorch's own attention. Ran with 2.11, and on a CPU also with 2.16."""

import functools
from typing import Any

from ..declaring.case import Case
from ..declaring.conventions import Conventions
from .catalogue import HALVES, Library, has_tokens

TORCH = Library(("torch",))


def _sdpa_serves(case: Case) -> bool | str:
    if case.causal and case.key_layout and case.align != "top_left":
        return "is_causal is documented as top-left"
    return has_tokens(case)


def _efficient_serves(case: Case) -> bool | str:
    return _sdpa_serves(case) if case.hq == case.hkv else "it has no grouped heads"


def _fused_serves(case: Case) -> bool | str:
    if case.d != case.dv or (case.causal and case.key_layout):
        return "it needs D = Dv, and equal lengths under a causal mask"
    return _sdpa_serves(case)


def _sdpa(
    backend: str | None,
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    seqlens_k: Any,
    is_causal: bool,
    align: str,
    scale: float,
) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    if backend:
        kernel = sdpa_kernel(getattr(SDPBackend, backend))(kernel)
    return kernel(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


_FUSED_SIZES = {"d": range(8, 257, 8), "dv": range(8, 257, 8)}
_FUSED = {"dtypes": HALVES, "where": _fused_serves, **_FUSED_SIZES}
_SDPA_BACKENDS: list[tuple[str, str | None, dict[str, Any]]] = [
    ("sdpa", None, {"note": "PyTorch chooses the backend."}),
    ("sdpa-math", "MATH", {}),
    ("sdpa-flash", "FLASH_ATTENTION", {**_FUSED, "on_cpu": {"dtypes": None}}),
    (
        "sdpa-efficient",
        "EFFICIENT_ATTENTION",
        {"needs_gpu": True, "where": _efficient_serves, **_FUSED_SIZES},
    ),
    ("sdpa-cudnn", "CUDNN_ATTENTION", {"needs_gpu": True, **_FUSED}),
]
for _name, _backend, _keywords in _SDPA_BACKENDS:
    TORCH.adapter(
        f"torch:{_name}",
        "torch.nn.functional.scaled_dot_product_attention",
        "attention",
        refusal="No available kernel|No viable backend",
        conventions=Conventions(heads_first=True, padding_as_tokens=True),
        **{"where": _sdpa_serves, **_keywords},
    )(functools.partial(_sdpa, _backend))


def flash_serves(case: Case) -> bool | str:
    return has_tokens(case) if case.d == case.dv else "it needs D = Dv"


@TORCH.adapter(
    "torch:varlen",
    "torch.nn.attention.varlen.varlen_attn",
    "attention",
    needs_gpu=True,
    note="This is the FlashAttention-2 that PyTorch ships.",
    dtypes=HALVES,
    d=range(8, 257, 8),
    where=flash_serves,
    conventions=Conventions(padding_as_tokens=True, lse_heads_first=True),
)
def varlen(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens: Any,
    cu_seqlens_k: Any,
    max_seqlen: int,
    max_seqlen_k: int,
    causal: int,
    window_size: tuple[int, int],
    scale: float,
) -> Any:
    import inspect

    from torch.nn.attention.varlen import AuxRequest

    window = window_size[0], 0 if causal else window_size[1]
    options = {"return_aux": AuxRequest(lse=True), "scale": scale, "window_size": window}
    if "enable_gqa" in inspect.signature(kernel).parameters:
        options["enable_gqa"] = True
    return kernel(q, k, v, cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k, **options)


@functools.cache
def _prepared(kernel: Any, is_fused: bool) -> Any:
    import torch

    # Past these limits PyTorch raises, or leaves the code unfused.
    torch.compiler.config.recompile_limit = 10_000
    torch.compiler.config.accumulated_recompile_limit = 10_000
    return torch.compile(kernel) if is_fused else kernel


_FLEX_SIZES: dict[str, Any] = {"dtypes": "bf16", "d": 64, "dv": 64, "hq": 4, "hkv": 2}


@TORCH.adapter(
    "torch:flex",
    "torch.nn.attention.flex_attention.flex_attention",
    "attention",
    note="On a GPU each size compiles anew, so the adapter keeps to one. On a CPU it runs "
    "uncompiled, and has no backward pass.",
    formats="thd",
    **_FLEX_SIZES,
    on_cpu={"gradients": False, **dict.fromkeys(_FLEX_SIZES)},
    conventions=Conventions(heads_first=True, batch_axis=True, finite_padding=True),
)
def flex(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    sequences: Any,
    positions: Any,
    is_real: Any,
    key_range: Any,
    causal: int,
    window_size: tuple[int, int],
    scale: float,
    softcap: float,
) -> Any:
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

    tokens = len(sequences)
    left, right = (tokens if side < 0 else side for side in window_size)
    right = 0 if causal else right
    first, end = positions - left, positions + right + 1
    if key_range is not None:
        first, end = first.maximum(key_range[0, :, 0]), end.minimum(key_range[0, :, 1])

    def is_visible(batch: Any, head: Any, i: Any, j: Any) -> Any:
        together = (sequences[i] == sequences[j]) & is_real[i] & is_real[j]
        return together & (positions[j] >= first[i]) & (positions[j] < end[i])

    cap = positions.new_ones(()).float() * softcap  # A number would be compiled into the kernel.

    def capped(score: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
        return cap * (score / cap).tanh()

    options = {
        "block_mask": create_block_mask(is_visible, None, None, tokens, tokens, device=q.device),
        "score_mod": capped if softcap else None,
        "return_aux": AuxRequest(lse=True),
    }
    o, aux = _prepared(kernel, q.is_cuda)(q, k, v, scale=scale, enable_gqa=True, **options)
    return o, aux.lse
