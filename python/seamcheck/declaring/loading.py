"""From FILE.py:FUNCTION, or an adapter's name, to the function."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from ..core.errors import InvalidInput, describe_exception
from ..core.library import require_known
from .implementation import Implementation


class _ReachedRun(BaseException):
    """Ends the import of a script that goes on to call `seamcheck.run` itself."""


_importing = False


def is_importing() -> bool:
    """Whether a worker is reading the file that holds its function."""
    return _importing


def stop_if_importing() -> None:
    if _importing:
        raise _ReachedRun


def _import_file(path: Path) -> ModuleType:
    global _importing
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    sys.path.insert(0, str(root))
    if path.stem == "__init__":
        parts.pop()
    if len(parts) > 1:
        importlib.import_module(".".join(parts[:-1]))
    name = ".".join(parts)
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    name = f"{name}_under_test" if name in sys.modules else name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _importing = True
    try:
        spec.loader.exec_module(module)
    except _ReachedRun:
        pass
    finally:
        _importing = False
    return module


def load_target(target: str) -> Implementation:
    if ".py" not in target:
        from .. import adapters  # They are declared with this subpackage.

        return adapters.load(target)
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not Path(file).is_file():
        raise InvalidInput(f"there is no Python file {file or name}")
    try:
        names = vars(_import_file(Path(file).resolve()))
    except Exception as error:
        raise InvalidInput(f"importing {file} raised {describe_exception(error)}") from error
    found = names.get(name)
    if isinstance(found, Implementation):
        return found
    known = [key for key, value in names.items() if isinstance(value, Implementation)]
    if found is None and known:
        require_known("function", name, known)
    raise InvalidInput(f"{file} has no function {name} that is marked with @seamcheck.implements")
