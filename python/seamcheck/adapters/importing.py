"""Imports one module of a package whose `__init__` fails, or needs what the kernel does not."""

import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any


def resolve_alone(name: str) -> Any:
    """Like `pkgutil.resolve_name`, but runs no `__init__` of the packages above the module.

    The module gets a private name, so the library can still be imported whole afterwards.
    """
    root, *folders, module, attribute = name.split(".")
    spec = importlib.util.find_spec(root)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {root!r}")
    package = types.ModuleType("_".join(["_seamcheck", root, *folders]))
    package.__path__ = [str(Path(spec.origin).parent.joinpath(*folders))]
    sys.modules.setdefault(package.__name__, package)
    return getattr(importlib.import_module(f"{package.__name__}.{module}"), attribute)
