"""The file and the `dump_id` of a captured call, which keep it apart from earlier runs.

A rank takes a file name that is free. The ranks' files are merged by `dump_id` alone, so that is
all they must agree on.
"""

import collections
import contextlib
import hashlib
import itertools
import os
import re
import sys
import time
import uuid
from pathlib import Path
from typing import Any

# How often this process has captured under each name. The ranks of a group count alike.
_captures: collections.Counter[Path] = collections.Counter()


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def membership(group: Any) -> tuple[int, list[int]]:
    """This process's global rank, and those of its group."""
    if not (dist := _distributed()):
        return 0, [0]
    own = dist.get_rank()
    return own, [own] if group is None else dist.get_process_group_ranks(group)


def job_token() -> str | None:
    """The first rank to ask leaves it in the store of torch.distributed, so no rank waits."""
    if not (dist := _distributed()):
        return None
    key = f"seamcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    with contextlib.suppress(RuntimeError):  # The store's host may have finished.
        store = dist.distributed_c10d._get_default_store()
        return store.compare_set(key, "", uuid.uuid4().hex[:12]).decode()
    return None


def _process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _has_older_files(folder: Path, stem: str, suffix: str) -> bool:
    pattern = re.compile(rf"{re.escape(stem)}-rank\d+{suffix}\.h5")
    files = [path for path in folder.iterdir() if pattern.fullmatch(path.name)]
    return any(path.stat().st_mtime < _process_start() for path in files)


def claim(
    folder: Path, stem: str, rank: int, group: str, token: str | None, given_id: str | None
) -> tuple[Path, str]:
    """Makes an empty file for this rank, and returns it with its `dump_id`."""
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        suffix = f"-{number}" if number > 1 else ""
        # With no token, the suffix tells runs apart, and an earlier run may lack this rank's file.
        if not (token or given_id) and _has_older_files(folder, stem, suffix):
            continue
        path = folder / f"{stem}-rank{rank}{suffix}.h5"
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    if token:
        _captures[folder / f"{stem}-rank{rank}"] += 1
        suffix = f"-{token}-{_captures[folder / f'{stem}-rank{rank}']}"
    digest = hashlib.sha256(f"{folder} {group}".encode()).hexdigest()[:12]
    return path, (given_id or f"{stem}-{digest}") + suffix
