"""Runs a function on one rank of one case: from that rank's bytes, and back into them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import (
    STORAGE,
    Array,
    from_storage,
    is_torch,
    to_numpy,
    to_storage,
    to_torch,
    with_strides,
)
from ..core.errors import InvalidInput, Unsupported, describe_exception
from ..core.signature import KEY_OFFSETS, OFFSETS, TensorSpec, signature_of
from ..declaring.case import case_of
from ..declaring.conventions import GATE_PARAMETERS, Translator
from ..declaring.implementation import OF_CASE, PER_TOKEN, Implementation
from ..layout import Layout

Request = Mapping[str, Any]


@dataclass
class Outcome:
    status: str = "ok"  # As in the worker protocol.
    message: str = ""
    skipped: list[str] = field(default_factory=list)
    partial: list[str] = field(default_factory=list)  # Yet to be summed over the ranks.
    poisoned: bool = False  # The process can run nothing more.


def slots_of(request: Request, rank: int) -> dict[str, Mapping[str, Any]]:
    listed = next(part for part in request["ranks"][rank::-1] if "tensors" in part)
    return {slot["name"]: slot for slot in listed["tensors"]}


def memory_of(request: Request, rank: int, arena: memoryview) -> memoryview:
    return arena[request["ranks"][rank]["begin"] : request["ranks"][rank]["end"]]


def view(slot: Mapping[str, Any], memory: memoryview) -> Array:
    storage = STORAGE[slot["dtype"]]
    strides = [stride * storage.itemsize for stride in slot["strides"]]
    return np.ndarray(slot["shape"], storage, memory, slot["offset"], strides)


class _WrongResult(Exception):
    """The function returned, but not what it should."""


class _Call:
    def __init__(
        self, implementation: Implementation, request: Request, rank: int, memory: memoryview
    ) -> None:
        self.function = implementation.function
        self.declaration = implementation.declaration
        self.conventions = self.declaration.conventions
        self.case = case_of(request)
        self.signature = signature_of(self.case.op)
        self.rank = rank
        self.memory = memory
        self.slots = slots_of(request, rank)
        self.settings = dict(self.case.parameters)
        for spec in self.signature.inputs.values():
            if spec.role == "log_decay":
                # They differ by head, so that mixing heads up shows.
                heads = np.arange(self.case.value(spec.dims[0]), dtype=np.float32)
                self.settings.update(A_log=heads % 3 / 4, dt_bias=heads % 4 / 8 - 0.25)
        self.translator = Translator(
            self.conventions, self.signature, self.case.format, self.settings, self._positions
        )

    def run(self, groups: Mapping[str, Any]) -> Outcome:
        given = {name: self._read(name) for name in self.signature.inputs if name in self.slots}
        tensors = {name: self._native(given[name], self.slots[name]["dtype"]) for name in given}
        leaves = self._leaves(tensors)
        if self.declaration.strided:
            tensors = {name: self._laid_out(name, tensor) for name, tensor in tensors.items()}
        arguments = {
            name: tensors[name] if name in tensors else self._argument(name, groups)
            for name in self.declaration.arguments
        }
        returned = self.function(**arguments)
        try:
            results = self.signature.name_results(returned)
        except InvalidInput as error:
            raise _WrongResult(error) from None
        if not self.case.is_valid:
            return Outcome()
        for name in results.keys() & self.slots.keys():
            self._write(name, {**given, name: to_numpy(results[name])})
        gradients = self._differentiate(results, tensors, leaves)
        for name, gradient in gradients.items():
            self._write(name, {**given, name: to_numpy(gradient)})
        return self._outcome({*results, *gradients})

    def _outcome(self, produced: set[str]) -> Outcome:
        wanted = [spec for name, spec in self.signature.outputs.items() if name in self.slots]
        if not any(spec.name in produced for spec in wanted):
            raise _WrongResult(f"it returned no output, such as {wanted[0].name}")
        shared = [spec.name for spec in wanted if spec.gradient_of and not spec.sharded]
        return Outcome(
            skipped=[spec.name for spec in wanted if spec.name not in produced],
            partial=[] if self.conventions.reduces_gradients else sorted(produced & set(shared)),
        )

    def _positions(self) -> Array:
        layout = self.case.layout
        return np.where(layout.is_real(self.rank), layout.positions(self.rank), -1)

    def _layout_of(self, spec: TensorSpec) -> Layout:
        return self.case.keys if spec.axis == "key" else self.case.layout

    def _hides_padding(self, spec: TensorSpec) -> bool:
        hides = self.conventions.padding_as_tokens and not self.signature.moves_rows
        return hides and spec.has_tokens and self.case.is_valid and self._layout_of(spec).is_padded

    def _laid_out(self, name: str, dense: Any) -> Any:
        """With the strides that the case gives an input, where its values allow."""
        spec, stored = self.signature.inputs[name], view(self.slots[name], self.memory)
        pattern = self.translator.axes_to_theirs(spec, stored)
        if stored.flags.c_contiguous or pattern.shape != tuple(dense.shape):
            return dense
        if 0 in stored.strides and self._hides_padding(spec):
            return dense
        return with_strides(dense, [stride // pattern.itemsize for stride in pattern.strides])

    def _read(self, name: str) -> Array:
        slot, spec = self.slots[name], self.signature.inputs[name]
        values = from_storage(view(slot, self.memory), slot["dtype"])
        if self._hides_padding(spec):
            values[~self._layout_of(spec).is_real(self.rank)] = -1 if spec.holds_block_ids else 0
        # Every rank has all of such an output, but it counts once in the loss.
        if spec.gradient_of and not spec.sharded and not self.conventions.reduces_gradients:
            values *= self.rank == 0
        return self.translator.to_theirs(name, values)

    def _write(self, name: str, theirs: Mapping[str, Array]) -> None:
        slot = self.slots[name]
        target = view(slot, self.memory)
        try:
            values = self.translator.to_ours(name, theirs)
            if self.signature.outputs[name].axis == "rank":
                values = values.reshape(-1)
            if values.shape != target.shape:
                wanted = self.translator.to_theirs(name, np.zeros(target.shape, np.int32)).shape
                raise InvalidInput(f"its shape is {theirs[name].shape}, but should be {wanted}")
            target[...] = to_storage(values, slot["dtype"])
        except ValueError as error:
            raise _WrongResult(f"it returned a wrong {name}: {error}") from None

    def _native(self, values: Array, dtype: str) -> Any:
        if self.declaration.uses_torch:
            return to_torch(values, dtype, self.declaration.device)
        return np.array(values, order="C")

    def _argument(self, name: str, groups: Mapping[str, Any]) -> Any:
        case = self.case
        if name in OFFSETS or name == "max_seqlen":
            return self._lengths(case.layout, name)
        if name in KEY_OFFSETS or name == "max_seqlen_k":
            return self._lengths(case.keys, name.replace("_k", ""))
        if name in PER_TOKEN:
            values = getattr(case.layout, name)(self.rank)
            native = self._native(values, "int64")
            return native != 0 if name == "is_real" else native
        if name in GATE_PARAMETERS:
            return self._native(self.settings[name], "fp32")
        if name in OF_CASE:
            return getattr(case, name)
        if name in self.signature.options:
            return case.parameters[name]
        return {**groups, "rank": self.rank, "case": case}.get(name)

    def _lengths(self, layout: Layout, name: str) -> Any:
        divisor = layout.cp if self.conventions.local_offsets else 1
        is_padded = name.endswith("padded") or self.conventions.padding_as_tokens
        lengths = np.array(layout.padded if is_padded else layout.lengths, np.int32) // divisor
        if name == "max_seqlen":
            return max(layout.padded, default=0) // divisor
        if name == "seqlens":
            return self._native(lengths, "int32")
        if layout.format == "thd":
            return self._native(np.cumsum([0, *lengths], dtype=np.int32), "int32")
        ignored = self.case.ignored_offsets
        return self._native(np.array(ignored, np.int32), "int32") if ignored else None

    def _leaves(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The inputs to differentiate by, under the names of their gradients."""
        leaves = {}
        for name, spec in self.signature.outputs.items():
            tensor: Any = tensors.get(spec.gradient_of)
            wanted = self.declaration.gradients and name in self.slots
            if wanted and is_torch(tensor) and tensor.is_floating_point():
                leaves[name] = tensor.requires_grad_()
                tensors[spec.gradient_of] = tensor.clone()  # A leaf may not be changed in place.
        return leaves

    def _differentiate(
        self, results: Mapping[str, Any], tensors: Mapping[str, Any], leaves: Mapping[str, Any]
    ) -> dict[str, Any]:
        if not leaves or results.keys() & leaves.keys():
            return {}
        import torch

        specs = [self.signature.inputs[name] for name in tensors]
        seeds = {spec.gradient_of: tensors[spec.name] for spec in specs if spec.gradient_of}
        if not all(is_torch(results.get(name)) and results[name].requires_grad for name in seeds):
            return {}
        gradients = torch.autograd.grad(
            [results[name] for name in seeds],
            list(leaves.values()),
            [seed.to(results[name].dtype) for name, seed in seeds.items()],
            allow_unused=True,
        )
        return {
            name: torch.zeros_like(leaf) if gradient is None else gradient
            for (name, leaf), gradient in zip(leaves.items(), gradients, strict=True)
        }


def _device_is_lost(implementation: Implementation) -> bool:
    if not implementation.declaration.device.startswith("cuda"):
        return False
    import torch

    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def run_rank(
    implementation: Implementation,
    request: Request,
    rank: int,
    memory: memoryview,
    groups: Mapping[str, Any],
) -> Outcome:
    try:
        return _Call(implementation, request, rank, memory).run(groups)
    except Unsupported as error:
        return Outcome("unsupported", str(error) or "it raised Unsupported")
    except _WrongResult as error:
        return Outcome("error", f"rank {rank}: {error}")
    except (Exception, SystemExit) as error:
        lost = "CUDA" in str(error) and _device_is_lost(implementation)
        status = "refused" if request["expect_refusal"] and not lost else "error"
        return Outcome(status, f"rank {rank} raised {describe_exception(error)}", poisoned=lost)
