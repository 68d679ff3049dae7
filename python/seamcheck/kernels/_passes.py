"""Each pass of an op as PyTorch sees it: its arguments and its outputs, from the op's signature."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..core.errors import InvalidInput
from ..core.signature import KEY_OFFSETS, OFFSETS
from ._library import library_for, reply_of

# These follow the enumerations of core/signature.hpp.
QUERY, KEY, SEQUENCE, BLOCK, SHARED, RANK = range(6)
DATA, WIDE, INDEX = range(3)
_PARAMETER_TYPES = (None, "int", "bool", "float", "Scalar", "str")  # Sizes come from shapes.

_DIM = re.compile(r"([a-z_]*)(?:/(\d+))?([+-]?\d+)?")
# The backward pass of a linear map does not read what was mapped.
_LINEAR_MAPS = ("roll", "partition", "rope")


@dataclass(frozen=True)
class Spec:
    name: str
    axis: int
    dims: list[str]
    storage: int
    gradient_of: str
    optional: bool
    whole: bool
    optional_dim: str

    @property
    def has_tokens(self) -> bool:
        return self.axis in (QUERY, KEY)


def _parse(dim: str) -> tuple[str, int, int]:
    """A dim is a parameter, divided by one number and added to another, as in `w-1` or `r/2`."""
    match = _DIM.fullmatch(dim)
    assert match is not None
    return match[1], int(match[2] or 1), int(match[3] or 0)


@functools.cache
def signatures() -> dict[str, Any]:
    library = library_for("cpu")
    return reply_of(library, library.seamcheck_kernels_signatures())


class Pass:
    def __init__(self, op: str, backward: bool) -> None:
        signature = signatures()[op]
        self.op, self.backward = op, backward
        self.name = f"{op}_backward" if backward else op
        inputs = [Spec(*fields) for fields in signature["inputs"]]
        outputs = [Spec(*fields) for fields in signature["outputs"] if fields[1] != RANK]
        self.has_gradients = any(spec.gradient_of for spec in outputs)
        self.has_key_layout: bool = signature["has_key_layout"]
        self.outputs = [spec for spec in outputs if bool(spec.gradient_of) == backward]
        self.outputs.sort(key=lambda spec: spec.storage == INDEX)  # As opcheck needs them.
        if not backward:
            inputs = [spec for spec in inputs if not spec.gradient_of]
        elif op in _LINEAR_MAPS:
            inputs = [inputs[-1], *inputs[1:-1]]  # The first tensor gives the call its type.
        elif any(spec.name == "lse" for spec in outputs):
            inputs += [spec for spec in outputs if not spec.gradient_of]
        self.inputs = sorted(inputs, key=lambda spec: spec.optional)
        self.optional = {spec.name for spec in inputs + outputs if spec.optional}
        self.options = {
            name: (_PARAMETER_TYPES[kind], default)
            for name, kind, default in signature["parameters"]
            if _PARAMETER_TYPES[kind]
        }
        self.offsets = OFFSETS + KEY_OFFSETS if self.has_key_layout else OFFSETS

        # Each argument with its type and default. The tensors come first.
        arguments: dict[str, tuple[str, Any]] = {
            spec.name: ("Tensor?" if spec.optional else "Tensor", None) for spec in self.inputs
        }
        arguments |= dict.fromkeys(self.offsets, ("Tensor?", None))
        self.tensor_count = len(arguments)
        arguments["max_seqlen"] = ("SymInt?", None)
        if self.has_key_layout:
            arguments["max_seqlen_k"] = ("SymInt?", None)
        arguments |= self.options
        arguments |= {
            f"with_{spec.name}": ("bool", False) for spec in self.outputs if spec.optional
        }
        if self.has_gradients:
            arguments["deterministic"] = ("bool", False)
        arguments |= {"group": ("str?", None), "partition": ("str", "zigzag")}
        self.names = tuple(arguments)
        self.defaults = tuple(default for _, default in arguments.values())
        declared = ", ".join(_declare(name, *rest) for name, rest in arguments.items())
        self.schema = f"{self.name}({declared}) -> ({', '.join(['Tensor'] * len(self.outputs))})"

    def completed(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher drops the last arguments if they have their defaults."""
        return arguments + self.defaults[len(arguments) :]

    def is_wanted(self, output: Spec, given: Mapping[str, Any]) -> bool:
        if output.gradient_of in self.optional:
            return given[output.gradient_of] is not None
        return not output.optional or given[f"with_{output.name}"]


