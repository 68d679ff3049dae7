"""What an adapter is, and the list of them all."""

import contextlib
import functools
import importlib.metadata
import pkgutil
import platform
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..core.errors import InvalidInput, describe_exception
from ..core.library import call, require_known
from ..declaring.case import Case
from ..declaring.implementation import Implementation, implements

Function = TypeVar("Function", bound=Callable[..., Any])

HALVES = ("bf16", "fp16")
OWN_BACKENDS = ("cpu", "cuda", "cuda:portable")
NOT_RUN = "cannot run here"
DECLINED = "the library declines it"
MISFIT = "the adapter does not fit this version of the library"


def has_tokens(case: Case) -> bool | str:
    """A trainer calls no kernel on an empty batch, so none is blamed for one."""
    return min(sum(case.layout.padded), sum(case.keys.padded)) > 0 or "the batch has no token"


def torch_device() -> tuple[str, str]:
    """Where tensors go, and that hardware's name."""
    import torch

    if torch.cuda.is_available():
        return "cuda", torch.cuda.get_device_name()
    return "cpu", f"{platform.machine()} CPU"


@dataclass(frozen=True)
class Library:
    packages: tuple[str, ...]
    """Those that must be installed, by their names on PyPI."""
    device: Callable[[], tuple[str, str]] = torch_device
    prepare: Callable[[], None] = lambda: None
    """Runs before the library is imported."""
    resolve: Callable[[str], Any] = pkgutil.resolve_name
    """Imports a kernel by its dotted name."""
    optional: tuple[str, ...] = ()
    """Packages that change which kernels run, if they are installed."""

    def versions(self) -> dict[str, str]:
        found = {}
        for package in (*self.packages, *self.optional):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(package)
        return found

    def adapter(
        self,
        name: str,
        kernel: str,
        op: str,
        *,
        needs_gpu: bool = False,
        refusal: str = "",
        note: str = "",
        on_cpu: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> Callable[[Function], Function]:
        """Lists a function that takes `kernel` first. `keywords` are those of `implements`."""

        def register(function: Function) -> Function:
            declared = {"where": has_tokens, **keywords}
            ADAPTERS[name] = Adapter(
                name, self, kernel, op, function, needs_gpu, refusal, note, declared, on_cpu or {}
            )
            return function

        return register


@dataclass(frozen=True)
class Adapter:
    name: str
    library: Library
    kernel: str
    """The dotted name of the library's function or class."""
    op: str
    function: Callable[..., Any]
    needs_gpu: bool
    refusal: str
    """A pattern for the messages with which the library itself declines a call."""
    note: str
    """What the library documents as unsupported, and how the adapter narrows it."""
    keywords: Mapping[str, Any]
    on_cpu: Mapping[str, Any]

    def obstacle(self) -> str | None:
        """Why it cannot run here, as far as that shows without importing the kernel."""
        installed = self.library.versions()
        if missing := [name for name in self.library.packages if name not in installed]:
            return f"{missing[0]} is not installed"
        try:
            lacks_gpu = self.library.device()[1].endswith("CPU") and self.needs_gpu
        except Exception as error:
            return f"its library does not load: {describe_exception(error)}"
        return "it needs a GPU" if lacks_gpu else None

    @property
    def may_fork(self) -> bool:
        return "torch" in self.library.packages and self.library.device()[1].endswith("CPU")

    def load(self, **changes: Any) -> Implementation:
        """`changes` replace the adapter's keywords of `implements`."""
        if reason := self.obstacle():
            raise self._not_run(reason)
        try:
            device, hardware = self.library.device()
            self.library.prepare()
            kernel = self.library.resolve(self.kernel)
        except Exception as error:
            cause = describe_exception(error)
            raise self._not_run(f"{self.kernel} does not load: {cause}") from error
        keywords = {**self.keywords, **(self.on_cpu if device == "cpu" else {}), **changes}
        loaded = implements(self.op, device=device, **keywords)(
            functools.partial(self.function, kernel)
        )
        versions = [f"{name} {version}" for name, version in self.library.versions().items()]
        loaded.__name__ = loaded.__qualname__ = self.name
        loaded.backend = None if changes else self.name
        loaded.platform = ", ".join([hardware, *versions])
        loaded.excuse = self._excuse
        return loaded

    def _not_run(self, reason: str) -> InvalidInput:
        return InvalidInput(f"{self.name} {NOT_RUN}: {reason}")

    def _excuse(self, error: BaseException) -> str | None:
        """Why an exception is no fault of the library, if it is none."""
        text = " ".join(str(error).split())[:200]
        if self.refusal and re.search(self.refusal, str(error)):
            return f"{DECLINED}: {text}"
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        is_ours = raised_in.parent == Path(__file__).parent
        return f"{MISFIT}: {text}" if is_ours and _is_changed_interface(error) else None


def _is_changed_interface(error: BaseException) -> bool:
    """A missing name or other parameters. A result that cannot be used is the library's fault."""
    if isinstance(error, TypeError):
        return "argument" in str(error)
    return isinstance(error, ImportError) or (
        isinstance(error, AttributeError) and "NoneType" not in str(error)
    )


ADAPTERS: dict[str, Adapter] = {}


def _family(name: str) -> str:
    return name.partition(":")[0]


def is_adapter(backend: str) -> bool:
    return backend in ADAPTERS


def select(names: Iterable[str]) -> list[Adapter]:
    """A library's name stands for all its adapters, and no name for every library."""
    known = dict.fromkeys([*ADAPTERS, *map(_family, ADAPTERS)])
    wanted = {require_known("library or adapter", name, known) for name in names} or known
    return [each for name, each in ADAPTERS.items() if name in wanted or _family(name) in wanted]


def load(name: str, **changes: Any) -> Implementation:
    if name in ADAPTERS:
        return ADAPTERS[name].load(**changes)
    if family := [each for each in ADAPTERS if _family(each) == name]:
        raise InvalidInput(
            f"{name} has several adapters: {', '.join(family)}. Name one, or judge them all with "
            f"`seamcheck doctor {name}`"
        )
    hint = call("suggest", word=name, known=[*OWN_BACKENDS, *ADAPTERS])
    raise InvalidInput(
        f"there is no backend '{name}'; give cpu, cuda, cuda:portable, PLUGIN.so, "
        f"FILE.py:FUNCTION, fault:NAME or an adapter. {hint}"
    )
