"""Dumps one call of a function inside a training job. Each rank writes its own file.

Activation recompute calls the function again during the backward pass. Such calls are not counted.
If the chosen call built no graph, as under reentrant recompute, its repeat is known by its inputs.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from ..core.signature import signature_of
from ..declaring.conventions import Conventions
from . import backward
from .arguments import readable_names
from .contents import require_name, value_names
from .recorder import Recorder

Function = TypeVar("Function", bound=Callable[..., Any])


def capture(
    function: Function,
    op: str,
    folder: str | os.PathLike[str] = "dumps",
    *,
    call: int = 0,
    name: str | None = None,
    names: Mapping[Any, str | None] | None = None,
    values: Callable[..., Mapping[str, Any]] | None = None,
    conventions: Conventions | None = None,
    gradients: bool = True,
    **settings: Any,
) -> Function:
    """Wraps `function` so that its call number `call`, from 0, is dumped into `folder`.

    Arguments with our names, or well-known ones, are recorded; `names` maps others, by name or by
    number, to ours or to None. Any other makes `check` refuse the dump. `values` gets the call's
    arguments and returns any more to record. `settings` are as for `save`, but `group` is the
    process group that shares the sequences, or a function that gives it.
    """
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
