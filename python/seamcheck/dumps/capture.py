"""Dumps one call of a function inside a training job, with its gradients.

Each rank writes its own file and talks to no other. The forward pass is written at once, so it
survives a crash; the file is written again when the gradients have passed.

Activation recompute calls the function again during the backward pass. Such calls are not counted.
If the chosen call built no graph, as under reentrant recompute, its repeat is known by its inputs.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from ..core import library
from ..core.arrays import Array, is_torch, to_numpy
from ..core.errors import InvalidInput
from ..core.signature import signature_of, vocabulary
from ..declaring.conventions import Conventions
from .contents import as_attribute, contents_of, infer_dtype, value_names

Function = TypeVar("Function", bound=Callable[..., Any])


def _in_backward() -> bool:
    return "torch" in sys.modules and sys.modules["torch"]._C._current_graph_task_id() != -1


def _snapshot(value: Any) -> Any:
    return to_numpy(value).copy() if is_torch(value) or isinstance(value, np.ndarray) else value


def _builds_graph(value: Any) -> bool:
    return is_torch(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def _separate(returned: Any) -> Any:
    """The gradient of a copy is the caller's alone, even if one output was made from another."""
    if type(returned) is dict:
        return {name: _separate(value) for name, value in returned.items()}
    if isinstance(returned, tuple | list):
        return getattr(returned, "_make", type(returned))([*map(_separate, returned)])
    return returned.clone() if _builds_graph(returned) else returned


@contextlib.contextmanager
def _sparing_the_job() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"seamcheck.capture wrote no dump, or only part: {error}", stacklevel=2)


