"""A user's function, with what it implements and supports.

Its parameters say much: it is given what it names, and spared the cases that need something else.
"""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ._case import Case, changed_options, is_causal
from ._conventions import GATE_PARAMETERS, Conventions
from ._errors import InvalidInput
from ._library import call, require_known
from ._signature import KEY_OFFSETS, OFFSETS, Signature, signature_of

FORMATS = ("bshd", "sbhd", "thd")
PARTITIONS = ("zigzag", "contiguous", "striped")
GROUPS = ("group", "cp_group", "sp_group")
PER_TOKEN = ("positions", "sequences", "is_real")
OF_CASE = ("format", "cp", "sp", "partition", "deterministic")
MAX_SEQLENS = ("max_seqlen", "max_seqlen_k")


def argument_names(signature: Signature, conventions: Conventions) -> list[str]:
    """All that a function may ask for."""
    return [
        *signature.inputs,
        *signature.options,
        *(GATE_PARAMETERS if conventions.gate == "raw" else ()),
        *(*OFFSETS, *KEY_OFFSETS, *MAX_SEQLENS, *PER_TOKEN, *OF_CASE, *GROUPS, "rank", "case"),
    ]


@dataclass(frozen=True)
class Declaration:
    op: str
    arguments: frozenset[str]
    allowed: Mapping[str, Sequence[Any]]
    """The values that a size, an option or a field of the case may have."""
    where: Callable[[Case], Any] | None
    padded: bool
    gradients: bool
    refuses_invalid: bool
    deterministic: bool
    max_ranks: int
    uses_torch: bool
    device: str
    conventions: Conventions

    def objection(self, case: Case) -> str | None:
        """Why the case is unsupported, if it is."""
        if case.op != self.op:
            return f"it implements {self.op}"
        if not case.is_valid and not self.refuses_invalid:
            return "it does not promise to refuse invalid input (refuses_invalid)"
        for name, values in self.allowed.items():
            # With one cp rank, every partition is the same.
            if case.value(name) not in values and (name != "partition" or case.cp > 1):
                return f"{name} must be {_listed(values)}"
        if case.layout.ranks > self.max_ranks:
            return f"it runs on at most {self.max_ranks} ranks (max_ranks)"
        if case.is_valid and (untold := self.untold(case)):
            return f"it takes no `{untold[0].replace('lens_k', 'seqlens_k')}`"
        if case.is_valid and (reason := self._padding_gap(case)):
            return reason
        verdict = self.where(case) if self.where else True
        if isinstance(verdict, str):
            return verdict
        return None if verdict else "its `where` says no"

    def untold(self, case: Case) -> list[str]:
        """The options, optional inputs and key lengths of the case that it cannot learn of."""
        signature = signature_of(self.op)
        told = self.arguments | set(case.parameters if "case" in self.arguments else self.allowed)
        # These change nothing here.
        if not any("topk" in spec.dims for spec in signature.outputs.values()):
            told |= {"topk"}
        if not case.key_layout:
            told |= {"align"}
        optional = [name for name, spec in signature.inputs.items() if not spec.gradient_of]
        needed = [*changed_options(case), *case.extras.intersection(optional)]
        if case.key_layout and self.arguments.isdisjoint([*KEY_OFFSETS, "case"]):
            needed.append("lens_k")
        return [name for name in needed if name not in told]

    def _padding_gap(self, case: Case) -> str | None:
        layout, conventions = case.layout, self.conventions
        if not (layout.is_padded or case.keys.is_padded):
            lengths = layout.lengths
        elif conventions.padding_as_tokens:
            lengths = layout.padded
            if not self._may_take_padding_for_tokens(case):
                return "padding that is taken for tokens would change the result"
        else:
            lengths = layout.lengths
            tellers = [
                "cu_seqlens_padded" if case.format == "thd" else "seqlens",
                "is_real",
                "case",
            ]
            if not self.padded and self.arguments.isdisjoint(tellers):
                return f"it takes no `{tellers[0]}`, so is given no padding (padded)"
        if conventions.local_offsets and any(n % case.cp for n in [*lengths, *layout.padded]):
            return "offsets that are divided by cp cannot express these lengths"
        return None

    def _may_take_padding_for_tokens(self, case: Case) -> bool:
        signature = signature_of(self.op)
        if case.layout.tail or any(spec.axis == "block" for spec in signature.tensors.values()):
            return False
        if signature.moves_rows:
            return case.parameters.get("padding", "shift") == "shift"
        return is_causal(case)


