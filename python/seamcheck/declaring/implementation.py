"""A user's function, with what it implements and supports.

Its parameters say much: it is given what it names, and spared the cases that need something else.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

from ..core.errors import InvalidInput
from ..core.library import dtype_named, require_known
from ..core.signature import signature_of, vocabulary
from .case import Case
from .conventions import Conventions
from .declaration import Declaration
from .parameters import GROUPS, match_parameters, parameters_of


class Implementation:
    """What `implements` makes of a function. Calling it calls the function."""

    __name__: str
    __qualname__: str

    # An adapter also knows its name for --backend, what it runs on, and which exceptions are its
    # library's way to decline a case.
    backend: str | None = None
    platform: str | None = None
    excuse: Callable[[BaseException], str | None] | None = None

    def __init__(self, function: Callable[..., Any], declaration: Declaration) -> None:
        self.__name__ = self.__qualname__ = "function"
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.declaration = declaration

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.__name__}, an implementation of {self.declaration.op}>"


def _as_sequence(given: Any) -> Sequence[Any]:
    many = isinstance(given, Collection) and not isinstance(given, str)
    if many and len(given) == 0:
        raise InvalidInput("a list of supported values is empty")
    if isinstance(given, range):
        return given
    values = sorted(given) if isinstance(given, set | frozenset) else given if many else [given]
    return [int(value) if isinstance(value, bool) else value for value in values]


def _default_axes(parameters: Mapping[str, str]) -> dict[str, Sequence[Any]]:
    """One value on each axis that the function has no way to learn of."""
    # Those who take `offsets` may mean those of a batch, so it does not ask for a pack.
    arguments = {ours for theirs, ours in parameters.items() if theirs != "offsets"}

    def takes(*names: str) -> bool:
        return not arguments.isdisjoint([*names, "case"])

    allowed: dict[str, Sequence[Any]] = {}
    if not takes("format"):
        allowed["format"] = ["thd" if takes("cu_seqlens", "cu_seqlens_padded") else "bshd"]
    if arguments.isdisjoint([*GROUPS, "rank"]):
        allowed["cp"] = [1]
    if arguments.isdisjoint(["sp", "sp_group"]):
        allowed["sp"] = [1]
    if not takes("partition"):
        allowed["partition"] = ["zigzag"]
    return allowed


def implements(
    op: str,
    *,
    formats: Collection[str] | None = None,
    dtypes: Collection[Any] | None = None,
    cp: Collection[int] | int | None = None,
    sp: Collection[int] | int | None = None,
    partitions: Collection[str] | None = None,
    where: Callable[[Case], Any] | None = None,
    padded: bool = False,
    strided: bool = False,
    gradients: bool = True,
    refuses_invalid: bool = False,
    deterministic: bool = False,
    max_ranks: int = 8,
    arrays: Literal["torch", "numpy"] | None = None,
    device: str = "cpu",
    conventions: Conventions | None = None,
    names: Mapping[str, str | None] | None = None,
    **parameters: Any,
) -> Callable[[Callable[..., Any]], Implementation]:
    """Declares that a function implements `op`, and which cases it supports.

    `parameters` restricts sizes and options, as in `d=[64, 128]` or `causal=True`. `where` may
    return False, or a reason as text, to decline a case. `names` maps the function's parameters to
    ours, or to None to leave one at its default. docs/how-to/python.md lists the rest.
    """
    signature = signature_of(op)
    declared: dict[str, Sequence[Any]] = {}
    if formats is not None:
        known = vocabulary().formats
        declared["format"] = [require_known("format", f, known) for f in _as_sequence(formats)]
    if partitions is not None:
        listed, known = _as_sequence(partitions), vocabulary().partitions
        declared["partition"] = [require_known("partition", name, known) for name in listed]
    if dtypes is not None:
        declared["dtype"] = [dtype_named(dtype) for dtype in _as_sequence(dtypes)]
    keywords = [*signature.sizes, *signature.options, *inspect.signature(implements).parameters]
    for name, values in {"cp": cp, "sp": sp, **parameters}.items():
        if values is not None:
            declared[require_known(f"keyword for {op}:", name, keywords)] = _as_sequence(values)
    arrays = arrays or ("torch" if importlib.util.find_spec("torch") else "numpy")
    if require_known("kind of arrays", arrays, ["torch", "numpy"]) == "numpy" and device != "cpu":
        raise InvalidInput(f"device={device!r} needs torch")
    chosen = conventions or Conventions()

    def decorate(function: Callable[..., Any]) -> Implementation:
        filled = match_parameters(function, op, chosen, names or {}, declared)
        allowed = {**_default_axes(filled), **declared}
        most = max(allowed.get("cp", [max_ranks])) * max(allowed.get("sp", [max_ranks]))
        named = {filled.get(name) for name in parameters_of(function)}
        declaration = Declaration(
            op=op,
            parameters=filled,
            allowed=allowed,
            where=where,
            padded=padded,
            strided=strided,
            gradients=gradients,
            own_gradients=arrays == "numpy" or not named.isdisjoint(signature.incoming_gradients),
            refuses_invalid=refuses_invalid,
            deterministic=deterministic,
            max_ranks=min(most, max_ranks),
            uses_torch=arrays == "torch",
            device=str(device),
            conventions=chosen,
        )
        return Implementation(function, declaration)

    return decorate
