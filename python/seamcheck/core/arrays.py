"""Tensors of any framework as NumPy arrays, and back.

NumPy has no bf16, so its values are held as float32 here, and as raw bits in shared memory.
"""

import math
import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidInput

Array = NDArray[Any]

STORAGE: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype("uint16"),
    "fp16": np.dtype("float16"),
    "fp32": np.dtype("float32"),
    "fp64": np.dtype("float64"),
    "int32": np.dtype("int32"),
    "int64": np.dtype("int64"),
    "uint8": np.dtype("uint8"),
}

_GARBAGE = 0x3B

# For dumps, whose tensors are too large to be widened whole.
_BF16_BITS = np.dtype([("bf16", np.uint16)])


def widen_bf16(bits: Array) -> Array:
    wide = bits.astype(np.uint32, order="C")
    wide <<= 16
    return np.asarray(wide).view(np.float32)


def from_storage(stored: Array, dtype: str) -> Array:
    """A dense copy of the values."""
    return widen_bf16(stored.copy()) if dtype == "bf16" else stored.copy()


def to_storage(values: Array, dtype: str) -> Array:
    """Floats round to nearest even, and values that already fit keep every bit."""
    with np.errstate(all="ignore"):
        if dtype != "bf16":
            stored = values.astype(STORAGE[dtype], order="C")
            if stored.dtype.kind != "f" and not np.array_equal(stored, values):
                raise InvalidInput(f"it has values that {dtype} cannot hold")
            return stored
        single = values.astype(np.float32, order="C")
        bits = single.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16
        nan = (bits >> 16) | np.where(bits & 0x7F0000, 0, 0x40).astype(np.uint32)
        return np.where(np.isnan(single), nan, rounded).astype(np.uint16)


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_tensor(value: Any) -> bool:
    return is_torch(value) or isinstance(value, np.ndarray)


def snapshot(value: Any) -> Any:
    """A tensor's copy on the host, in its own type. Anything else is returned as it is."""
    if is_torch(value):
        return value.detach().to("cpu", copy=True)
    return value.copy() if isinstance(value, np.ndarray) else value


def to_numpy(value: Any) -> Array:
    """The values on the host. They may share memory with `value`."""
    if is_torch(value):
        torch = sys.modules["torch"]
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def to_compact(value: Any) -> Array:
    """As `to_numpy`, but torch's bf16 stays as it is, to be viewed, sliced and then `widened`."""
    if is_torch(value) and value.dtype == sys.modules["torch"].bfloat16:
        return value.detach().cpu().view(sys.modules["torch"].int16).numpy().view(_BF16_BITS)
    return to_numpy(value)


def widened(array: Array) -> Array:
    return widen_bf16(array["bf16"]) if array.dtype == _BF16_BITS else array


def fingerprint(tensor: Any) -> int:
    """Of its bits, so that NaN equals itself."""
    return zlib.crc32(np.ascontiguousarray(to_compact(tensor)).reshape(-1).view(np.uint8).data)


def to_torch(values: Array, dtype: str, device: Any) -> Any:
    import torch

    stored = to_storage(values, dtype)
    if dtype == "bf16":
        tensor = torch.from_numpy(stored.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(stored)
    # NumPy gives an empty array strides of 0, which kernels refuse.
    return (tensor if stored.size else tensor.new_empty(tensor.shape)).to(device)


def with_strides(dense: Any, strides: Sequence[int]) -> Any:
    """The same values as a view with these strides, in elements. Its gaps hold NaN or garbage."""
    shape = tuple(dense.shape)
    if 0 in shape:
        return dense
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    size = max(span, math.prod(shape))  # Whoever ignores a stride of 0 stays inside.
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    if is_torch(dense):
        room = dense.new_full((size,), math.nan if dense.is_floating_point() else _GARBAGE)
        return room.as_strided(dense[distinct].shape, strides).copy_(dense[distinct]).expand(shape)
    room = np.full(size, math.nan if dense.dtype.kind == "f" else _GARBAGE, dense.dtype)
    view = np.ndarray(shape, dense.dtype, room, 0, [stride * room.itemsize for stride in strides])
    view[distinct] = dense[distinct]
    return view


def dtype_of(value: Any) -> str:
    """Our name for the least type that holds the elements of a tensor or an array."""
    name = str(value.dtype if is_torch(value) else np.asarray(value).dtype.name).split(".")[-1]
    floats = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
    if name in floats:
        return floats[name]
    if name in ("bool", "int8", "uint8", "int16", "uint16", "int32"):
        return "int32"
    if name in ("uint32", "int64", "uint64"):
        return "int64"
    raise InvalidInput(f"elements of type {name} are not modelled")
