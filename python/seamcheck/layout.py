"""How sequences lie in a tensor, and which rank holds which token."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .core.arrays import Array, is_torch
from .core.errors import InvalidInput
from .core.library import call

__all__ = ["Layout", "pad"]


@dataclass(frozen=True)
class Layout:
    """Real and padded lengths, always global. Under bshd and sbhd every padded length is S."""

    lengths: Sequence[int]
    padded: Sequence[int]
    format: str = "thd"
    cp: int = 1
    sp: int = 1
    partition: str = "zigzag"
    tail: int = 0
    """Under thd, the rows past the last sequence."""

    @property
    def ranks(self) -> int:
        return self.cp * self.sp

    @property
    def is_padded(self) -> bool:
        return self.tail > 0 or list(self.lengths) != list(self.padded)

    @property
    def cu_seqlens(self) -> Array:
        return np.cumsum([0, *self.lengths], dtype=np.int32)

    @property
    def cu_seqlens_padded(self) -> Array:
        return np.cumsum([0, *self.padded], dtype=np.int32)

    def rows(self, rank: int) -> Array:
        """The index map: for each of a rank's tokens, its row in the whole, in memory order."""
        if not 0 <= rank < self.ranks:
            raise InvalidInput(f"there is no rank {rank} among {self.ranks}")
        own = np.flatnonzero(self._origins[:, 3] == rank)
        return own[np.argsort(self._origins[own, 4])].reshape(self._token_axes(self.ranks))

    def sequences(self, rank: int) -> Array:
        """The sequence of each of a rank's tokens. The tail counts as one more."""
        return self._origins[self.rows(rank), 0]

    def positions(self, rank: int) -> Array:
        """The position in its sequence of each of a rank's tokens."""
        return self._origins[self.rows(rank), 1]

    def is_real(self, rank: int) -> Array:
        """False where a rank holds padding."""
        return self._origins[self.rows(rank), 2] == 1

    def shard(self, whole: Any, rank: int) -> Any:
        """A rank's part of a NumPy array or a torch tensor."""
        return self._flatten(whole, 1)[self.rows(rank)]

    def gather(self, shards: Sequence[Any]) -> Any:
        """The whole, from every rank's part."""
        if len(shards) != self.ranks:
            raise InvalidInput(f"there are {len(shards)} shards for {self.ranks} ranks")
        parts = [self._flatten(shard, self.ranks) for shard in shards]
        if is_torch(parts[0]):
            import torch

            joined = torch.cat(parts)
        else:
            joined = np.concatenate(parts)
        places = self._origins[:, 3] * len(parts[0]) + self._origins[:, 4]
        return joined[places.reshape(self._token_axes(1))]

    def _token_axes(self, parts: int) -> tuple[int, ...]:
        if self.format == "thd":
            return ((sum(self.padded) + self.tail) // parts,)
        batch, length = len(self.padded), self.padded[0] // parts
        return (batch, length) if self.format == "bshd" else (length, batch)

    def _flatten(self, tensor: Any, parts: int) -> Any:
        axes = self._token_axes(parts)
        if tuple(tensor.shape[: len(axes)]) != axes:
            raise InvalidInput(f"shape {tuple(tensor.shape)} does not start with {axes}")
        return tensor.reshape(len(self._origins) // parts, *tensor.shape[len(axes) :])

    @functools.cached_property
    def _origins(self) -> Array:
        return call(
            "place",
            lengths=[int(length) for length in self.lengths],
            padded=[int(length) for length in self.padded],
            format=self.format,
            cp=self.cp,
            sp=self.sp,
            partition=self.partition,
            tail=self.tail,
        )


def pad(
    lengths: Sequence[int],
    *,
    format: str = "thd",
    cp: int = 1,
    sp: int = 1,
    partition: str = "zigzag",
) -> Layout:
    """The layout with the least padding that this sharding accepts."""
    real = [int(length) for length in lengths]
    padded = call("pad", lengths=real, format=format, cp=cp, sp=sp, partition=partition)
    return Layout(real, padded, format, cp, sp, partition)