class Implementation:
    """What `implements` makes of a function. Calling it calls the function."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], declaration: Declaration) -> None:
        self.__name__ = self.__qualname__ = "function"
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.declaration = declaration

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.__name__}, an implementation of {self.declaration.op}>"


def _listed(values: Collection[Any]) -> str:
    return f"in {values}" if isinstance(values, range) else " or ".join(map(str, values))


def _as_sequence(given: Any) -> Sequence[Any]:
    many = isinstance(given, Collection) and not isinstance(given, str)
    if many and len(given) == 0:
        raise InvalidInput("a list of supported values is empty")
    if isinstance(given, range):
        return given
    values = sorted(given) if isinstance(given, set | frozenset) else given if many else [given]
    return [int(value) if isinstance(value, bool) else value for value in values]


def _arguments_of(
    function: Callable[..., Any], op: str, conventions: Conventions
) -> frozenset[str]:
    known = argument_names(signature_of(op), conventions)
    taken = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            return frozenset(known)
        if name in known:
            taken.add(name)
        elif (
            parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
        ):
            require_known(f"parameter for {op}:", name, known)
    for name, spec in signature_of(op).inputs.items():
        if not (name in taken or spec.optional or spec.gradient_of):
            raise InvalidInput(f"an implementation of {op} must take the input `{name}`")
    return frozenset(taken)


def _default_axes(arguments: frozenset[str]) -> dict[str, Sequence[Any]]:
    """One value on each axis that the function has no way to learn of."""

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
    gradients: bool = True,
    refuses_invalid: bool = False,
    deterministic: bool = False,
    max_ranks: int = 8,
    arrays: Literal["torch", "numpy"] | None = None,
    device: str = "cpu",
    conventions: Conventions | None = None,
    **parameters: Any,
) -> Callable[[Callable[..., Any]], Implementation]:
    """Declares that a function implements `op`, and which cases it supports.

    `parameters` restricts sizes and options, as in `d=[64, 128]` or `causal=True`. `where` may
    return False, or a reason as text, to decline a case. docs/python.md lists the rest.
    """
    signature = signature_of(op)
    declared: dict[str, Sequence[Any]] = {}
    if formats is not None:
        declared["format"] = [require_known("format", f, FORMATS) for f in _as_sequence(formats)]
    if partitions is not None:
        names = _as_sequence(partitions)
        declared["partition"] = [require_known("partition", name, PARTITIONS) for name in names]
    if dtypes is not None:
        spellings = [getattr(dtype, "__name__", str(dtype)) for dtype in _as_sequence(dtypes)]
        declared["dtype"] = [call("dtype", text=text) for text in spellings]
    keywords = [*signature.sizes, *signature.options, *inspect.signature(implements).parameters]
    for name, values in {"cp": cp, "sp": sp, **parameters}.items():
        if values is not None:
            declared[require_known(f"keyword for {op}:", name, keywords)] = _as_sequence(values)
    arrays = arrays or ("torch" if importlib.util.find_spec("torch") else "numpy")
    if require_known("kind of arrays", arrays, ["torch", "numpy"]) == "numpy" and device != "cpu":
        raise InvalidInput(f"device={device!r} needs torch")
    chosen = conventions or Conventions()

    def decorate(function: Callable[..., Any]) -> Implementation:
        arguments = _arguments_of(function, op, chosen)
        allowed = {**_default_axes(arguments), **declared}
        most = max(allowed.get("cp", [max_ranks])) * max(allowed.get("sp", [max_ranks]))
        declaration = Declaration(
            op=op,
            arguments=arguments,
            allowed=allowed,
            where=where,
            padded=padded,
            gradients=gradients,
            refuses_invalid=refuses_invalid,
            deterministic=deterministic,
            max_ranks=min(most, max_ranks),
            uses_torch=arrays == "torch",
            device=str(device),
            conventions=chosen,
        )
        return Implementation(function, declaration)

    return decorate
