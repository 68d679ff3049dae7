"""Makes a transformers model use our kernels."""

from typing import Any


def patch(model: Any) -> list[str]:
    """Changes this one model in place, and returns the names of the modules that it changed.

    It raises `Unsupported`, and changes nothing, if some layer would still mix packed sequences.
    """
    from .model import patch_model  # Only this needs transformers.

    return patch_model(model)
