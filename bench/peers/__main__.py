"""Times our kernels and then their peers, on the same inputs, and prints the ratios.

Other flags go to seamcheck_bench, such as --backend cpu,reference or --benchmark_filter=gdn.
"""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from peer_table import Row, error_row, markdown_table, repetitions_by_name, timed_rows
from peer_warm_up import TRITON_OPS, WarmUp

DEFAULT_PROGRAM = Path(__file__).resolve().parents[2] / "build/bin/seamcheck_bench"
DIRECTIONS = ("forward", "backward", "forward_backward")
PACKAGES = ("torch", "triton", "fla-core", "mcore-bridge")


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="bench/peers", description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", type=Path, default=DEFAULT_PROGRAM, help="seamcheck_bench")
    parser.add_argument("--json", type=Path, help="keeps our rows and the peers' in this file")
    parser.add_argument("--repetitions", type=int, default=10)
    parser.add_argument("--all", action="store_true", help="also times what has no peer")
    arguments, others = parser.parse_known_args()
    if not arguments.program.is_file():
        parser.error(f"{arguments.program} does not exist; build it, or name it with --program")
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"cannot write {arguments.json}")
    if arguments.repetitions < 1:
        parser.error("--repetitions must be positive")
    return arguments, others


def rows_or_error(name: str, ours: Row, measure: Callable[[], list[float]]) -> list[Row]:
    print(f"timing {name}", file=sys.stderr, flush=True)
    try:
        return timed_rows(name, measure(), ours)
    except ImportError as error:
        return [error_row(name, f"missing: {error}")]
    except Exception as error:  # A peer may fail in any way, and the others must still run.
        return [error_row(name, f"not timed: {' '.join(str(error).split())[:300]}")]


def time_peers(
    folder: Path, ours: dict[str, list[Row]], repetitions: int, warm_up: WarmUp
) -> Iterator[Row]:
    # These need PyTorch, which may be missing.
    from exported import Exported, read_exported
    from peer_kernels import Prepare, peers_of
    from peer_timing import copy_seconds, kernel_seconds

    def measure(case: Exported, prepare: Prepare, direction: str) -> list[float]:
        return kernel_seconds(case, prepare(case), direction, repetitions)

    for case in read_exported(folder):
        if case.op in TRITON_OPS:
            warm_up.wait()
        for direction in DIRECTIONS:
            our_row = ours.get(case.name(direction), [{}])[0]
            if "bytes_per_second" not in our_row:
                continue
            moved = our_row["bytes_per_second"] * our_row["real_time"] / 1e3
            measures = {
                peer: functools.partial(measure, case, prepare, direction)
                for peer, prepare in peers_of(case).items()
            } or {"copy": functools.partial(copy_seconds, moved, repetitions)}
            for peer, measure_peer in measures.items():
                yield from rows_or_error(case.name(direction, peer), our_row, measure_peer)


def add_peers(results: dict[str, Any], folder: Path, repetitions: int, warm_up: WarmUp) -> None:
    ours = repetitions_by_name(results["benchmarks"])
    if importlib.util.find_spec("torch") is None:
        for name in ours:
            op, direction, backend, shape = name.split("/", 3)
            peer_name = f"{op}/{direction}/{backend}/peer:pytorch/{shape}"
            results["benchmarks"].append(error_row(peer_name, "missing: every peer needs torch"))
        return
    results["benchmarks"].extend(time_peers(folder, ours, repetitions, warm_up))
    installed = {
        found.name.replace("_", "-"): found for found in importlib.metadata.distributions()
    }
    results["context"]["peers"] = ", ".join(
        f"{name} {installed[name].version}" for name in PACKAGES if name in installed
    )


def main() -> int:
    arguments, others = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="seamcheck-peers-") as scratch:
        folder = Path(scratch)
        output: Path = folder / "results.json"
        command = [
            str(arguments.program),
            *([] if arguments.all else ["--with-peers"]),
            f"--export={folder}",
            f"--benchmark_repetitions={arguments.repetitions}",
            *others,
        ]
        listing = subprocess.run([*command, "--list"], capture_output=True, text=True, check=False)
        warm_up = WarmUp(listing.stdout.splitlines())
        command.append(f"--benchmark_out={output}")
        status = subprocess.run(command, stdout=sys.stderr, check=False).returncode
        if status not in (0, 1) or not output.exists():
            return 2
        results = json.loads(output.read_text())
        try:
            add_peers(results, folder, arguments.repetitions, warm_up)
        finally:
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    context = results["context"]
    known = [context.get(key) for key in ("card", "cpu_model", "peers")]
    print(f"{'; '.join(filter(None, known))}. Medians of {arguments.repetitions}.\n")
    print(markdown_table(results["benchmarks"]))
    return status


if __name__ == "__main__":
    sys.exit(main())
