"""The places in a model where a tensor has a row for each token, and the hooks that watch them."""

import collections
import contextlib
import functools
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .arrangements import Call

OUTPUT = -1
_SAMPLED_VALUES = 64


class Place(NamedTuple):
    module: str
    call: int
    """Which of the module's calls within one forward pass."""
    slot: int = OUTPUT
    """OUTPUT for the first output. Later outputs have lower numbers, and inputs higher ones."""

    @property
    def is_input(self) -> bool:
        return self.slot > OUTPUT

    @property
    def output(self) -> "Place":
        return Place(self.module, self.call)


# What we give to the model's forward, and what it gives back.
INPUT, RESULT = Place("", -1, 0), Place("", -1)


@dataclass(frozen=True)
class Site:
    shape: tuple[int, ...]
    """With one sequence."""
    token_axis: int
    is_anchor: bool
    """Verdicts rest on anchors: the outputs of modules with weights. Others, such as rotated
    queries, may differ between arrangements with no harm, and only serve to place the blame."""

    @property
    def width(self) -> int:
        return math.prod(self.shape) // self.shape[self.token_axis]

    def axes(self, tensor: torch.Tensor, call: Call) -> tuple[int, ...]:
        """Those that count this call's tokens. There are none if it is not laid out by token."""
        return () if tensor.is_nested else _axes(self, tensor.shape, *call.tokens.shape)


@functools.lru_cache(4096)
def _axes(site: Site, shape: tuple[int, ...], rows: int, length: int) -> tuple[int, ...]:
    def has_shape(changes: Mapping[int, int]) -> bool:
        return shape == tuple(changes.get(i, n) for i, n in enumerate(site.shape))

    axis = site.token_axis
    if has_shape({axis: rows * length}):
        return (axis,)
    for batch_axis, size in enumerate(site.shape):
        if size == 1 and batch_axis != axis and has_shape({axis: length, batch_axis: rows}):
            return batch_axis, axis
    return ()


def may_compile() -> bool:
    """To import the compiler would take seconds."""
    return "torch._dynamo" in sys.modules


