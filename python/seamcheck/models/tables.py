"""Tables with a row for each token, kept in a file, so that memory holds one at a time."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..core.arrays import Array
from ..core.errors import InvalidInput

_FOLDERS = ("/tmp", "/var/tmp")


def _is_in_memory(file: str | int) -> bool:
    """Whether its file system is. One that cannot be looked at counts as a disk."""
    with contextlib.suppress(OSError):
        device = os.stat(file).st_dev
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}".encode():
                return line.partition(b" - ")[2].startswith((b"tmpfs ", b"ramfs "))
    return False


def unnamed_file() -> IO[bytes]:
    """Only its owner can read it, and it goes with the last process that has it open."""
    chosen = os.environ.get("TMPDIR")
    folders = [chosen] if chosen else sorted(_FOLDERS, key=_is_in_memory)
    for folder in (*folders, "/dev/shm"):
        with contextlib.suppress(OSError):
            return tempfile.TemporaryFile(dir=folder)
    raise InvalidInput(
        f"no temporary file can be made in {folders[0]}; set TMPDIR to another folder"
    )


def path_of(descriptor: int) -> str:
    """By which another process opens a file, as long as this one has it open."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class Tables:
    """A row is 0 until it is written. A table for which the file has no room stays in memory.

    A pickled copy reads the same file, and must be loaded while the original lives.
    """

    def __init__(self, rows: int) -> None:
        self._rows, self._end = rows, 0
        self._layouts: dict[Hashable, tuple[int, int, np.dtype[Any]]] = {}
        self._held: dict[Hashable, Array] = {}
        with unnamed_file() as file:
            self._own(os.dup(file.fileno()))
        disk = os.fstatvfs(self._file)
        self._room = disk.f_bavail * disk.f_frsize // 2  # Other programs need the disk too.

    def _own(self, descriptor: int) -> None:
        self._file = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": path_of(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._own(os.open(state["_file"], os.O_RDONLY))

    def bytes_in_memory(self) -> int:
        held = sum(table.nbytes for table in self._held.values())
        return held + self._end * _is_in_memory(self._file)

    def __getitem__(self, key: Hashable) -> Array:
        return self.read(key, range(self._rows))

    def read(self, key: Hashable, span: range) -> Array:
        if key in self._held:
            return self._held[key][span.start : span.stop].copy()
        start, columns, dtype = self._layouts[key]
        rows = np.zeros((len(span), columns), dtype)
        rest, at = rows.reshape(-1).view(np.uint8), start + span.start * columns * dtype.itemsize
        while len(rest) and (count := os.preadv(self._file, [rest.data], at)):
            rest, at = rest[count:], at + count
        return rows

    def write(self, key: Hashable, first: int, rows: Array) -> None:
        row_bytes = rows.shape[1] * rows.itemsize
        if key not in self._layouts:
            self._layouts[key] = self._end, rows.shape[1], rows.dtype
            if self._end + self._rows * row_bytes <= self._room:
                self._end += self._rows * row_bytes
            else:
                self._held[key] = np.zeros((self._rows, rows.shape[1]), rows.dtype)
        if key not in self._held:
            rest, at = rows.ravel().view(np.uint8), self._layouts[key][0] + first * row_bytes
            try:
                while len(rest):
                    count = os.pwrite(self._file, rest.data, at)
                    rest, at = rest[count:], at + count
                return
            except OSError:  # A quota, or another program has filled the disk.
                self._held[key], self._room = self[key], 0
        self._held[key][first : first + len(rows)] = rows

    def add(self, key: Hashable, span: range, rows: Array) -> None:
        with np.errstate(all="ignore"):
            total = self.read(key, span) + rows if key in self._layouts else rows
        self.write(key, span.start, total)
