"""What the functions do to their arguments before they call an op. torch.compile traces it."""

from typing import Any, TypeAlias, TypeVar

import torch

from ..core.errors import InvalidInput, Unsupported

Tensor: TypeAlias = torch.Tensor
_MaybeTensor = TypeVar("_MaybeTensor", Tensor, None)


def refuse(**is_used: bool) -> None:
    for name, used in is_used.items():
        if used:
            raise Unsupported(f"seamcheck.kernels does not serve the argument {name}")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """In the type that autocast gives to a matrix product."""
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors
    )


def wide(tensor: _MaybeTensor) -> _MaybeTensor:
    """The kernels take gates, states and weights in fp32."""
    return tensor if tensor is None or tensor.dtype == torch.float32 else tensor.float()


def index(name: str, tensor: _MaybeTensor) -> _MaybeTensor:
    if tensor is None or tensor.dtype == torch.int32:
        return tensor
    if tensor.is_floating_point():
        raise InvalidInput(f"{name} must hold integers, not {tensor.dtype}")
    if tensor.dtype == torch.int64:  # Its largest value often stands for no limit, and would wrap.
        return tensor.clamp(-(2**31), 2**31 - 1).int()
    return tensor.int()


def name_of(group: Any) -> str | None:
    return None if group is None else group.group_name
