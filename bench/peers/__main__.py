"""Times our kernels and their peers in turn, on the same inputs, and prints the ratios.

Other flags go to seamcheck_bench, such as --backend cpu,reference or --benchmark_filter=gdn.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from our_run import OurRun, listing
from peer_rows import Row, error_row, median_of, repetitions_by_name, timed_rows
from peer_table import figure, markdown
from peer_warm_up import WarmUp

DEFAULT_PROGRAM = Path(__file__).resolve().parents[2] / "build/bin/seamcheck_bench"
DIRECTIONS = ("forward", "backward", "forward_backward")
PACKAGES = ("torch", "triton", "flash-attn-4", "fla-core", "mcore-bridge")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="bench/peers", description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", type=Path, default=DEFAULT_PROGRAM, help="seamcheck_bench")
    parser.add_argument("--json", type=Path, help="keeps our rows and the peers' in this file")
    parser.add_argument("--markdown", type=Path, help="keeps the tables in this file")
    parser.add_argument("--repetitions", type=int, default=10)
    parser.add_argument("--all", action="store_true", help="also times what has no peer")
    parser.add_argument(
        "--through-pytorch", action="store_true", help="times seamcheck.kernels as the only peer"
    )
    arguments, others = parser.parse_known_args()
    if not arguments.program.is_file():
        parser.error(f"{arguments.program} does not exist; build it, or name it with --program")
    for path in (arguments.json, arguments.markdown):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}")
    if arguments.repetitions < 1:
        parser.error("--repetitions must be positive")
    return arguments, others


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
    from exported import Exported
    from peer_kernels import Prepare, peers_of
    from peer_timing import copy_seconds, kernel_seconds
    from through_pytorch import through_pytorch

    case, repetitions = Exported(folder), arguments.repetitions
    peers = (through_pytorch if arguments.through_pytorch else peers_of)(case)

    def measure(prepare: Prepare, direction: str) -> list[float]:
        return kernel_seconds(case, prepare(case), direction, repetitions)

    for direction in DIRECTIONS:
        our_row = ours.get(case.name(direction), [{}])[0]
        if "bytes_per_second" not in our_row:
            continue
        moved = our_row["bytes_per_second"] * our_row["real_time"] / 1e3
        measures = {
            peer: functools.partial(measure, prepare, direction) for peer, prepare in peers.items()
        } or {"copy": functools.partial(copy_seconds, moved, repetitions)}
        for peer, measure_peer in measures.items():
            yield from rows_or_error(case.name(direction, peer), our_row, measure_peer)


def names_in(folder: Path) -> list[str]:
    case = json.loads((folder / "case.json").read_text())
    return [f"{case['op']}/{way}/{case['backend']}/{case['shape']}" for way in DIRECTIONS]


def missing_torch(name: str) -> Row:
    op, direction, backend, shape = name.split("/", 3)
    peer_name = f"{op}/{direction}/{backend}/peer:pytorch/{shape}/manual_time"
    return error_row(peer_name, "missing: every peer needs torch")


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
            yield from map(missing_torch, names)
        else:
            yield from time_peers(folder, ours, arguments)
            importlib.import_module("torch").cuda.empty_cache()
        shutil.rmtree(folder)


def peer_versions() -> str:
    found = []
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


def keep(path: Path | None, text: str, is_final: bool) -> None:
    """Replaces the file in one step, so that a run that is killed leaves a whole one."""
    if path is None:
        return
    if path.is_file() or not path.exists():
        draft = path.resolve().with_name(f".{path.name}.partial")
        draft.write_text(text)
        draft.replace(path.resolve())
    elif is_final:  # A pipe takes one version.
        path.write_text(text)


def compare(arguments: argparse.Namespace, others: list[str], scratch: Path) -> int:
    began = time.monotonic()
    command = [
        str(arguments.program),
        *([] if arguments.all else ["--with-peers"]),
        f"--export={scratch}",
        f"--benchmark_repetitions={arguments.repetitions}",
        *others,
    ]
    listed = listing(command)
    run = OurRun(command, scratch / "results.json")
    peer_rows: list[Row] = []
    tables = ""
    try:
        on_card = {name: text for name, text in listed.items() if "/cuda/" in name}
        warm_up = WarmUp([] if arguments.through_pytorch else list(dict.fromkeys(on_card.values())))
        for _ in run.turns():
            warm_up.wait()  # The first turn comes after the checks, and before any timing.
            if (results := run.results()) is None:
                continue
            ours = repetitions_by_name(results["benchmarks"])
            peer_rows += new_peer_rows(scratch, listed, ours, arguments)
            results["benchmarks"] += peer_rows
            results["context"]["peers"] = peer_versions()
            extent = "" if len(ours) == len(listed) else f" for {len(ours)} of {len(listed)} rows"
            seconds = time.monotonic() - began
            tables = markdown(
                results, f"Medians of {arguments.repetitions}. It took {seconds:.0f} s{extent}."
            )
            is_final = run.process.returncode is not None
            keep(arguments.json, json.dumps(results, indent=1) + "\n", is_final)
            keep(arguments.markdown, tables, is_final)
    finally:
        run.stop()
        print(tables, end="", flush=True)
    return run.process.returncode if tables and run.process.returncode in (0, 1) else 2


def main() -> int:
    arguments, others = parse_arguments()
    # A run that is told to end still prints what it has, and clears its inputs away.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="seamcheck-peers-") as scratch:
        return compare(arguments, others, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
