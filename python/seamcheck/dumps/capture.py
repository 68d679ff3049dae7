"""Dumps one call of a function inside a training job. Each rank writes its own file.

Activation recompute calls the function again during the backward pass. Such calls are not counted.
If the chosen call built no graph, as under reentrant recompute, its repeat is known by its inputs.
"""

import contextlib
import fnmatch
import functools
import inspect
import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast, overload

from ..core.errors import InvalidInput
from ..core.library import require_known
from ..core.signature import signature_of
from ..declaring.conventions import Conventions
from . import backward
from .arguments import readable_names
from .contents import require_name, value_names
from .recorder import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])
Folder = str | os.PathLike[str]


class Captured(contextlib.ExitStack):
    """The modules of a model that are being captured, until `close()` or the end of a `with`."""

    modules: list[str]


class _Forward:
    """Stands in for a module's `forward` until it is closed. A copy is not captured."""

    def __init__(self, module: Any, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, module.forward, updated=())
        self.usual, self.call = module.forward, wrapper
        self.was_wrapped = "forward" in vars(module)  # By another library, or another capture.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.usual], 0)

    def close(self, module: Any) -> None:
        """Whatever has wrapped it since stays in place."""
        self.call = self.usual
        while isinstance(top := vars(module).get("forward"), _Forward) and top.call is top.usual:
            if top.was_wrapped:
                module.forward = top.usual
            else:
                del module.forward


@overload
def capture(
    function: Any, op: str, folder: Folder = ..., *, module: str, **options: Any
) -> Captured: ...
@overload
def capture(function: Function, op: str, folder: Folder = ..., **options: Any) -> Function: ...
def capture(
    function: Any, op: str, folder: Folder = "dumps", *, module: str | None = None, **options: Any
) -> Any:
    """Wraps `function` so that its call number `call`, from 0, is dumped into `folder`.

    Given a model and `module`, a dotted name or a pattern such as "layers.*.core_attention", it
    captures each module that matches, in place, and names the files after them.

    Arguments with our names, or well-known ones, are recorded; `names` maps others, by name or by
    number, to ours or to None. Any other makes `check` refuse the dump. `values` gets the call's
    arguments and returns any more to record. Other settings are as for `save`, but `group` is the
    process group that shares the sequences, or a function that gives it.
    """
    if module is None:
        return _wrapped(function, op, folder, **options)
    prefix = f"{name}-" if (name := options.pop("name", None)) else ""
    wrappers = {
        path: (own, _wrapped(own.forward, op, folder, name=prefix + (path or "model"), **options))
        for path, own in _matching(function, module).items()
    }
    captured = Captured()
    captured.modules = list(wrappers)
    for own, wrapper in wrappers.values():
        own.forward = _Forward(own, wrapper)
        captured.callback(own.forward.close, own)
    return captured


def _matching(model: Any, pattern: str) -> dict[str, Any]:
    """A pattern may leave out the start of a name. Of nested matches, the outermost counts."""
    if not hasattr(model, "named_modules"):
        raise InvalidInput(f"module= needs a torch.nn.Module, not {type(model).__name__}")
    if not isinstance(pattern, str):
        raise InvalidInput(f"module= takes one name or pattern, not {pattern!r:.80}")
    modules = dict(model.named_modules(remove_duplicate=False))
    found: dict[str, Any] = {}
    covered: set[Any] = set()
    for path, own in modules.items():
        is_match = fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"*.{pattern}")
        if is_match and own not in covered:
            found[path] = own
            covered.update(own.modules())
    if not found:
        require_known("module", pattern, list(modules)[1:200])
    return found


def _wrapped(
    function: Function,
    op: str,
    folder: Folder,
    *,
    call: int = 0,
    name: str | None = None,
    names: Mapping[Any, str | None] | None = None,
    values: Callable[..., Mapping[str, Any]] | None = None,
    conventions: Conventions | None = None,
    gradients: bool = True,
    **settings: Any,
) -> Function:
    signature = signature_of(op)
    for key in settings:
        require_name(f"name for {op}:", key, value_names(signature))
    for key in filter(None, (names or {}).values()):
        require_name(f"name for {op}:", key, readable_names(signature))
    label = name or "".join(c for c in getattr(function, "__name__", op) if c not in "<>")
    recorder = Recorder(
        function=function,
        op=op,
        folder=Path(folder),
        names={str(theirs): ours for theirs, ours in (names or {}).items()},
        extra=values,
        conventions=conventions or Conventions(),
        wants_gradients=gradients,
        settings={**settings, "origin": label, "call": call},
    )
    calls = 0

    @functools.wraps(function, updated=("__dict__",) if inspect.isroutine(function) else ())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        if backward.in_backward():
            is_chosen = bool(recorder.awaited) and recorder.is_repeat(args, kwargs)
        else:
            is_chosen = calls == call
            calls += 1
        return recorder.record(args, kwargs) if is_chosen else function(*args, **kwargs)

    return cast(Function, wrapper)
