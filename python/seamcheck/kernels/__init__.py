"""Our kernels as PyTorch functions, on CPU and CUDA tensors. This needs PyTorch 2.6 or later."""

from collections.abc import Callable
from typing import Any

from .attention import flash_attn_func, flash_attn_varlen_func
from .patching import patch
from .recurrent import causal_conv1d, chunk_gated_delta_rule
from .rows import partition, roll, rope
from .sparse import qsa, qsa_attention, qsa_compress, qsa_select
from .support import Support, supports

__all__ = [
    "Support",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "partition",
    "patch",
    "qsa",
    "qsa_attention",
    "qsa_compress",
    "qsa_select",
    "roll",
    "rope",
    "supports",
]

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: globals()[name] for name in __all__ if name not in ("Support", "patch", "supports")
}
