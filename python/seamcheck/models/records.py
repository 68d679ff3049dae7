"""What a run is told to do, what the baseline recorded, and what a run saw against that."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ..core.arrays import Array
from .sites import Anatomy, Place
from .tables import Tables

Key = tuple[Place, bool]
"""A site, and whether its gradient is meant."""

LOSS = "the loss"
NOT_JUDGED = -1.0
_SKETCH_COLUMNS = 16


def sketch(rows: torch.Tensor, columns: int = _SKETCH_COLUMNS) -> torch.Tensor:
    """A linear map of each row to a few numbers, which keeps its length roughly."""
    if rows.shape[1] <= columns:
        return rows.float()
    return rows.float() @ _projection(rows.shape[1], columns, rows.device)


def read(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Brings tensors of one type to the host in one copy."""
    if not tensors or all(tensor.is_cpu for tensor in tensors):
        return [tensor.numpy() for tensor in tensors]
    joined = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


@functools.cache
def _projection(features: int, columns: int, device: torch.device) -> torch.Tensor:
    values = np.random.default_rng(0).standard_normal((features, columns), np.float32)
    return torch.from_numpy(values / columns**0.5).to(device)


@dataclass(frozen=True)
class Job:
    """How to run an arrangement."""

    gradients: bool
    changed: Array | None = None
    """Tokens that get other inputs. They are not put right, and their gradient must be 0."""
    gain: float = 1
    """Multiplies the gradient of the result."""
    share: float = 1
    """So does this, but the model is expected to undo it."""
    shake: float = 0
    """Each anchor's values move by this share, up or down at random, once they are put right."""
    shake_seed: int = 0
    released: frozenset[Place] = frozenset()
    """Anchors that are left alone."""
    limits: Mapping[Place, Array] | None = None
    """If given, values are put right only where they are within these."""
    stretched: frozenset[Place] = frozenset()
    """Anchors whose values past those limits are made huge, to see whether anything reads them."""
    stretch: float = 2**10
    in_place: bool = False
    """Values are put right in the model's own tensors. A copy would heal a cache that keeps a
    view of a reused buffer."""


class Recording:
    """The baseline's rows at each site, and which of them are known."""

    def __init__(
        self, anatomy: Anatomy, lens: tuple[int, ...], detailed: bool, wants_loss: bool
    ) -> None:
        """`detailed` is whether sites that are no anchors are watched too."""
        self.anatomy, self.lens = anatomy, lens
        self.detailed, self.wants_loss = detailed, wants_loss
        self.size = sum(lens) + 1
        self.known: dict[Key, Array] = {}
        self.dtypes: dict[Key, torch.dtype] = {}
        self.tables = Tables(self.size)  # Of bytes, as NumPy has no bf16.

    def rows(self, key: Key, span: range | None = None) -> torch.Tensor:
        values = self.tables.read(key, span or range(self.size))
        return torch.from_numpy(values).view(self.dtypes[key])


@dataclass
class Observation:
    sketches: Tables
    """Of each token's difference from the baseline."""
    errors: dict[Key, Array] = field(default_factory=dict)
    """The length of that difference, or NOT_JUDGED."""
    totals: dict[str, Array] = field(default_factory=dict)
    """The loss, and a sketch of each weight's gradient."""
    miscounted: set[Place] = field(default_factory=set)
    """Anchors that were put right, and then proved to play another part here."""

    def add(self, other: "Observation") -> None:
        """Takes in another rank's."""
        for key, errors in other.errors.items():
            self.errors[key] = np.maximum(self.errors.get(key, NOT_JUDGED), errors)
            self.sketches.add(key, range(len(errors)), other.sketches[key])
        for name, total in other.totals.items():
            self.totals[name] = self.totals.get(name, 0) + total
        self.miscounted |= other.miscounted
