"""Times each configuration of seamcheck_bench, and then its peers on the same inputs."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Container, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from our_run import OurRun, listing
from peer_rows import Row, error_row, median_of, repetitions_by_name, timed_rows
from peer_table import figure

DIRECTIONS = ("forward", "backward", "forward_backward")


class Progress(NamedTuple):
    file: dict[str, Any]  # In Google Benchmark's format.
    extent: str  # Empty once all rows are there.
    status: int | None  # The program's, once it has ended.


def rows_or_error(name: str, ours: Row, measure: Callable[[], list[float]]) -> list[Row]:
    began = time.monotonic()
    try:
        rows = timed_rows(name, measure(), ours)
    except ImportError as error:
        rows = [error_row(name, f"missing: {error}")]
    except Exception as error:  # A peer may fail in any way, and the others must still run.
        rows = [error_row(name, f"not timed: {' '.join(str(error).split())[:300]}")]
    median = median_of(rows, "real_time")
    outcome = rows[0]["error_message"] if median is None else f"{figure(median)} ms"
    print(f"{name}: {outcome}, after {time.monotonic() - began:.1f} s", file=sys.stderr, flush=True)
    return rows


def time_peers(
    folder: Path, ours: dict[str, list[Row]], arguments: argparse.Namespace
) -> Iterator[Row]:
    """Of the configuration that was exported to `folder`."""
    # These need PyTorch, which may be missing.
    from case import exported_case
    from peer_kernels import Prepare, peers_of
    from peer_timing import copy_seconds, kernel_seconds

    case, repetitions = exported_case(folder), arguments.repetitions
    if not arguments.through_pytorch:
        peers = peers_of(case)
    else:  # One process cannot run several ranks.
        from our_kernels import OURS

        peers = {"in_pytorch": OURS[case.op]} if case.cp == 1 else {}

    def measure(prepare: Prepare, direction: str) -> list[float]:
        return kernel_seconds(case, prepare(case), direction, repetitions)

    for direction, name in zip(DIRECTIONS, names_in(folder), strict=True):
        our_row = ours.get(f"{name}/manual_time", [{}])[0]
        if "bytes_per_second" not in our_row:
            continue
        moved = our_row["bytes_per_second"] * our_row["real_time"] / 1e3
        measures = {
            peer: functools.partial(measure, prepare, direction) for peer, prepare in peers.items()
        } or {"copy": functools.partial(copy_seconds, moved, repetitions)}
        for peer, measure_peer in measures.items():
            yield from rows_or_error(peer_name(name, peer), our_row, measure_peer)


def names_in(folder: Path) -> list[str]:
    case = json.loads((folder / "case.json").read_text())
    return [f"{case['op']}/{way}/{case['backend']}/{case['shape']}" for way in DIRECTIONS]


def peer_name(name: str, peer: str) -> str:
    op, direction, backend, shape = name.split("/", 3)
    return f"{op}/{direction}/{backend}/peer:{peer}/{shape}/manual_time"


def new_peer_rows(
    scratch: Path,
    listed: Container[str],
    ours: dict[str, list[Row]],
    arguments: argparse.Namespace,
) -> Iterator[Row]:
    """For each exported configuration that has all of our rows. Its inputs are then deleted."""
    for folder in sorted(path.parent for path in scratch.glob("*/case.json")):
        names = [name for name in names_in(folder) if name in listed]
        if any(f"{name}/manual_time" not in ours for name in names):
            continue
        if importlib.util.find_spec("torch") is None:
            for name in names:
                yield error_row(peer_name(name, "pytorch"), "missing: every peer needs torch")
        else:
            yield from time_peers(folder, ours, arguments)
            importlib.import_module("torch").cuda.empty_cache()
        shutil.rmtree(folder)


def results(arguments: argparse.Namespace, flags: list[str]) -> Generator[Progress, None, None]:
    """After each configuration. `flags` go to seamcheck_bench."""
    with tempfile.TemporaryDirectory(prefix="seamcheck-peers-") as scratch:
        command = [
            str(arguments.program),
            *([] if arguments.all else ["--with-peers"]),
            f"--export={scratch}",
            f"--benchmark_repetitions={arguments.repetitions}",
            *flags,
        ]
        listed = listing(command)
        run = OurRun(command, Path(scratch, "results.json"))
        peer_rows: list[Row] = []
        try:
            for _ in run.turns():
                if (found := run.results()) is None:
                    continue
                ours = repetitions_by_name(found["benchmarks"])
                peer_rows += new_peer_rows(Path(scratch), listed, ours, arguments)
                found["benchmarks"] += peer_rows
                extent = f" for {len(ours)} of {len(listed)} rows" * (len(ours) < len(listed))
                yield Progress(found, extent, run.process.returncode)
        finally:
            run.stop()
