"""Gets a function to the worker process, wherever it was defined.

One in a module goes by name. One in a notebook, a script or another function goes by value, with
the globals that it uses.
"""

import importlib
import linecache
import pickle
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle

from ..core.errors import InvalidInput
from .implementation import Implementation


def _is_global(thing: Any) -> bool:
    """Whether its module holds it under its own name."""
    found: Any = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing


def file_target(implementation: Implementation) -> str | None:
    """FILE.py:FUNCTION or an adapter's name, if it has such a name."""
    if implementation.backend:
        return implementation.backend
    file = getattr(sys.modules.get(implementation.__module__), "__file__", None) or ""
    if file.endswith(".py") and _is_global(implementation):
        return f"{file}:{implementation.__name__}"
    return None


def _triton_kernel(function: types.FunctionType, source: list[str]) -> Any:
    # Triton reads a kernel's source, and a notebook's cell is in no file.
    file = function.__code__.co_filename
    linecache.cache[file] = (0, None, source, file)
    return importlib.import_module("triton").jit(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, thing: Any) -> Any:
        if type(thing).__name__ == "JITFunction":
            return _triton_kernel, (thing.fn, linecache.getlines(thing.fn.__code__.co_filename))
        return super().reducer_override(thing)


def ship(implementation: Implementation, folder: Path) -> str:
    """Returns FILE.py:FUNCTION, writing into `folder` if need be."""
    by_file = file_target(implementation)
    if by_file and implementation.__module__ != "__main__":
        return by_file
    try:
        with open(folder / "shipped_function.pickle", "wb") as file:
            _Pickler(file).dump(implementation)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RecursionError) as error:
        if by_file:
            return by_file  # The worker runs the script as far as its call of seamcheck.run.
        raise InvalidInput(
            f"{implementation.__name__} uses an object that cannot be sent to another process "
            f"({error}); make that object inside the function, or move the function to a file"
        ) from error
    stub = folder / "shipped_function.py"
    stub.write_text(
        "import pathlib, pickle\n"
        "function = pickle.loads(pathlib.Path(__file__).with_suffix('.pickle').read_bytes())\n"
    )
    return f"{stub}:function"
