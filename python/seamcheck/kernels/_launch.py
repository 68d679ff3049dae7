"""Plans a pass once for each set of shapes, strides and options, and then runs it on addresses."""

import contextvars
import ctypes
import functools
import json
import math
import struct
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import guards

from ..core.errors import InvalidInput
from ..core.signature import KEY_OFFSETS, OFFSETS
from ._library import error_of, library_for, reply_of
from ._passes import BLOCK, KEY, QUERY, SEQUENCE, SHARED, Pass, Shapes
from ._ranks import Communicator, group_named

_ALIGNMENT = 16
# While this is set, a call raises Planned in place of running.
planning_only = contextvars.ContextVar("planning_only", default=False)


class Planned(Exception):
    pass


class Form(NamedTuple):
    """All that a plan needs to know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int = 0


def _type_name(name: str, dtype: torch.dtype) -> str:
    text = str(dtype).removeprefix("torch.")
    if text not in ("bfloat16", "float16", "float32", "float64", "int32", "int64", "uint8"):
        raise InvalidInput(f"{name} is {text}, which no kernel takes")
    return text


def _check_offsets(given: Mapping[str, Any], names: tuple[str, ...], shapes: Shapes) -> None:
    for name in names:
        if (form := given[name]) is None:
            continue
        if form.dtype not in (torch.int32, torch.int64):
            raise InvalidInput(f"{name} must be int32 or int64, not {form.dtype}")
        if name.startswith("cu_") != shapes.is_packed:
            rule = "cannot go with" if shapes.is_packed else "needs"
            raise InvalidInput(f"{name} {rule} cu_seqlens")
        if form.shape[0] != shapes.sequences + shapes.is_packed:
            raise InvalidInput(
                f"{name} has {form.shape[0]} entries, but there are {shapes.sequences} sequences"
            )


def _packs(
    given: Mapping[str, Any], shapes: Shapes, ranks: int, values: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The layout of the queries, and that of the keys if it is another."""
    sides = [(QUERY, OFFSETS, "max_seqlen")]
    if "cu_seqlens_k" in given and (
        any(given[name] is not None for name in KEY_OFFSETS)
        or (not shapes.is_packed and shapes.token_axes[KEY] != shapes.token_axes[QUERY])
    ):
        if shapes.is_packed and given["cu_seqlens_k"] is None:
            raise InvalidInput("cu_seqlens_k_padded needs cu_seqlens_k")
        sides.append((KEY, KEY_OFFSETS, "max_seqlen_k"))
    packs = []
    for axis, names, longest in sides:
        pack = {"tokens": shapes.token_axes[axis][-1] * ranks, "sequences": shapes.sequences}
        pack |= {
            own: values[name] for own, name in zip(OFFSETS, names, strict=True) if name in values
        }
        packs.append(pack if given[longest] is None else pack | {"longest": given[longest]})
    return packs


