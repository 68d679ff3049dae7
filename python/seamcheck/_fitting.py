"""Fits the matrix to what a function supports.

The matrix covers pairs of choices, so a function with several restrictions supports almost none of
it. Each unsupported case is therefore replaced by its nearest supported one, which keeps the
lengths, data and other choices that made it worth running.
"""

import contextlib
import zlib
from collections.abc import Iterator

from ._case import Case, case_of
from ._declaration import Declaration
from ._errors import InvalidInput
from ._library import call

Words = dict[str, str]

_PADDING = ("padded", "tail", "padded_k", "tail_k")
_SHARDING = ("format", "cp", "sp", "partition")


def _parse(op: str, words: Words) -> tuple[str, Case]:
    parsed = call("case", descriptor=" ".join([op, *map("=".join, words.items())]))
    return parsed["descriptor"], case_of(parsed["request"])


def _without(words: Words, *keys: str) -> Words:
    return {key: value for key, value in words.items() if key not in keys}


def _with_declared_values(words: Words, case: Case, declaration: Declaration, turn: int) -> Words:
    untold = declaration.untold(case)
    edited = _without(words, *untold, "with")
    if "lens_k" in untold:
        edited = _without(edited, "padded_k", "tail_k")
    if extras := case.extras.difference(untold):
        edited["with"] = ",".join(sorted(extras))
    for name, values in declaration.allowed.items():
        if case.value(name) not in values:
            turn, index = divmod(turn, len(values))
            edited[name] = str(values[index])
    most = declaration.max_ranks
    if int(edited["cp"]) * int(edited.get("sp", 1)) > most:
        sizes = [size for size in declaration.allowed.get("cp", [most]) if size <= most]
        edited.update(cp=str(max(sizes, default=1)), sp="1")
    if any(edited.get(key) != words.get(key) for key in _SHARDING):
        edited = _without(edited, *_PADDING, "offsets")
    return edited


def _with_padding_as_tokens(words: Words, case: Case) -> Words:
    lengths = {"lens": case.layout.padded}
    if case.key_layout:
        lengths["lens_k"] = case.key_layout.padded
    edited = {key: ",".join(map(str, values)) for key, values in lengths.items()}
    return {**_without(words, *_PADDING), **edited}


def _candidates(descriptor: str, declaration: Declaration) -> Iterator[tuple[str, Case]]:
    """Each is further from the case than the one before."""
    op, *pairs = descriptor.split()
    words = dict(pair.split("=", 1) for pair in pairs)
    words = _without(words, "scheme")  # A function has a way of its own.
    if not declaration.strided:
        words = _without(words, "memory")
    original = _parse(op, words)[1]
    if not original.is_valid:
        yield _parse(op, words)
        return
    words = _with_declared_values(words, original, declaration, zlib.crc32(descriptor.encode()))
    for edited in (words, _without(words, "tail", "tail_k"), _without(words, "tail", "dv", "v")):
        with contextlib.suppress(InvalidInput):
            name, case = _parse(op, edited)
            yield name, case
            yield _parse(op, _with_padding_as_tokens(edited, case))


def fit(descriptor: str, declaration: Declaration) -> str:
    """The nearest supported case, or the same one if there is none."""
    for name, case in _candidates(descriptor, declaration):
        # The worker reports a predicate that raises.
        with contextlib.suppress(Exception):
            if declaration.objection(case) is None:
                return name
    return descriptor
