"""Times seamcheck.kernels beside peers as a trainer meets them, and prints a table.

Calls run back to back by the wall clock, so the host's work counts, and so does the card's limit
on power. The contenders take turns, in a new order each time. A step is both passes.
"""

from __future__ import annotations

import argparse
import functools
import random
import re
import statistics
import sys
import time
from collections.abc import Callable

import torch
from peer_kernels import Kernel
from peer_table import figure
from peer_timing import LARGEST_DIFFERENCE
from sustained_rows import OURS, ROWS, Row

Call = Callable[[], object]


def seconds_for(call: Call, count: int, device: str) -> float:
    began = time.perf_counter()
    for _ in range(count):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def race(calls: dict[str, Call], arguments: argparse.Namespace) -> dict[str, float]:
    """The median time of each, in ms."""
    timed = functools.partial(seconds_for, device=arguments.device)
    counts = {name: int(arguments.seconds / timed(call, 2)) + 1 for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(arguments.turns):
        for name in random.Random(turn).sample(list(calls), len(calls)):
            times[name].append(timed(calls[name], counts[name]) * 1e3)
    return {name: statistics.median(own) for name, own in times.items()}


def call_of(kernel: Kernel, is_step: bool) -> Callable[[], tuple[torch.Tensor, ...]]:
    leaves = list(kernel.leaves.values())
    if is_step:
        return lambda: torch.autograd.grad(kernel.run(), leaves, kernel.upstream)
    return torch.no_grad()(kernel.run)


def agreeing_calls(row: Row, is_step: bool, arguments: argparse.Namespace) -> dict[str, Call]:
    """Ours, and those of the peers that run and whose first result is close to ours."""
    calls: dict[str, Call] = {}
    for name, prepare in row.contenders(arguments.device).items():
        if name in arguments.without:
            continue
        try:
            kernel = prepare()
            call = call_of(kernel, is_step)
            result = kernel.tokens_first(call()[0]).flatten().float()
            if name == OURS:
                ours = result
            elif kernel.same_function:
                difference = float((result - ours).norm() / ours.norm())
                if not difference <= LARGEST_DIFFERENCE:
                    raise ValueError(f"it differs from ours by {difference:.2g}")
            calls[name] = call
        except Exception as error:  # A peer may fail in any way, and the others must still run.
            if name == OURS:
                raise
            print(f"{row.title}: {name} is not timed: {error!r:.300}", file=sys.stderr)
    return calls


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=re.compile, default="", help="keeps the titles that match")
    parser.add_argument("--without", nargs="+", default=[], metavar="PEER", help="leaves these out")
    parser.add_argument("--seconds", type=float, default=0.3, help="of one turn (0.3)")
    parser.add_argument("--turns", type=int, default=3, help="of each contender (3)")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    if arguments.turns < 1 or OURS in arguments.without:
        parser.error("our kernels need at least one turn")
    if not any(arguments.rows.search(row.title) for row in ROWS):
        parser.error("--rows matches none of: " + "; ".join(row.title for row in ROWS))
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    card = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    print(f"{card}; torch {torch.__version__}. Medians of {arguments.turns} turns", end=" ")
    print(f"of {arguments.seconds} s.\n")
    print(
        "| Row | Pass | Ours, ms | Peers, ms | Our speed over the fastest |\n|---|---|--:|---|--:|"
    )
    speeds: dict[tuple[str, str], list[float]] = {}
    for row in ROWS:
        for name in row.passes if arguments.rows.search(row.title) else ():
            times = race(agreeing_calls(row, name == "step", arguments), arguments)
            ours = times.pop(OURS)
            peers = ", ".join(f"{peer} {figure(own)}" for peer, own in times.items())
            speed = ""
            if times:
                speeds.setdefault((row.title.split(":")[0], name), []).append(
                    min(times.values()) / ours
                )
                speed = f"**{min(times.values()) / ours:.2f}**"
            print(f"| {row.title} | {name} | {figure(ours)} | {peers} | {speed} |", flush=True)
    print()
    for (group, name), own in speeds.items():
        mean = statistics.geometric_mean(own)
        print(f"- {group}, {name}, over {len(own)} rows: **{mean:.2f}**", end=" ")
        print(f"in the geometric mean, and {min(own):.2f} at worst.")


if __name__ == "__main__":
    main()
