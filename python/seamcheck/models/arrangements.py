"""The ways to arrange the same sequences, as calls of a model."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .. import layout
from ..core.arrays import Array
from ..core.library import call

DEFAULT_WAYS = ("packed", "padded", "left_padded", "decoded", "chunked", "accumulated", "sharded")
WAYS = (*DEFAULT_WAYS, "batched")
CACHED_WAYS = ("decoded", "chunked")

PADDING = -1
"""In place of a token's number. Tables by token have one more row, the last, for it."""

LONGEST_SEAM = 256
"""A window or chunk that is longer than this is reached only by lengths that the user gives."""

_DECODED_TOKENS = 4
_PIECES = (3, 5, 17, 1, 33)


@dataclass(frozen=True)
class Call:
    """One call of the model on one rank. The arrays are [rows of the batch, length]."""

    kind: Literal["alone", "pack", "batch", "piece"]
    tokens: Array
    """Each token's number, with the sequences laid end to end."""
    positions: Array
    sequences: Array
    """Counted from the first of `lengths`."""
    lengths: tuple[int, ...]
    padded: tuple[int, ...]
    """With `lengths`, of the sequences on all ranks together."""


@dataclass(frozen=True)
class Arrangement:
    way: str
    lens: tuple[int, ...]
    ranks: list[list[Call]]
    partition: str = "zigzag"

    @property
    def calls(self) -> list[Call]:
        return [each for calls in self.ranks for each in calls]

    @property
    def has_padding(self) -> bool:
        return any((each.tokens == PADDING).any() for each in self.calls)

    def by_token(self, values: Iterable[Array | int]) -> Array:
        """Gathers a value for each call, or for each of its tokens, into a table by token."""
        table = np.zeros(sum(self.lens) + 1, np.int64)
        for each, value in zip(self.calls, values, strict=True):
            table[each.tokens] = value
        return table[:-1]

    def rank_of_token(self) -> Array:
        return self.by_token(rank for rank, calls in enumerate(self.ranks) for _ in calls)


def sequence_of_token(lens: Sequence[int]) -> Array:
    return np.repeat(np.arange(len(lens)), lens)


def position_of_token(lens: Sequence[int]) -> Array:
    return np.concatenate([np.arange(length) for length in lens])


def default_lens(seams: Iterable[int], longest: int, seed: int) -> tuple[int, ...]:
    """Some of the matrix's lengths, and those around the model's own windows and chunks."""
    choose = np.random.default_rng(seed).choice
    odd = [length for length in call("seam_lengths") if length % 2]
    middle, long, short = (
        int(choose([length for length in odd if low < length < high]))
        for low, high in ((16, 42), (64, 72), (3, 12))
    )
    lens = [middle, 1, long, 2, short]
    for seam in sorted(set(seams)):
        if seam <= LONGEST_SEAM:
            around = (seam - 1, seam, seam + 1) if seam <= 16 else (seam + 3,)
            lens += [length for length in around if length > 0 and length not in lens]
    return tuple(min(length, longest) for length in lens)


def _span(lens: Sequence[int], sequence: int, begin: int, end: int) -> Call:
    """Places before 0 and past the sequence's end are padding."""
    places = np.arange(begin, end)[None]
    is_real = (places >= 0) & (places < lens[sequence])
    return Call(
        "alone",
        np.where(is_real, sum(lens[:sequence]) + places, PADDING),
        places.clip(0),
        np.zeros_like(places),
        (int(is_real.sum()),),
        (end - begin,),
    )


def _joined(kind: Literal["pack", "batch"], spans: Sequence[Call]) -> Call:
    spans = [dataclasses.replace(s, sequences=s.sequences + i) for i, s in enumerate(spans)]
    tokens, positions, sequences = (
        np.concatenate([getattr(span, name) for span in spans], axis=int(kind == "pack"))
        for name in ("tokens", "positions", "sequences")
    )
    lengths, padded = (span.lengths[0] for span in spans), (span.padded[0] for span in spans)
    return Call(kind, tokens, positions, sequences, tuple(lengths), tuple(padded))


def alone(lens: tuple[int, ...], sequences: Iterable[int]) -> Arrangement:
    return Arrangement("alone", lens, [[_span(lens, i, 0, lens[i]) for i in sequences]])


def _pieces(way: str, lens: tuple[int, ...]) -> Iterator[Call]:
    for sequence, length in enumerate(lens):
        ends: Iterable[int] = range(max(length - _DECODED_TOKENS, 1), length)
        if way == "chunked":
            ends = (end for end in itertools.accumulate(_PIECES) if end < length)
        for begin, end in itertools.pairwise([0, *ends, length]):
            yield dataclasses.replace(_span(lens, sequence, begin, end), kind="piece")


def on_one_rank(
    way: str, lens: tuple[int, ...], joins: Literal["pack", "batch"] | None
) -> Arrangement:
    """`joins` is how the model takes several padded sequences at once, if it does."""
    whole = alone(lens, range(len(lens))).calls

    def padded(sequences: Iterable[int]) -> list[Call]:
        # In a batch the longest sequence has no padding, unless no other has any.
        longest = max(lens) + (min(lens) == max(lens) and way != "accumulated")
        spans = []
        for i in sequences:
            size = longest if joins == "batch" else lens[i] + 1 + i % 3
            begin = lens[i] - size if way == "left_padded" else 0
            spans.append(_span(lens, i, begin, begin + size))
        return [_joined(joins, spans)] if joins and spans else spans

    if way in CACHED_WAYS:
        calls = list(_pieces(way, lens))
    elif way == "packed":
        calls = [_joined("pack", whole)]
    elif way == "batched":
        calls = [_joined(joins or "pack", whole)]
    elif way == "accumulated":
        rest = [_joined("pack", whole[1:])] if joins == "pack" else padded(range(1, len(lens)))
        calls = whole[:1] + rest
    else:
        calls = padded(range(len(lens)))
    return Arrangement(way, lens, [calls])


def unpadded_lens(lens: Sequence[int], cps: Iterable[int]) -> tuple[int, ...]:
    """Rounded up, so that no partition over these numbers of ranks needs padding."""
    multiple = 2 * math.lcm(*cps)
    return tuple(-(-length // multiple) * multiple for length in lens)


def sharded(lens: tuple[int, ...], cp: int, partition: str, packs: bool) -> Arrangement:
    """A model that takes no packs gets one sequence in each call."""
    ranks: list[list[Call]] = [[] for _ in range(cp)]
    for first, part in [(0, lens)] if packs else [(i, (n,)) for i, n in enumerate(lens)]:
        placed = layout.pad(part, cp=cp, partition=partition)
        starts = np.cumsum([0, *lens])
        for rank, calls in enumerate(ranks):
            sequences, positions = placed.sequences(rank), placed.positions(rank)
            tokens = np.where(placed.is_real(rank), starts[first + sequences] + positions, PADDING)
            arrays = tokens[None], positions[None], sequences[None]
            calls.append(Call("pack", *arrays, tuple(part), tuple(placed.padded)))
    return Arrangement("sharded", lens, ranks, partition)
