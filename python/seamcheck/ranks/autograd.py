"""The gradients of a torch function."""

from collections.abc import Callable, Mapping
from typing import Any

from ..core.arrays import is_torch, to_numpy
from ..core.errors import WrongResult


def _is_constant(output: Any) -> bool:
    values = to_numpy(output).reshape(-1)
    return bool((values == values[:1]).all())


def gradients(
    outputs: Mapping[str, Any],
    seed: Callable[[str], Any],
    leaves: Mapping[str, Any],
    *,
    may_be_detached: bool,
) -> dict[str, Any]:
    """Of each leaf. `seed` gives an output's incoming gradient."""
    import torch

    attached = [
        name for name, output in outputs.items() if is_torch(output) and output.requires_grad
    ]
    for name, output in outputs.items():
        # Sound code may return plain zeros where it has no work. Their gradient is judged as 0.
        if name not in attached and not may_be_detached and not _is_constant(output):
            raise WrongResult(
                f"its {name} is detached from its inputs, so it has no gradients; "
                "if that is meant, say gradients=False"
            )
    found = [None] * len(leaves)
    if attached:
        found = torch.autograd.grad(
            [outputs[name] for name in attached],
            list(leaves.values()),
            [seed(name) for name in attached],
            allow_unused=True,
        )
    return {
        name: torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True)
    }