def _dense_copy(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    to_card = device.type == "cuda"
    # The card reads pinned memory later, when the caller may have reused it. A graph is meant to.
    if to_card and tensor.is_cpu and not torch.cuda.is_current_stream_capturing():
        tensor = tensor.clone()
    if tensor.dtype != dtype:  # An int64 offset must not wrap around to a valid one.
        tensor = tensor.to(device, non_blocking=to_card).clamp(-1, 2**31 - 1)
    return tensor.to(
        device, dtype, non_blocking=to_card, copy=True, memory_format=torch.contiguous_format
    )


class Launch:
    def __init__(self, pass_: Pass, key: tuple[Any, ...]) -> None:
        forms, options, (rank, ranks, values), deterministic, both_passes = key
        forms = [form and Form(*form) for form in forms]
        given = dict(zip(pass_.names, (*forms, *options), strict=True))
        shapes = Shapes(pass_, given, ranks)
        _check_offsets(given, pass_.offsets, shapes)
        self.device = forms[0].device
        self._library = library_for(self.device.type)
        self._card = self.device.index if self.device.type == "cuda" else None

        # A run passes the addresses of these arguments, and then those of the outputs.
        passed = len(pass_.inputs) if ranks > 1 else pass_.tensor_count
        self._used = [i for i in range(passed) if forms[i] is not None]
        tensors = {pass_.names[i]: forms[i] for i in self._used}
        for name, form in tensors.items():
            if form.device != self.device and name not in pass_.offsets:
                raise InvalidInput(
                    f"{name} is on {form.device}, but {pass_.names[0]} on {self.device}"
                )
        self._outputs: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype, bool]] = []
        for spec in pass_.outputs:
            is_wanted = pass_.is_wanted(spec, given)
            shape, dtype = shapes.of_output(spec) if is_wanted else ((0,), shapes.dtype)
            strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            self._outputs.append((shape, strides, dtype, is_wanted))
            if is_wanted:
                tensors[spec.name] = Form(shape, strides, dtype, self.device)
        self._is_empty = shapes.sequences == 0 and 0 in forms[0].shape
        if self._is_empty:  # No plan takes a batch of none.
            return
        # On one rank the CUDA kernel clears them, as far as the longest sequence lets blocks reach.
        self._clears_spare_rows = pass_.outputs[0].axis == BLOCK and (
            self._card is None or ranks > 1 or given["max_seqlen"] is not None
        )

        spare = {
            each.name: shapes.spare_axes for each in pass_.inputs + pass_.outputs if each.has_tokens
        }
        dtype_name = _type_name(pass_.names[0], shapes.dtype)
        has_backward = pass_.has_gradients and shapes.dtype.is_floating_point
        request = {
            "op": pass_.op,
            "backward": pass_.backward,
            "gradients": pass_.backward or (both_passes and has_backward),
            "deterministic": deterministic or given.get("deterministic", False),
            "dtype": dtype_name,
            "format": "thd" if shapes.is_packed else "bshd",
            "packs": _packs(given, shapes, ranks, dict(values)),
            "rank": rank,
            "ranks": ranks,
            "partition": given["partition"],
            "card": self._card or 0,
            "parameters": {
                name: str(+value if isinstance(value, int) else value)
                for name, value in shapes.parameters.items()
            },
            "extras": [name for name in tensors if name in pass_.optional],
            "tensors": [
                {
                    "name": name,
                    "dtype": _type_name(name, form.dtype),
                    "shape": form.shape[spare.get(name, 0) :],
                    "strides": form.strides[spare.get(name, 0) :],
                    "alignment": form.alignment,
                }
                for name, form in tensors.items()
            ],
        }
        self._plan = ctypes.c_void_p()
        with torch.cuda.device(-1 if self._card is None else self._card):
            status = self._library.seamcheck_kernels_plan(
                json.dumps(request).encode(), ctypes.byref(self._plan)
            )
        self._workspace_bytes, copied = reply_of(self._library, status)
        weakref.finalize(self, self._library.seamcheck_kernels_release, self._plan).atexit = False

        self._copies: list[tuple[int, torch.dtype]] = []
        for place, (name, form) in enumerate(tensors.items()):
            is_ready = (form.dtype, form.device, form.strides) == (torch.int32, self.device, (1,))
            if name in copied:
                self._copies.append((place, form.dtype))
            elif name in pass_.offsets and not is_ready:
                self._copies.append((place, torch.int32))
        self._pack = struct.Struct(f"{5 + len(tensors)}Q").pack
        self._run = self._library.seamcheck_kernels_run
        # Inductor's way to PyTorch's allocator, in under half the time of torch.empty.
        self._allocate = getattr(guards, f"_empty_strided_{self.device.type}")

    def run(self, arguments: tuple[Any, ...], group: Any) -> list[torch.Tensor]:
        device, card = self.device, self._card
        if self._is_empty:
            return [
                torch.zeros(shape, dtype=kind, device=device) for shape, _, kind, _ in self._outputs
            ]
        if card is not None and torch._C._cuda_getDevice() != card:
            with torch.cuda.device(card):
                return self.run(arguments, group)
        tensors = [arguments[i] for i in self._used]
        for place, dtype in self._copies:
            tensors[place] = _dense_copy(tensors[place], device, dtype)
        outputs, allocate = [], self._allocate
        for shape, strides, dtype, is_wanted in self._outputs:
            outputs.append(allocate(shape, strides, dtype))
            if is_wanted:
                tensors.append(outputs[-1])
        if self._clears_spare_rows:
            outputs[0].zero_()
        workspace = allocate((self._workspace_bytes,), (1,), torch.uint8)
        if card is None:
            head = (workspace.data_ptr(), 0, torch.get_num_threads())
        else:
            head = (workspace.data_ptr(), torch._C._cuda_getCurrentRawStream(card), 0)
        addresses = map(torch.Tensor.data_ptr, tensors)
        error = None
        if group is None:
            status = self._run(self._plan, self._pack(*head, 0, 0, *addresses))
        else:
            communicator = Communicator(group, device, (workspace, *tensors))
            status = self._run(self._plan, self._pack(*head, *communicator.addresses, *addresses))
            error = communicator.error
            communicator.close()
        if status != 0:
            raise error or error_of(self._library, status)
        return outputs


_launch_for = functools.lru_cache(maxsize=256)(Launch)


def run(pass_: Pass, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    count = pass_.tensor_count
    forms = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % _ALIGNMENT)
        for t in arguments[:count]
    ]
    group = None if arguments[-2] is None else group_named(arguments[-2])
    sharding: tuple[int, int, tuple[Any, ...]] = (0, 1, ())
    if group is not None and group.size() > 1:
        offsets = zip(pass_.offsets, arguments[len(pass_.inputs) :], strict=False)
        values = [(name, tuple(t.reshape(-1).tolist())) for name, t in offsets if t is not None]
        sharding = (group.rank(), group.size(), tuple(values))
    else:
        group = None
    deterministic, only_plans = torch.are_deterministic_algorithms_enabled(), planning_only.get()
    launch = _launch_for(
        pass_, (tuple(forms), arguments[count:], sharding, deterministic, only_plans)
    )
    if only_plans:
        raise Planned
    if group is not None and pass_.backward:
        return _run_backward_over_ranks(pass_, launch, arguments, group)
    return launch.run(arguments, group)


def _run_backward_over_ranks(
    pass_: Pass, launch: Launch, arguments: tuple[Any, ...], group: Any
) -> list[torch.Tensor]:
    """For a tensor that is whole on every rank, the kernels take and give its whole gradient.

    In autograd each rank has a share, and the trainer adds up the shares.
    """
    summed = list(arguments)  # A launch takes states dense, so it serves a dense copy too.
    for i, spec in enumerate(pass_.inputs):
        if spec.gradient_of and spec.axis == SEQUENCE and summed[i] is not None:
            summed[i] = summed[i].clone(memory_format=torch.contiguous_format)
            torch.distributed.all_reduce(summed[i], group=group)
    outputs = launch.run(tuple(summed), group)
    for spec, output in zip(pass_.outputs, outputs, strict=True):
        if spec.axis in (SEQUENCE, SHARED) or spec.whole:
            output /= group.size()
    return outputs
