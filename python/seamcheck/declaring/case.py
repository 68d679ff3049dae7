import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core.library import call
from ..layout import Layout


@dataclass(frozen=True)
class Case:
    """All that an implementation is told, apart from the tensors.

    Sizes and options are attributes too, as in `case.d` and `case.causal`.
    """

    op: str
    dtype: str
    layout: Layout
    key_layout: Layout | None
    """Given only if keys have lengths of their own."""
    parameters: Mapping[str, Any]
    extras: frozenset[str]
    """The optional tensors that are present."""
    gradients: bool
    deterministic: bool
    is_valid: bool
    ignored_offsets: tuple[int, ...]
    """Under bshd and sbhd, a `cu_seqlens` that must have no effect."""

    @property
    def format(self) -> str:
        return self.layout.format

    @property
    def cp(self) -> int:
        return self.layout.cp

    @property
    def sp(self) -> int:
        return self.layout.sp

    @property
    def partition(self) -> str:
        return self.layout.partition

    @property
    def keys(self) -> Layout:
        return self.key_layout or self.layout

    def value(self, name: str) -> Any:
        """Of a size, an option or a field."""
        return self.parameters[name] if name in self.parameters else getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["parameters"][name]
        except KeyError:
            raise AttributeError(f"a case of this op has no {name!r}") from None


def case_of(request: Mapping[str, Any]) -> Case:
    """From a request of the worker protocol."""
    problem = request["problem"]
    common = {key: problem[key] for key in ("format", "cp", "sp", "partition")}
    return Case(
        op=problem["op"],
        dtype=problem["dtype"],
        layout=Layout(**problem["layout"], **common),
        key_layout=Layout(**problem["key_layout"], **common) if "key_layout" in problem else None,
        parameters=problem["parameters"],
        extras=frozenset(problem["extras"]),
        gradients=problem["gradients"],
        deterministic=problem["deterministic"],
        is_valid=not request["expect_refusal"],
        ignored_offsets=tuple(problem["ignored_offsets"]),
    )


@functools.lru_cache(maxsize=256)
def _is_causal(op: str, parameters: tuple[tuple[str, str], ...]) -> bool:
    return call("is_causal", op=op, parameters=dict(parameters))


def is_causal(case: Case) -> bool:
    parameters = tuple((name, str(value)) for name, value in case.parameters.items())
    return case.key_layout is None and _is_causal(case.op, parameters)
