"""Times our kernels and their peers in turn, on the same inputs, and prints the ratios.

Other flags go to seamcheck_bench, such as --backend cpu,reference or --benchmark_filter=gdn.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import json
import re
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import kernel_by_kernel
import peer_table
import sustained_table

DEFAULT_PROGRAM = Path(__file__).resolve().parents[2] / "build/bin/seamcheck_bench"
PACKAGES = "torch triton flash-attn-4 fla-core flash-qla flashinfer-python mcore-bridge"
# The rows of the sustained table that seamcheck_bench times, by a pattern of their names.
MOVING_ROWS = {
    "partition of 4096 sequences at cp 2": "^partition/[a-z]*/cuda/.*/sequences:4096/cp:2/",
    "partition at cp 2 on the CPU": "^partition/[a-z]*/cpu/",
    "roll on the CPU": "^roll/[a-z]*/cpu/",
}


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="bench/peers", description=__doc__, allow_abbrev=False)
    parser.add_argument("--program", type=Path, default=DEFAULT_PROGRAM, help="seamcheck_bench")
    parser.add_argument("--markdown", type=Path, help="keeps the tables in this file")
    parser.add_argument("--repetitions", type=int, help="10, or 3 turns with --sustained")
    kernels = parser.add_argument_group("kernel by kernel, on an idle device")
    kernels.add_argument("--json", type=Path, help="keeps our rows and the peers' in this file")
    kernels.add_argument("--all", action="store_true", help="also times what has no peer")
    kernels.add_argument(
        "--through-pytorch", action="store_true", help="times seamcheck.kernels as the only peer"
    )
    trainer = parser.add_argument_group("as a trainer meets them, on a GPU")
    trainer.add_argument("--sustained", action="store_true", help="back to back by the wall clock")
    trainer.add_argument("--seconds", type=float, default=0.3, help="of one turn (0.3)")
    trainer.add_argument("--rows", type=re.compile, default="", help="keeps those that match")
    trainer.add_argument("--without", nargs="+", default=[], metavar="PEER", help="left out")
    trainer.add_argument("--activations", type=Path, help="a file of activations.py")
    arguments, others = parser.parse_known_args()
    if not arguments.program.is_file():
        parser.error(f"{arguments.program} does not exist; build it, or name it with --program")
    for path in (arguments.json, arguments.markdown):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}")
    if arguments.activations and not arguments.activations.is_file():
        parser.error(f"cannot read {arguments.activations}")
    if arguments.repetitions is None:
        arguments.repetitions = 3 if arguments.sustained else 10
    if arguments.repetitions < 1 or not 0 < arguments.seconds < 3600:
        parser.error("--repetitions must be positive, and --seconds within an hour")
    if "ours" in arguments.without:
        parser.error("--without leaves out peers only")
    if not arguments.sustained:
        if arguments.rows.pattern or arguments.without or arguments.activations:
            parser.error("--rows, --without and --activations need --sustained")
    elif others or arguments.json or arguments.all or arguments.through_pytorch:
        parser.error(
            "--sustained takes only its own flags, --program, --markdown and --repetitions"
        )
    elif (
        not importlib.util.find_spec("torch")
        or not importlib.import_module("torch").cuda.is_available()
    ):
        parser.error("--sustained needs PyTorch and a GPU")
    return arguments, others


def peer_versions() -> str:
    found = []
    for name in PACKAGES.split():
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


def compare_kernels(arguments: argparse.Namespace, flags: list[str]) -> int:
    began, tables, status = time.monotonic(), "", None
    try:
        with contextlib.closing(kernel_by_kernel.results(arguments, flags)) as progress:
            for file, extent, status in progress:
                file["context"]["peers"] = peer_versions()
                took = f"It took {time.monotonic() - began:.0f} s{extent}."
                tables = peer_table.markdown(file, f"Medians of {arguments.repetitions}. {took}")
                keep(arguments.json, json.dumps(file, indent=1) + "\n", status is not None)
                keep(arguments.markdown, tables, status is not None)
    finally:
        print(tables, end="", flush=True)
    return status if status in (0, 1) else 2


def moving_rows(
    arguments: argparse.Namespace, context: dict[str, str]
) -> Iterator[sustained_table.Result]:
    """Adds the machine's description to `context`."""
    rows = {
        title: pattern
        for title, pattern in MOVING_ROWS.items()
        if arguments.rows.search(f"Moving rows: {title}")
    }
    if not rows:
        return
    flags = ["--backend=cuda,cpu", f"--benchmark_filter={'|'.join(rows.values())}"]
    options = argparse.Namespace(**vars(arguments) | {"repetitions": 5 * arguments.repetitions})
    progress = list(kernel_by_kernel.results(options, flags))
    if not progress:
        raise RuntimeError(f"{arguments.program} timed nothing")
    context |= progress[-1].file["context"]
    for one in peer_table.benchmarks_of(progress[-1].file["benchmarks"]):
        title = next(title for title, pattern in rows.items() if re.match(pattern, one.name))
        yield sustained_table.result_of(one, title)


def compare_sustained(arguments: argparse.Namespace) -> int:
    import sustained
    import torch

    context = {"card": torch.cuda.get_device_name()}
    versions = f"{peer_versions()}, cuDNN {torch.backends.cudnn.version()}"
    method = f"Medians of {arguments.repetitions} turns of {arguments.seconds} s."
    results: list[sustained_table.Result] = []
    began, is_whole = time.monotonic(), False

    def tables() -> str:
        machine = peer_table.conditions(context | {"peers": versions})
        took = f"It {'took' if is_whole else 'stopped after'} {time.monotonic() - began:.0f} s."
        return sustained_table.markdown(results, f"{machine}. {method} {took}")

    try:
        for result in itertools.chain(
            sustained.results(arguments), moving_rows(arguments, context)
        ):
            results.append(result)
            keep(arguments.markdown, tables(), False)
        is_whole = True
    finally:
        if results:
            keep(arguments.markdown, tables(), True)
            print(tables(), end="", flush=True)
    if not results:
        print(f"bench/peers: --rows {arguments.rows.pattern} matches no row", file=sys.stderr)
    return 0 if results else 2


def main() -> int:
    arguments, others = parse_arguments()
    # A run that is told to end still prints what it has, and clears its inputs away.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    if arguments.sustained:
        return compare_sustained(arguments)
    return compare_kernels(arguments, others)


if __name__ == "__main__":
    sys.exit(main())