def _membership(group: Any) -> tuple[int, list[int]]:
    """This process's global rank, and those of its group."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return 0, [0]
    own = dist.get_rank()
    return own, [own] if group is None else dist.get_process_group_ranks(group)


class _Recorder:
    def __init__(
        self,
        function: Callable[..., Any],
        op: str,
        folder: Path,
        names: Mapping[str, str | None],
        conventions: Conventions,
        settings: Mapping[str, Any],
    ) -> None:
        self.function, self.op, self.folder = function, op, folder
        self.conventions, self.settings = conventions, settings
        self.signature = signature_of(op)
        self.known = value_names(self.signature)
        aliases = vocabulary().aliases
        self.names = {**{a: b for a, b in aliases.items() if b in self.known}, **names}
        self.positional = list(self.signature.inputs)
        self.defaults: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # Built-in functions may not tell.
            parameters = inspect.signature(function).parameters.values()
            self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
            named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            self.positional = named or self.positional
        self.values: dict[str, Any] = {}
        self.unknown: dict[str, Any] = {}
        self.path = folder
        self.awaits_repeat = False

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], extra: Any) -> Any:
        with _sparing_the_job():
            self._note_arguments(args, kwargs, extra)
        args, kwargs, aliases = self._alias_inputs(args, kwargs)
        returned = _separate(self.function(*args, **kwargs))
        with _sparing_the_job():
            if self.values:
                self._note_results(returned, aliases)
        return returned

    def is_repeat(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given = self._by_our_names(args, kwargs)
        return all(
            np.array_equal(to_numpy(given[name]), self.values[name], equal_nan=True)
            for name in self.signature.inputs
            if given.get(name) is not None and name in self.values
        )

    def _by_our_names(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        theirs = {**self.defaults, **dict(zip(self.positional, args, strict=False)), **kwargs}
        ours = {self.names.get(name, name): value for name, value in theirs.items()}
        return {name: value for name, value in ours.items() if name and value is not None}

    def _note_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any], extra: Any) -> None:
        given = self._by_our_names(args, kwargs)
        if "window_size" in given:
            given["window_left"], given["window_right"] = given.pop("window_size")
        given.update(self.settings)
        given.update(extra(*args, **kwargs) if extra else {})
        group = given.pop("group", None)
        own, members = _membership(group() if inspect.isroutine(group) else group)
        # The reader refuses those that would change the result, such as dropout or a mask.
        self.unknown = {
            name: as_attribute(value) if isinstance(value, int | float | str) else "given"
            for name, value in given.items()
            if name not in self.known
            and (isinstance(value, int | float | str) or is_torch(value))
            and not (isinstance(value, int | float) and value == 0)
        }
        values = {name: _snapshot(given[name]) for name in self.known if name in given}
        values["dtype"] = self.settings.get("dtype") or infer_dtype(self.signature, given)
        if "rank" not in self.settings:
            values.update(rank=members.index(own), cp=len(members) // values.get("sp", 1))
        values["group"] = ",".join(map(str, members))
        place = hashlib.sha256(f"{self.folder.resolve()} {members}".encode()).hexdigest()[:12]
        stem = f"{values['origin']}-call{values['call']}"
        values.setdefault("dump_id", f"{stem}-{place}")
        self.path = self.folder / f"{stem}-rank{self.settings.get('rank', own)}.h5"
        self.values = values

    def _alias_inputs(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], dict[str, Any]]:
        """The gradient of an alias is that of this call alone, whatever else uses the tensor."""
        gradient_names = {spec.gradient_of: name for name, spec in self.signature.outputs.items()}
        aliases = {}

        def alias(their_name: str, value: Any) -> Any:
            name = self.names.get(their_name, their_name)
            if not name or name not in gradient_names or not _builds_graph(value):
                return value
            aliases[gradient_names[name]] = value.view_as(value)
            return aliases[gradient_names[name]]

        # Last first, so that a tensor that is passed twice sums its gradients in the usual order.
        kwargs = dict([(name, alias(name, kwargs[name])) for name in reversed(kwargs)][::-1])
        named = [alias(*pair) for pair in [*zip(self.positional, args, strict=False)][::-1]][::-1]
        return (*named, *args[len(named) :]), kwargs, aliases

    def _note_results(self, returned: Any, aliases: Mapping[str, Any]) -> None:
        if isinstance(returned, dict):
            renamed = {self.names.get(name, name): value for name, value in returned.items()}
            returned = {name: renamed.get(name) for name in self.signature.outputs}
        results = self.signature.name_results(returned)
        self.values.update({name: _snapshot(value) for name, value in results.items()})
        self._write({})
        outputs = {
            self.signature.gradient_name(name) or name: value
            for name, value in results.items()
            if _builds_graph(value)
        }
        self.awaits_repeat = not outputs and not _in_backward() and "torch" in sys.modules
        if aliases and outputs:
            self._watch_gradients({**aliases, **outputs})

    def _watch_gradients(self, tensors: Mapping[str, Any]) -> None:
        gradients: dict[str, Array] = {}

        def finish() -> None:
            with _sparing_the_job():
                self._write_gradients(gradients)
            gradients.clear()

        def keep(name: str, gradient: Any) -> None:
            if gradient is None:
                return
            if not gradients:  # It runs when this backward pass ends.
                sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(finish)
            gradients[name] = _snapshot(gradient)  # At once: a backward kernel may write over it.

        for name, tensor in tensors.items():
            tensor.register_hook(functools.partial(keep, name))

    def _write_gradients(self, gradients: Mapping[str, Array]) -> None:
        specs = self.signature.tensors
        if not self.values:
            return  # A second backward pass through a graph that was kept.
        for name, gradient in gradients.items():
            if not specs[name].gradient_of and gradient.any():
                raise InvalidInput(f"the gradients include that of {name}, which is not modelled")
        ranks = self.values.get("cp", 1) * self.values.get("sp", 1)
        is_whole = ranks == 1 or self.conventions.reduces_gradients
        self._write(
            {
                name: gradient
                for name, gradient in gradients.items()
                if specs[name].gradient_of
                and (name in self.signature.inputs or specs[name].sharded or is_whole)
            }
        )
        self.values = {}

    def _write(self, gradients: Mapping[str, Array]) -> None:
        contents = contents_of(self.op, {**self.values, **gradients}, self.conventions)
        contents["attributes"] = {**self.unknown, **contents["attributes"]}
        library.call("write", path=str(self.path), **contents)


def capture(
    function: Function,
    op: str,
    folder: str | os.PathLike[str] = "dumps",
    *,
    call: int = 0,
    name: str | None = None,
    names: Mapping[str, str | None] | None = None,
    values: Callable[..., Mapping[str, Any]] | None = None,
    conventions: Conventions | None = None,
    **settings: Any,
) -> Function:
    """Wraps `function` so that its call number `call`, from 0, is dumped into `folder`.

    Arguments with our names, or well-known ones, are recorded; `names` maps others to ours, or to
    None. `values` gets the call's arguments and returns any more to record. `settings` are as for
    `save`, but `group` is the process group that shares the sequences, or a function that gives it.
    """
    known = value_names(signature_of(op))
    for key in [*settings, *filter(None, (names or {}).values())]:
        library.require_known(f"name for {op}:", key, known)
    label = name or "".join(c for c in getattr(function, "__name__", op) if c not in "<>")
    labelled = {**settings, "origin": label, "call": call}
    recorder = _Recorder(
        function, op, Path(folder), names or {}, conventions or Conventions(), labelled
    )
    calls = 0

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        if _in_backward():
            is_chosen = recorder.awaits_repeat and recorder.is_repeat(args, kwargs)
        else:
            is_chosen = calls == call
            calls += 1
        return recorder.record(args, kwargs, values) if is_chosen else function(*args, **kwargs)

    return cast(Function, wrapper)