def _declare(name: str, kind: str, default: Any) -> str:
    if kind == "Tensor":
        return f"Tensor {name}"
    if default is None:
        return f"{kind.rstrip('?')}? {name}=None"
    value = {"bool": bool, "float": float}.get(kind, lambda same: same)(default)
    return f"{kind} {name}={value!r}"


class Shapes:
    """What the inputs' shapes say about a call. It serves symbolic shapes too."""

    def __init__(self, pass_: Pass, given: Mapping[str, Any], ranks: int) -> None:
        self._given, self._ranks = given, ranks
        for spec in pass_.inputs:
            if given[spec.name] is None and not spec.optional:
                raise InvalidInput(f"{spec.name} must be a tensor, not None")
        self.is_packed = given["cu_seqlens"] is not None
        leader = given[pass_.inputs[0].name]
        self.dtype = leader.dtype
        # A pack may come with a batch axis of 1, as flash-linear-attention has it.
        self.spare_axes = int(self.is_packed and len(leader.shape) == len(pass_.inputs[0].dims) + 2)
        self.parameters = {name: given[name] for name in pass_.options if given[name] is not None}
        self.token_axes: dict[int, tuple[Any, ...]] = {}  # Of one rank.
        for name in pass_.offsets:
            if given[name] is not None and len(given[name].shape) != 1:
                raise InvalidInput(f"{name} must have one axis, not {len(given[name].shape)}")
        # Backwards, so that the first tensor to have a size decides it.
        for spec in reversed(pass_.inputs):
            if given[spec.name] is not None:
                self._read(spec, tuple(given[spec.name].shape))
        batch = self.token_axes[QUERY][0]
        self.sequences = given["cu_seqlens"].shape[0] - 1 if self.is_packed else batch

    def _read(self, spec: Spec, shape: tuple[Any, ...]) -> None:
        leading = [] if spec.axis == SHARED else ["blocks" if spec.axis == BLOCK else "sequences"]
        if spec.has_tokens:
            leading = ["tokens"] if self.is_packed and not self.spare_axes else ["batch", "tokens"]
        dims = list(spec.dims)
        if spec.optional_dim and len(shape) > len(leading) + len(dims):
            dims.append(spec.optional_dim)
        if len(shape) != len(leading) + len(dims):
            raise InvalidInput(
                f"{spec.name} has the shape {list(shape)}, but "
                f"{'with' if self.is_packed else 'without'} cu_seqlens its axes are "
                f"[{', '.join(leading + dims)}]"
            )
        if spec.has_tokens:
            *batch, tokens = shape[: len(leading)]
            if self.spare_axes and batch[0] != 1:
                raise InvalidInput(f"with cu_seqlens the batch size must be 1, not {batch[0]}")
            self.token_axes[spec.axis] = (*batch, tokens // self._ranks if spec.whole else tokens)
        for dim, extent in zip(dims, shape[len(leading) :], strict=True):
            name, divisor, offset = _parse(dim)
            if name:
                self.parameters[name] = (extent - offset) * divisor

    def of_output(self, spec: Spec) -> tuple[tuple[Any, ...], torch.dtype]:
        dtype = (self.dtype, torch.float32, torch.int32)[spec.storage]
        if (primal := self._given.get(spec.gradient_of)) is not None:
            return tuple(primal.shape), dtype
        row = [self.parameters[name] // by + offset for name, by, offset in map(_parse, spec.dims)]
        *batch, tokens = self.token_axes[spec.axis if spec.has_tokens else QUERY]
        if spec.has_tokens:
            return (*batch, tokens * self._ranks if spec.whole else tokens, *row), dtype
        if spec.axis == SEQUENCE:
            return (self.sequences, *row), dtype
        # Only the device knows how many blocks a pack has, so there is room for the most.
        blocks = tokens * self._ranks // max(self.parameters["block_size"], 1)
        return (blocks * (batch[0] if batch else 1), *row), dtype
