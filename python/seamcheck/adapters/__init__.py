"""Other libraries' kernels, ready to be judged: `seamcheck.run(adapters.load("fla:gdn"))`.

Each module here calls one family of libraries. None imports its library before it is asked for.
"""

from . import flash_attention, jax, linear_attention, megatron, pytorch, transformers_layer
from .catalogue import ADAPTERS, Adapter, is_adapter, load, select

__all__ = [
    "ADAPTERS",
    "Adapter",
    "flash_attention",
    "is_adapter",
    "jax",
    "linear_attention",
    "load",
    "megatron",
    "pytorch",
    "select",
    "transformers_layer",
]
