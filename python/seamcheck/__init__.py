"""Judge your own kernels for the ops of long-context training against float64 references.

Everything here is a thin front: the cases, the references and the judge are the C++ library's.
"""

from . import layout, reference
from .core.errors import InvalidInput, Unsupported
from .declaring.case import Case
from .declaring.conventions import Conventions
from .declaring.implementation import Implementation, implements
from .dumps.capture import capture
from .dumps.files import CaseFile, convert, golden_files, load, save
from .layout import Layout
from .models.check import check_model
from .running.pytest_cases import as_model_tests, as_tests
from .running.result import ModelResult, Result, Verdict, WayVerdict
from .running.run import check, list_cases, run

__all__ = [
    "Case",
    "CaseFile",
    "Conventions",
    "Implementation",
    "InvalidInput",
    "Layout",
    "ModelResult",
    "Result",
    "Unsupported",
    "Verdict",
    "WayVerdict",
    "as_model_tests",
    "as_tests",
    "capture",
    "check",
    "check_model",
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
    from .core.library import call

    if name == "__version__":
        return call("version")
    raise AttributeError(f"module 'seamcheck' has no attribute {name!r}")
