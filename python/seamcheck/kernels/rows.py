"""The ops that move or turn rows, with the names and shapes of our ops.

With `cu_seqlens` the tensors start with one axis of tokens, and otherwise with batch and tokens.
"""

import math
from typing import Any

import torch

from ..core.errors import InvalidInput, Unsupported
from ._arguments import Tensor, autocast, index, name_of, wide
from ._ops import ops


def _check_batch_axis(x: Tensor, cu_seqlens: Tensor) -> None:
    """Only the offsets tell `[1, T]` from one token, and reading those on a card would wait."""
    if torch.compiler.is_compiling() or type(cu_seqlens) is not Tensor or not cu_seqlens.is_cpu:
        return
    if len(x) == 1 and (cu_seqlens > 1).any():
        raise InvalidInput(
            f"x has the shape {list(x.shape)}, but with cu_seqlens its first axis must be the "
            "tokens; drop the batch axis"
        )


def _move(op: Any, x: Tensor, cu_seqlens: Tensor | None, **arguments: Any) -> Tensor:
    """The op takes rows of one axis, and booleans as bytes."""
    leading = 2 if cu_seqlens is None else 1
    if x.dim() < leading:
        raise InvalidInput(f"x has the shape {list(x.shape)}, but needs {leading} axes of tokens")
    if cu_seqlens is not None and x.dim() > 1 and arguments["group"] is None:
        _check_batch_axis(x, cu_seqlens)
    if x.dim() == leading + 1 and x.dtype != torch.bool:
        return op(x, cu_seqlens, **arguments)
    rows = x.reshape(*x.shape[:leading], math.prod(x.shape[leading:]))
    is_mask = x.dtype == torch.bool
    y = op(rows.to(torch.uint8) if is_mask else rows, cu_seqlens, **arguments)
    return (y.bool() if is_mask else y).reshape(*y.shape[:leading], *x.shape[leading:])


def roll(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    shift: int = -1,
    fill: float = 0,
    padding: str = "fill",
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Tensor:
    """Shifts each sequence, so that by default a token gets its successor. Nothing wraps around."""
    return _move(
        ops.roll,
        x,
        cu_seqlens,
        cu_seqlens_padded=cu_seqlens_padded,
        seqlens=seqlens,
        shift=shift,
        fill=fill,
        padding=padding,
        group=name_of(group),
        partition=partition,
    )


def partition(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    cu_seqlens_padded: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Tensor:
    """This rank's shard of x, which is whole on every rank."""
    arguments = {
        "cu_seqlens_padded": cu_seqlens_padded,
        "group": name_of(group),
        "partition": partition,
    }
    axis = 1 if cu_seqlens is None else 0
    if group is None or not x.requires_grad or x.dim() <= axis:
        return _move(ops.partition, x, cu_seqlens, **arguments)
    # The op's adjoint gathers all shards. Each rank's own x must get the gradient of its own rows.
    rows = torch.arange(x.shape[axis], device=x.device).reshape((1,) * axis + (-1,))
    own = _move(ops.partition, rows, cu_seqlens, **arguments)
    return x.index_select(axis, own.flatten())


def rope(
    x: Tensor,
    inv_freq: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    positions: Tensor | None = None,
    axis: Tensor | None = None,
    factor: float = 1.0,
    pairs: str = "half",
    channels: str = "first",
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
) -> Tensor:
    """Turns pair i of each head by `position * inv_freq[i]`."""
    if inv_freq is not None and inv_freq.requires_grad and torch.is_grad_enabled():
        raise Unsupported("rope has no gradient for inv_freq")
    return ops.rope(
        *autocast(x),
        wide(inv_freq),
        index("positions", positions),
        index("axis", axis),
        cu_seqlens,
        cu_seqlens_padded,
        seqlens,
        factor=factor,
        pairs=pairs,
        channels=channels,
        group=name_of(group),
        partition=partition,
    )
