"""Puts a case file on the disk in pieces, so that no tensor is ever copied whole."""

import contextlib
import itertools
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..core.arrays import Array, widened
from ..core.errors import InvalidInput
from ..core.library import call
from .contents import Contents

REFUSAL = "seamcheck_refusal"
"""The attribute that makes `check` refuse a file. Its text is the reason."""

_PIECE_ELEMENTS = 2**18


def _pieces(array: Array) -> Iterator[tuple[list[int], Array]]:
    """Each piece with the index of its first element."""
    shape = array.shape
    if array.size <= _PIECE_ELEMENTS:
        yield [0] * array.ndim, array
        return
    axis = next(a for a in range(array.ndim) if math.prod(shape[a + 1 :]) <= _PIECE_ELEMENTS)
    step = _PIECE_ELEMENTS // math.prod(shape[axis + 1 :])
    for *outer, first in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        index = (*(slice(i, i + 1) for i in outer), slice(first, first + step))
        yield [*outer, first] + [0] * (array.ndim - axis - 1), array[index]


@contextlib.contextmanager
def drafted(target: Path, contents: Contents) -> Iterator[Path]:
    """A hidden file beside `target` that holds `contents`. It is removed unless it was moved."""
    draft = target.with_name(f".seamcheck-{uuid.uuid4().hex}.tmp")
    try:
        call("write", path=str(draft), attributes=contents.attributes, arrays={})
        for name, array in contents.arrays:
            for start, piece in _pieces(array):
                part = np.asarray(widened(piece), order="C")
                where = {"name": name, "whole": array.shape, "start": start}
                call("amend_array", path=str(draft), part=part, **where)
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        yield draft
    except (InvalidInput, OSError) as error:
        raise InvalidInput(str(error).replace(str(draft), str(target))) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def mark_refused(path: Path, reason: str) -> None:
    call("amend_attributes", path=str(path), attributes={REFUSAL: reason}, arrays={})
