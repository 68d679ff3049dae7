"""Asks beforehand whether a call would be served."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..core.errors import InvalidInput, Unsupported
from ._launch import Planned, planning_only


@dataclass(frozen=True)
class Support:
    """True if the call is served. Otherwise `reason` is the message that it would raise."""

    reason: str = ""

    def __bool__(self) -> bool:
        return not self.reason


def supports(function: Callable[..., Any] | str, /, *arguments: Any, **keywords: Any) -> Support:
    """Whether one of our functions, or the one of this name, serves these arguments in both passes.

    It runs no kernel and sends nothing, so it cannot check the values in a tensor.
    """
    from . import FUNCTIONS

    name = function if isinstance(function, str) else getattr(function, "__name__", repr(function))
    if name not in FUNCTIONS:
        raise InvalidInput(f"{name} is none of the functions {', '.join(FUNCTIONS)}")
    token = planning_only.set(True)
    try:
        with torch.enable_grad():
            FUNCTIONS[name](*arguments, **keywords)
    except (InvalidInput, Unsupported, TypeError) as error:
        return Support(str(error))
    except Planned:
        return Support()
    finally:
        planning_only.reset(token)
    return Support("tensors without memory cannot be planned for")
