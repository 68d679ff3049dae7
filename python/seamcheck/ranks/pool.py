"""Ranks as processes that start once, and again only after a case has gone wrong."""

import importlib
import mmap
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from ..core.errors import describe_exception
from ..declaring.implementation import Implementation
from ..declaring.loading import load_target
from .call import Outcome, Request, memory_of, run_rank
from .groups import Groups, as_default_group, backend_for, choose_card, has_made_many_groups

# Longer than any case, since it is the pool that watches the time.
_GROUP_TIMEOUT_SECONDS = 24 * 3600
_START_SECONDS = 120


def _join_world(device: str, rank: int, size: int, store_path: str) -> None:
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    choose_card(device, rank, size)
    store = dist.FileStore(store_path, -1)
    dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=size)


def _serve_rank(
    source: Implementation | str, rank: int, size: int, paths: tuple[str, str], pipe: Connection
) -> None:
    arena_path, store_path = paths
    try:
        implementation = load_target(source) if isinstance(source, str) else source
        _join_world(implementation.declaration.device, rank, size, store_path)
    except Exception as error:
        pipe.send(Outcome("error", f"rank {rank} could not start: {describe_exception(error)}"))
        return
    pipe.send(Outcome())
    groups = Groups(implementation.declaration.device, _GROUP_TIMEOUT_SECONDS)
    while True:
        request = pipe.recv()
        own = groups.of(request["problem"]["cp"], request["problem"]["sp"])
        if not own:
            continue
        with open(arena_path, "r+b") as file:
            arena = memoryview(mmap.mmap(file.fileno(), request["arena_bytes"]))
        with as_default_group(own["group"]):
            outcome = run_rank(implementation, request, rank, memory_of(request, rank, arena), own)
        outcome.poisoned |= has_made_many_groups()
        pipe.send(outcome)


class Pool:
    def __init__(self, implementation: Implementation, target: str) -> None:
        import torch

        # Autograd imports much on its first use, which each forked rank would do again.
        if implementation.declaration.gradients and implementation.declaration.device == "cpu":
            importlib.import_module("torch.fx.experimental.symbolic_shapes")
        self._cuda = torch.cuda

        self._implementation = implementation
        self._target = target
        self._processes: list[BaseProcess] = []
        self._pipes: list[Any] = []
        self._store = -1
        self._shapes_seen: set[tuple[int, int]] = set()

    def run(self, request: Request, arena: memoryview, descriptor: int) -> list[Outcome]:
        """Each rank's outcome, or the first that went wrong."""
        ranks = len(request["ranks"])
        deadline = time.monotonic() + request["timeout_seconds"]
        try:
            if ranks > len(self._processes):
                self.start(ranks, descriptor)
        except RuntimeError as error:
            return [Outcome("error", str(error))]
        shape = request["problem"]["cp"], request["problem"]["sp"]
        for pipe in self._pipes[: ranks if shape in self._shapes_seen else None]:
            try:
                pipe.send(request)
            except OSError:
                continue  # Its end is reported below.
        self._shapes_seen.add(shape)
        outcomes = self._collect(ranks, deadline, request["timeout_seconds"])
        statuses = {outcome.status for outcome in outcomes}
        is_spent = any(outcome.poisoned for outcome in outcomes)
        if is_spent or len(outcomes) < ranks or len(statuses) > 1 or "error" in statuses:
            self.stop()  # Messages may be under way, and would reach the next case.
        return outcomes

    def start(self, ranks: int, descriptor: int) -> None:
        self.stop()
        # A fork is instant, but safe only before CUDA and other threads have started.
        declaration = self._implementation.declaration
        may_fork = (
            declaration.device == "cpu"
            and threading.active_count() == 1
            and not self._cuda.is_initialized()
        )
        context: Any = multiprocessing.get_context("fork" if may_fork else "spawn")
        size = ranks if may_fork else max(ranks, declaration.max_ranks)
        with tempfile.TemporaryFile() as store:  # Conda's Python has no memfd_create.
            self._store = os.dup(store.fileno())
        paths = tuple(f"/proc/{os.getpid()}/fd/{number}" for number in (descriptor, self._store))
        source = self._implementation if may_fork else self._target
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve_rank, args=(source, rank, size, paths, theirs))
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
        last = self._collect(size, time.monotonic() + _START_SECONDS, _START_SECONDS)[-1]
        if last.status != "ok":
            self.stop()
            raise RuntimeError(last.message)

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._store >= 0:
            os.close(self._store)
        self._processes, self._pipes, self._store, self._shapes_seen = [], [], -1, set()

    def _collect(self, ranks: int, deadline: float, seconds: float) -> list[Outcome]:
        pending = {pipe: rank for rank, pipe in enumerate(self._pipes[:ranks])}
        outcomes: list[Outcome] = []
        while pending:
            ready = wait(list(pending), max(deadline - time.monotonic(), 0))
            if not ready:
                late = ", ".join(map(str, pending.values()))
                message = f"rank {late} did not answer within {seconds:.3g} s"
                return [*outcomes, Outcome("error", message)]
            received = [self._receive(pending.pop(pipe)) for pipe in ready]
            # A crash comes first, as it makes the other ranks raise.
            outcomes += sorted(received, key=lambda outcome: not outcome.poisoned)
            if any(outcome.status == "error" for outcome in received):
                break
        return outcomes

    def _receive(self, rank: int) -> Outcome:
        try:
            return self._pipes[rank].recv()
        except (EOFError, OSError):
            self._processes[rank].join(1)
            code = self._processes[rank].exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Outcome("error", f"rank {rank} crashed ({cause})", poisoned=True)
