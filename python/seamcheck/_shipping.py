"""Gets a function to the worker process, wherever it was defined.

One in a module goes by name. One in a notebook, a script or another function goes by value, with
the globals that it uses. The worker is the same interpreter, so bytecode travels as it is.
"""

import builtins
import importlib
import linecache
import marshal
import pickle
import sys
import types
from pathlib import Path
from typing import Any

from ._errors import InvalidInput
from ._implementation import Implementation


def _is_global(thing: Any) -> bool:
    """Whether its module holds it under its own name."""
    found: Any = sys.modules.get(thing.__module__)
    for name in thing.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is thing


def _goes_by_name(thing: Any) -> bool:
    return thing.__module__ != "__main__" and _is_global(thing)


def file_target(implementation: Implementation) -> str | None:
    """FILE.py:FUNCTION, if it has such a name."""
    file = getattr(sys.modules.get(implementation.__module__), "__file__", None) or ""
    if file.endswith(".py") and _is_global(implementation):
        return f"{file}:{implementation.__name__}"
    return None


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    return set(code.co_names).union(*inner)


def _empty_function(code: bytes, namespace: dict[str, Any], cells: Any, source: Any) -> Any:
    loaded = marshal.loads(code)
    if source:  # Triton reads a kernel's source, and a notebook's cell is in no file.
        linecache.cache[loaded.co_filename] = (0, None, source, loaded.co_filename)
    namespace.setdefault("__builtins__", builtins)
    return types.FunctionType(loaded, namespace, closure=cells)


def _fill_function(function: types.FunctionType, state: Any) -> None:
    used_globals, attributes, _submodules = state
    function.__globals__.update(used_globals)
    _set_attributes(function, attributes)


def _set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(thing, name, value)


def _empty_cell() -> types.CellType:
    return types.CellType()


def _empty_class(metaclass: Any, name: str, bases: tuple[type, ...]) -> Any:
    return metaclass(name, bases, {})


def _triton_kernel(function: Any) -> Any:
    return importlib.import_module("triton").jit(function)


class _ByValue(pickle.Pickler):
    """Things are made empty and filled afterwards, so that they may refer to each other."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, types.ModuleType):
            return importlib.import_module, (thing.__name__,)
        if isinstance(thing, types.FunctionType) and not _goes_by_name(thing):
            return self._reduce_function(thing)
        if isinstance(thing, types.CellType):
            state = {"cell_contents": thing.cell_contents}
            return _empty_cell, (), state, None, None, _set_attributes
        if isinstance(thing, staticmethod | classmethod):
            return type(thing), (thing.__func__,)
        if isinstance(thing, property):
            return property, (thing.fget, thing.fset)
        if isinstance(thing, type) and (
            thing.__module__ == "__main__" or "<" in thing.__qualname__
        ):
            made_anew = ("__dict__", "__weakref__", "_abc_impl", "_backward_cls")
            state = {name: value for name, value in vars(thing).items() if name not in made_anew}
            arguments = type(thing), thing.__name__, thing.__bases__
            return _empty_class, arguments, state, None, None, _set_attributes
        if type(thing).__name__ == "JITFunction":
            return _triton_kernel, (thing.fn,)
        return NotImplemented

    def _reduce_function(self, function: types.FunctionType) -> Any:
        code, scope = function.__code__, function.__globals__
        names = _names_in(code)
        used = {name: scope[name] for name in names if name in scope}
        # `torch.nn.attention` is an attribute of its parent only once it has been imported.
        roots = {value.__name__ for value in used.values() if isinstance(value, types.ModuleType)}
        submodules = [
            module
            for name, module in list(sys.modules.items())
            for root in roots
            if name.startswith(f"{root}.") and names.issuperset(name[len(root) + 1 :].split("."))
        ]
        kept = ("__defaults__", "__kwdefaults__", "__qualname__", "__annotations__", "__dict__")
        state = used, {name: getattr(function, name) for name in kept}, submodules
        namespace = self._namespaces.setdefault(id(scope), {"__name__": scope.get("__name__")})
        source = linecache.getlines(code.co_filename)
        arguments = marshal.dumps(code), namespace, function.__closure__, source
        return _empty_function, arguments, state, None, None, _fill_function


def ship(implementation: Implementation, folder: Path) -> str:
    """Returns FILE.py:FUNCTION, writing into `folder` if need be."""
    by_file = file_target(implementation)
    if by_file and _goes_by_name(implementation):
        return by_file
    try:
        with open(folder / "shipped_function.pickle", "wb") as file:
            _ByValue(file).dump(implementation)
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
