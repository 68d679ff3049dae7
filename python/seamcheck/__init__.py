"""Judge your own kernels for the ops of long-context training against float64 references.

Everything here is a thin front: the cases, the references and the judge are the C++ library's.
"""

from . import layout, reference
from ._capture import capture
from ._case import Case
from ._conventions import Conventions
from ._errors import InvalidInput, Unsupported
from ._files import CaseFile, convert, golden_files, load, save
from ._implementation import Implementation, implements
from ._pytest import as_tests
from ._result import Result, Verdict
from ._run import check, list_cases, run
from .layout import Layout

__all__ = [
    "Case",
    "CaseFile",
    "Conventions",
    "Implementation",
    "InvalidInput",
    "Layout",
    "Result",
    "Unsupported",
    "Verdict",
    "as_tests",
    "capture",
    "check",
    "convert",
    "golden_files",
    "implements",
    "layout",
    "list_cases",
    "load",
    "reference",
    "run",
    "save",
]


def __getattr__(name: str) -> str:
    from ._library import call

    if name == "__version__":
        return call("version")
    raise AttributeError(f"module 'seamcheck' has no attribute {name!r}")