def _eager_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Hooks in a compiled module would split its graph, and other code would be checked."""
    hidden: set[torch.nn.Module] = set()
    for name, module in model.named_modules():
        is_compiled = name.rpartition(".")[2] == "_orig_mod" or module._compiled_call_impl
        if is_compiled or isinstance(module, torch.jit.ScriptModule):
            hidden.update(module.modules())
        if module not in hidden:
            yield name, module


def _sample(value: Any) -> torch.Tensor | None:
    """A few values of a tensor."""
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    if not is_plain or value.is_nested or value.is_complex() or not value.numel():
        return None
    flat = value.detach().flatten()
    return flat[:: len(flat) // _SAMPLED_VALUES | 1].to(torch.float32, copy=True)


def _distance(one: torch.Tensor | None, other: torch.Tensor | None) -> float:
    if one is None or other is None or one.shape != other.shape:
        return 0 if one is other else math.inf
    return float((one - other).nan_to_num(0, 0, 0).abs().sum())


class Hooks:
    """Shows each module's inputs and outputs to `see`, which may replace them."""

    def __init__(self, usual_calls: Mapping[str, int]) -> None:
        self._usual_calls = usual_calls
        self.calls: collections.Counter[str] = collections.Counter()
        self.forward_calls: Mapping[str, int] | None = None
        self.open: list[Place] = []

    def start(self, call: Call) -> None:
        self.call, self.calls, self.forward_calls = call, collections.Counter(), None
        self.open = [RESULT]
        self._samples: dict[str, dict[int, list[Any]]] = collections.defaultdict(dict)

    def turn(self) -> None:
        """The forward pass is over. Any further call of a module recomputes an earlier one."""
        self.forward_calls = dict(self.calls)

    def see(self, place: Place, tensor: torch.Tensor, has_indices: bool = False) -> torch.Tensor:
        raise NotImplementedError

    def _number(self, name: str, args: Any, kwargs: Any) -> int:
        """Checkpoints are recomputed last first, so a shared module's call is told by its input."""
        number, is_shared = self.calls[name], self._usual_calls.get(name, 1) > 1
        self.calls[name] += 1
        if self.forward_calls is None:
            if is_shared:
                self._samples[name][number] = [*map(_sample, (*args, *kwargs.values()))]
            return number
        if not (samples := self._samples.get(name)):
            return number % self.forward_calls.get(name, 1)
        own = [*map(_sample, (*args, *kwargs.values()))]  # The first may be the same in each call.
        number = min(samples, key=lambda each: [*map(_distance, samples[each], own)])
        samples[number] = samples.pop(number)  # Calls with equal inputs take turns.
        return number

    @contextlib.contextmanager
    def on(self, model: Any, inputs: bool, beat: Callable[[], None]) -> Iterator[None]:
        names = {module: name for name, module in _eager_modules(model)}

        def before(module: Any, args: Any, kwargs: Any) -> Any:
            beat()
            name = names.get(module, "(a copy)")  # Hooks are copied with their module.
            self.open.append(Place(name, self._number(name, args, kwargs)))
            return self._see_inputs(self.open[-1], args, kwargs) if inputs else None

        def after(_module: Any, _args: Any, output: Any) -> Any:
            output = self._see_output(self.open[-1], output)
            if torch.is_grad_enabled() and type(output) is torch.Tensor and output.grad_fn:
                output.grad_fn.register_prehook(lambda _: beat())
            self.open.pop()
            return output

        # A compiled function may call a module that has our hooks, and must not trace them.
        hooks = before, after
        first, last = map(torch.compiler.disable, hooks) if may_compile() else hooks
        with contextlib.ExitStack() as stack:
            for module in names:
                stack.enter_context(module.register_forward_pre_hook(first, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(last, always_call=True))
            yield

    def _see_inputs(self, place: Place, args: Any, kwargs: Any) -> Any:
        # A slot follows from the path, so it does not depend on what else this way passes.
        def seen(value: Any, path: str, depth: int = 0) -> Any:
            if torch.is_tensor(value):
                return self.see(place._replace(slot=zlib.crc32(path.encode())), value)
            if not isinstance(value, dict | tuple | list) or depth > 2:
                return value
            parts = [seen(part, f"{path}/{key!r}", depth + 1) for key, part in _items(value)]
            # The module may fill a list or a dict for its caller, so those are only looked at.
            return tuple(parts) if type(value) is tuple else value

        return seen(args, ""), {key: seen(value, key) for key, value in kwargs.items()}

    def _see_output(self, place: Place, output: Any) -> Any:
        if torch.is_tensor(output):
            return self.see(place, output)
        if not isinstance(output, dict | tuple | list):
            return output
        tensors = {key: part for key, part in _items(output) if torch.is_tensor(part) and part.ndim}
        if not tensors:
            return output
        (key, first), *others = tensors.items()
        seen = self.see(place, first, any(not t.is_floating_point() for t in tensors.values()))
        for other, tensor in others:
            self.see(place._replace(slot=OUTPUT - 1 - zlib.crc32(repr(other).encode())), tensor)
        if isinstance(output, tuple):
            parts = [*output[:key], seen, *output[key + 1 :]]
            return output._make(parts) if hasattr(output, "_make") else type(output)(parts)
        output[key] = seen
        return output


def _items(container: dict[Any, Any] | Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


class Sighting(Hooks):
    """Notes the shapes that one sequence gives."""

    def __init__(self) -> None:
        super().__init__({})
        self.shapes: dict[Place, tuple[int, ...]] = {}
        self.callers: dict[Place, Place] = {}
        self.selections: set[Place] = set()
        self.dtypes: set[torch.dtype] = set()
        self._samples_of_outputs: list[torch.Tensor | None] = []

    def repeats(self, other: "Sighting") -> bool:
        """In every module, since a fresh adapter's dropout does not reach the result."""
        own, others = self._samples_of_outputs, other._samples_of_outputs
        return len(own) == len(others) and not any(map(_distance, own, others))

    def see(self, place: Place, tensor: torch.Tensor, has_indices: bool = False) -> torch.Tensor:
        if self.forward_calls is not None or type(tensor) is not torch.Tensor:
            return tensor
        self.callers.update(zip(self.open[1:], self.open, strict=False))
        if tensor.is_floating_point():
            self.dtypes.add(tensor.dtype)
            self._samples_of_outputs += [_sample(tensor)] if place.slot == OUTPUT else []
        elif not place.is_input or tensor.flatten().tolist() != self.call.positions[0].tolist():
            return tensor  # Other integers, such as sequence numbers, differ by design.
        if not tensor.is_nested:
            self.shapes[place] = tuple(tensor.shape)
        if has_indices:
            self.selections.add(place)
        return tensor


class Anatomy:
    """A model's sites in the order of its forward pass, found from sequences of two lengths."""

    def __init__(self, model: Any, sightings: Sequence[Sighting]) -> None:
        first, second = sightings
        lengths = first.call.tokens.size, second.call.tokens.size
        self.callers, self.calls = first.callers, dict(first.forward_calls or {})
        weighted = {
            name for name, module in model.named_modules() if any(True for _ in module.parameters())
        }
        self.sites: dict[Place, Site] = {}
        for place, shape in first.shapes.items():
            other = second.shapes.get(place, ())
            pairs = list(zip(shape, other, strict=False))
            changed = [pair for pair in pairs if pair[0] != pair[1]]
            if len(shape) == len(other) and changed == [lengths] and all(shape):
                # A router's scores belong with its indices, which cannot be replaced.
                is_anchor = place in (INPUT, RESULT) or (
                    place.slot == OUTPUT
                    and place.module in weighted
                    and place not in first.selections
                )
                self.sites[place] = Site(shape, pairs.index(lengths), is_anchor)
        self.order = {place: number for number, place in enumerate(first.shapes)}

    def ancestors(self, place: Place) -> Iterator[Place]:
        """The call that `place` belongs to, the call that made it, and so on."""
        place = place.output
        while place != RESULT:
            yield place
            place = self.callers.get(place, RESULT)
        yield RESULT

    def caller(self, place: Place) -> Place:
        return self.callers.get(place.output, RESULT)
