"""Times a peer as seamcheck_bench times us, once it is seen to compute the same thing."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable

import torch
from case import Case
from peer_kernels import Kernel
from torch import Tensor

FLUSH_BYTES = 256 << 20
FLUSH_SECONDS = 50e-6
LONGEST_LEAD_SECONDS = 0.02

# A slow peer on a card stops early, once it has had both.
ENOUGH_SECONDS = 1.0
ENOUGH_REPETITIONS = 3

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From malloc.h.
HEAP_GROWING_STEPS = 3

# Wide, since it only has to tell another function from the same one in other roundings.
LARGEST_DIFFERENCE = 0.05


def cuda_seconds(step: Callable[[], object], repetitions: int) -> list[float]:
    """The flush of L2 is repeated for as long as the host needs to queue the step."""
    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times: list[float] = []
    lead = LONGEST_LEAD_SECONDS
    while len(times) < repetitions:
        for _ in range(math.ceil(lead / FLUSH_SECONDS)):
            flush.zero_()
        start.record()
        began = time.perf_counter()
        step()
        end.record()
        lead = min(8 * FLUSH_SECONDS + 1.5 * (time.perf_counter() - began), LONGEST_LEAD_SECONDS)
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
        if len(times) >= ENOUGH_REPETITIONS and sum(times) >= ENOUGH_SECONDS:
            break
    return times


def cpu_seconds(step: Callable[[], object], repetitions: int) -> list[float]:
    """Our kernels write to mapped pages, so malloc must keep a peer's freed outputs mapped."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    for _ in range(HEAP_GROWING_STEPS):
        step()
    times = []
    for _ in range(repetitions):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return times


def copy_seconds(moved_bytes: float, repetitions: int) -> list[float]:
    """Of a device copy whose reads and writes add up to `moved_bytes`."""
    source = torch.randn(round(moved_bytes / 8), device="cuda")
    target = source.clone()
    return cuda_seconds(lambda: target.copy_(source), repetitions)


def step_of(case: Case, kernel: Kernel, direction: str) -> Callable[[], tuple[Tensor, ...]]:
    leaves = list(kernel.leaves.values())
    if direction == "forward":
        # On a card, a training step also keeps what its backward pass needs, as ours keeps lse.
        return kernel.run if case.device == "cuda" else torch.no_grad()(kernel.run)
    if direction == "forward_backward":
        return lambda: torch.autograd.grad(kernel.run(), leaves, kernel.upstream)
    outputs = kernel.run()
    return lambda: torch.autograd.grad(outputs, leaves, kernel.upstream, retain_graph=True)


def require_agreement(name: str, result: Tensor, ours: Tensor) -> None:
    """`ours` holds the last rows of the result, as a matrix."""
    theirs = result.detach().reshape(-1, ours.shape[1])[-len(ours) :]
    if ours.is_floating_point():
        difference = float((theirs.float() - ours.float()).norm() / ours.float().norm())
    else:
        difference = 1 - float((ours[:, :, None] == theirs[:, None]).any(2).float().mean())
    if not difference <= LARGEST_DIFFERENCE:
        raise ValueError(f"its {name} differs from ours by {difference:.2g}")


def kernel_seconds(case: Case, kernel: Kernel, direction: str, repetitions: int) -> list[float]:
    step = step_of(case, kernel, direction)
    name = kernel.first_result(direction)
    result = kernel.tokens_first(step()[0])
    if kernel.same_function and name in case.last_rows:
        require_agreement(name, result, case.last_rows[name])
    del result  # So that the timed steps reuse its memory.
    return (cuda_seconds if case.device == "cuda" else cpu_seconds)(step, repetitions)
