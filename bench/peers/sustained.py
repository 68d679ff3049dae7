"""Times seamcheck.kernels beside peers as a trainer meets them.

Calls run back to back by the wall clock, so the host's work counts, and so does the card's limit
on power. The contenders take turns, in a new order each time.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from case import Case
from our_kernels import OURS
from peer_kernels import Kernel
from peer_timing import require_agreement, step_of
from sustained_rows import ROWS, Row, on_activations
from sustained_table import Result

Call = Callable[[], object]

# A peer whose best time is this many times another peer's first turn gets no more turns.
FAR_BEHIND = 1.5
# This share of a turn is not timed, as the card's clock still follows the last contender's power.
LEAD_IN = 1 / 3


def seconds_for(call: Call, count: int) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def race(calls: dict[str, Call], turns: int, seconds: float) -> dict[str, float]:
    """The median time of each, in ms."""
    least = {name: seconds_for(call, 1) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for _ in range(turns):
        for name in random.sample(names, len(names)):
            count = seconds / least[name]
            seconds_for(calls[name], math.ceil(LEAD_IN * count))
            times[name].append(seconds_for(calls[name], math.ceil((1 - LEAD_IN) * count)))
            least[name] = min(least[name], times[name][-1])
        best = min((times[name][0] for name in calls if name != "ours"), default=0)
        names = [name for name in names if name == "ours" or least[name] < FAR_BEHIND * best]
    return {name: 1e3 * statistics.median(own) for name, own in times.items()}


def backward_workspace(kernel: Kernel) -> int:
    """The bytes that the backward pass holds beyond inputs, outputs and gradients."""
    outputs = kernel.run()
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(outputs, list(kernel.leaves.values()), kernel.upstream)
    held = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del gradients
    return held


def agreeing_calls(
    row: Row, case: Case, direction: str, without: list[str]
) -> tuple[dict[str, Call], dict[str, str]]:
    """Ours and those of the peers that run and agree with it, and why each other peer is out."""
    calls: dict[str, Call] = {}
    errors = {}
    for name, prepare in {"ours": OURS[case.op], **row.peers_of(case)}.items():
        if name in without:
            continue
        try:
            kernel = prepare(case)
            call = step_of(case, kernel, direction)
            if direction == "forward":
                call = torch.no_grad()(call)
            result = kernel.tokens_first(call()[0])
            if name == "ours":
                ours = result.detach().flatten(end_dim=-2)
            elif kernel.same_function:
                require_agreement(kernel.first_result(direction), result, ours)
            call()  # A peer may tune or compile again, and the allocator may grow.
            calls[name] = call
        except Exception as error:  # A peer may fail in any way, and the others must still run.
            if name == "ours":
                raise
            errors[name] = " ".join(f"{type(error).__name__}: {error}".split())[:200]
    return calls, errors


def chosen_rows(arguments: argparse.Namespace) -> list[Row]:
    rows = ROWS + (on_activations(arguments.activations) if arguments.activations else [])
    return [row for row in rows if arguments.rows.search(f"{row.group}: {row.title}")]


def results(arguments: argparse.Namespace) -> Iterator[Result]:
    for row in chosen_rows(arguments):
        torch.manual_seed(0)
        case = row.case("cuda")
        for direction in row.directions:
            calls, errors = agreeing_calls(row, case, direction, arguments.without)
            times = race(calls, arguments.repetitions, arguments.seconds)
            print(f"{row.group}: {row.title}: {direction}: {times}", file=sys.stderr, flush=True)
            held = None if direction == "forward" else backward_workspace(OURS[case.op](case))
            yield Result(row.group, row.title, direction, times.pop("ours"), times, errors, held)
