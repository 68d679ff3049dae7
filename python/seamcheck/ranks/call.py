"""Runs a function on one rank of one case: from that rank's bytes, and back into them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.arrays import (
    STORAGE,
    Array,
    fingerprint,
    from_storage,
    is_tensor,
    is_torch,
    to_numpy,
    to_storage,
    to_torch,
    with_strides,
)
from ..core.errors import InvalidInput, Unsupported, WrongResult, describe_exception
from ..core.signature import KEY_OFFSETS, OFFSETS, TensorSpec, signature_of
from ..declaring.case import case_of
from ..declaring.conventions import GATE_PARAMETERS
from ..declaring.implementation import Implementation
from ..declaring.parameters import OF_CASE, PER_TOKEN
from ..declaring.translator import Translator
from ..layout import Layout
from . import autograd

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


def views_of(request: Request) -> set[str]:
    """The tensors that are not dense."""
    return {
        name
        for name, slot in slots_of(request, 0).items()
        for axis, stride in enumerate(slot["strides"])
        if stride != math.prod(max(extent, 1) for extent in slot["shape"][axis + 1 :])
    }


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
        self.lent: list[tuple[str, Any, int]] = []
        self.settings = {**self.case.parameters, "cp": self.case.cp, "sp": self.case.sp}
        for spec in self.signature.inputs.values():
            if spec.role == "log_decay":
                # They differ by head and by channel, so that mixing those up shows.
                row = self.slots[spec.name]["shape"][1 if self.case.format == "thd" else 2 :]
                heads, gates = (np.arange(n, dtype=np.float32) for n in (row[0], math.prod(row)))
                self.settings.update(A_log=heads % 3 / 4, dt_bias=gates % 5 / 8 - 0.25)
        self.translator = Translator(
            self.conventions,
            self.signature,
            self.case.format,
            self.settings,
            lambda: self.case.layout,
            rank,
        )

    def run(self, groups: Mapping[str, Any]) -> Outcome:
        given = {name: self._read(name) for name in self.signature.inputs if name in self.slots}
        tensors = {name: self._native(given[name], self.slots[name]["dtype"]) for name in given}
        leaves = self._leaves(tensors)
        if self.declaration.strided:
            tensors = {name: self._laid_out(name, tensor) for name, tensor in tensors.items()}
        arguments = {
            theirs: tensors[ours] if ours in tensors else self._argument(theirs, ours, groups)
            for theirs, ours in self.declaration.parameters.items()
        }
        for theirs, value in arguments.items():
            if is_tensor(value):
                self._lend(self.declaration.parameters[theirs], value)
        returned = self.function(**arguments)
        try:
            results = self.signature.name_results(returned)
        except InvalidInput as error:
            raise WrongResult(error) from None
        if not self.case.is_valid:
            return Outcome()
        for name in results.keys() & self.slots.keys():
            self._write(name, {**given, name: to_numpy(results[name])})
        has_own_gradients = any(self.signature.outputs[name].gradient_of for name in results)
        needs_autograd = self.case.gradients and results and not has_own_gradients
        gradients = self._differentiate(results, tensors, leaves) if needs_autograd else {}
        for name, gradient in gradients.items():
            self._write(name, {**given, name: to_numpy(gradient)})
        self._report_changed_inputs()
        return self._outcome({*results, *gradients})

    def _lend(self, name: str, tensor: Any) -> Any:
        self.lent.append((name, tensor, fingerprint(tensor)))
        return tensor

    def _report_changed_inputs(self) -> None:
        """The function had copies, and the judge looks at the originals."""
        for name in {name for name, tensor, before in self.lent if fingerprint(tensor) != before}:
            if name not in self.slots:
                raise WrongResult(f"it changed its input {name}")
            self.memory[self.slots[name]["offset"]] ^= 1

    def _outcome(self, produced: set[str]) -> Outcome:
        wanted = [spec for name, spec in self.signature.outputs.items() if name in self.slots]
        if not any(spec.name in produced for spec in wanted):
            raise WrongResult(f"it returned no output, such as {wanted[0].name}")
        partial = {spec.name for spec in wanted if spec.gradient_of and not spec.sharded}
        partial = set() if self.conventions.reduces_gradients else partial
        partial |= set() if self.conventions.loss == "total" else {"loss"}
        return Outcome(
            skipped=[spec.name for spec in wanted if spec.name not in produced],
            partial=sorted(produced & partial),
        )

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
        # Every rank has all of such an output, but it counts once in the loss. The loss itself is
        # where every rank starts its backward pass.
        is_shared = spec.gradient_of and not spec.sharded and spec.primal != "loss"
        if is_shared and not self.conventions.reduces_gradients:
            values *= self.rank == 0
        return self.translator.to_theirs(name, values)

    def _write(self, name: str, theirs: Mapping[str, Array]) -> None:
        slot, spec = self.slots[name], self.signature.outputs[name]
        target = view(slot, self.memory)
        try:
            values = self.translator.to_ours(name, theirs)
            if spec.axis == "rank" or spec.dims == ["1"]:
                values = values.reshape(-1)
            is_averaged = self.case.op == "loss" and self.conventions.gradients == "averaged"
            if is_averaged and spec.gradient_of:
                values = values / self.case.layout.ranks
            if values.shape != target.shape:
                wanted = self.translator.to_theirs(name, np.zeros(target.shape, np.int32)).shape
                raise InvalidInput(f"its shape is {theirs[name].shape}, but should be {wanted}")
            target[...] = to_storage(values, slot["dtype"])
        except ValueError as error:
            raise WrongResult(f"it returned a wrong {name}: {error}") from None

    def _native(self, values: Array, dtype: str) -> Any:
        if self.declaration.uses_torch:
            return to_torch(values, dtype, self.declaration.device)
        return np.array(values, order="C")

    def _argument(self, their_name: str, name: str, groups: Mapping[str, Any]) -> Any:
        case = self.case
        if name == "window_size":
            return case.window_left, case.window_right
        if name == "sliding_window":
            return None if case.window_left < 0 else case.window_left + 1
        if name in self.signature.flags and their_name != name:
            return bool(case.parameters[name])
        if their_name == "offsets" and case.format != "thd":
            return None
        if name in OFFSETS or name == "max_seqlen":
            return self._lengths(case.layout, name)
        if name in KEY_OFFSETS or name == "max_seqlen_k":
            return self._lengths(case.keys, name.replace("_k", ""))
        if name in self.signature.inputs:
            # Code that takes `position_ids` has no way to do without them.
            if their_name != "position_ids":
                return None
            own = case.layout.positions(self.rank)
            return self._native(self.translator.to_theirs(name, own), "int64")
        if name in PER_TOKEN:
            values = getattr(case.layout, name)(self.rank)
            native = self._native(values, "int64")
            return native != 0 if name == "is_real" else native
        if name in GATE_PARAMETERS:
            return self._native(self.settings[name], "fp32")
        if name in (*OF_CASE, "dtype"):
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
            if name in self.slots and is_torch(tensor) and tensor.is_floating_point():
                leaves[name] = tensor.requires_grad_()
                tensors[spec.gradient_of] = tensor.clone()  # A leaf may not be changed in place.
        return leaves

    def _differentiate(
        self, results: Mapping[str, Any], tensors: Mapping[str, Any], leaves: Mapping[str, Any]
    ) -> dict[str, Any]:
        incoming = self.signature.incoming_gradients
        seeds = {spec.gradient_of: name for name, spec in incoming.items() if name in tensors}
        for output, name in seeds.items():
            if output not in results:
                raise Unsupported(f"it returns no {output}, so {name} cannot flow back")
        # Autograd must not stand in for a backward pass that the function has of its own.
        if not leaves or self.declaration.own_gradients:
            raise WrongResult(
                "it returned no gradient; return them in a dict by name, or say gradients=False"
            )

        def seed(output: str) -> Any:
            name, dtype = seeds[output], results[output].dtype
            dense = tensors[name].to(dtype).contiguous()
            # Autograd hands views to any function, so this does not wait for `strided`.
            if output == "loss":
                return dense.reshape(results[output].shape)
            return self._lend(name, self._laid_out(name, dense))

        has_tokens = self.case.layout.is_real(self.rank).any()
        outputs = {name: results[name] for name in seeds}
        return autograd.gradients(outputs, seed, leaves, may_be_detached=not has_tokens)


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
    except WrongResult as error:
        return Outcome("error", f"rank {rank}: {error}")
    except (Exception, SystemExit) as error:
        if implementation.excuse and (reason := implementation.excuse(error)):
            return Outcome("unsupported", reason)
        lost = "CUDA" in str(error) and _device_is_lost(implementation)
        status = "refused" if request["expect_refusal"] and not lost else "error"
        return Outcome(status, f"rank {rank} raised {describe_exception(error)}", poisoned=lost)
