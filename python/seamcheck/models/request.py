"""What the user asked for, and what the worker says of each way."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..declaring.conventions import Conventions


@dataclass(frozen=True)
class Request:
    model: Any
    forward: Callable[..., Any] | None
    name: str
    width: int | None
    vocab: int | None
    names: Mapping[str, str | None]
    conventions: Conventions
    ways: tuple[str, ...]
    ways_are_chosen: bool
    lens: tuple[int, ...] | None
    cps: tuple[int, ...]
    partitions: tuple[str, ...]
    seed: int
    device: str | None
    command: Sequence[str]
    """The words of the command line that made this request, if one did."""
    autocasts: Mapping[str, Any] = field(default_factory=dict)
    """The caller's, by the type of device. They hold for one thread, and a worker has another."""

    def repeat(self, way: str, lens: Sequence[int] | None, **more: Any) -> str:
        """The command or the call that checks one way again."""
        lens = lens or self.lens
        if self.command:
            flags = ["--ways", way, *(["--lens", ",".join(map(str, lens))] if lens else [])]
            return shlex.join([*self.command, *flags])
        options = {"ways": [way], "lens": list(lens or ()), **more, "seed": self.seed}
        given = ", ".join(f"{key}={value!r}" for key, value in options.items() if value)
        return f"seamcheck.check_model(..., {given})"


@dataclass
class Facts:
    """Of the model as a whole, once it is built."""

    name: str
    dtype: str = "unknown"
    device: str = ""
    left_out: list[str] = field(default_factory=list)

    def descriptor(self, way: str) -> str:
        """What a list of known failures matches."""
        name = re.sub(r"[^\w./-]", "_", self.name.lower(), flags=re.ASCII)
        return f"model way={way} name={name} dtype={self.dtype}"


@dataclass
class Outcome:
    """The verdict on one way, as python/bridge/models.cpp reads it."""

    way: str
    status: str
    reason: str = ""
    command: str = ""
    cp: int = 1
    seconds: float = 0
    ratios: dict[str, float] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    module: str | None = None
    finding: dict[str, Any] | None = None
    where: list[str] = field(default_factory=list)
    cause: str = ""
    explanation: str = ""
    heat_map: dict[str, Any] | None = None
    shrunk: dict[str, Any] | None = None
