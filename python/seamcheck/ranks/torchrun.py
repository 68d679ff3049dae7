"""The ranks of `torchrun` as a case's ranks.

Rank 0 starts the judge and serves it. It sends each rank its bytes, and collects them again.
"""

import atexit
import contextlib
import dataclasses
import datetime
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ..declaring.implementation import Implementation
from .call import Outcome, Request, memory_of, run_rank
from .groups import Groups, as_default_group, choose_card
from .hand_over import serve_here

T = TypeVar("T")


def is_active() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextlib.contextmanager
def _ending_job_after(seconds: float, rank: int) -> Iterator[None]:
    def end() -> None:
        print(
            f"seamcheck: rank {rank} did not finish in {seconds:.3g} s", file=sys.stderr, flush=True
        )
        os._exit(1)  # Nothing can replace a rank of torchrun.

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Job:
    """Every rank makes one, and calls `share`."""

    def __init__(self, implementation: Implementation) -> None:
        import torch.distributed as dist

        declaration = implementation.declaration
        if not dist.is_initialized():
            local = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
            choose_card(declaration.device, *local)
            dist.init_process_group("gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        self._dist = dist
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._control = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=1))
        self._groups: Groups | None = None
        within_job = dataclasses.replace(
            declaration, max_ranks=min(declaration.max_ranks, self._size)
        )
        self._implementation = Implementation(implementation.function, within_job)

    def share(self, lead: Callable[[], T]) -> T:
        """Calls `lead` on rank 0 while the others serve it. Every rank gets its result."""
        if self._rank == 0:
            ending: Any
            try:
                ending = lead()
            except Exception as error:
                ending = error
            self._scatter([(None, ending)] * self._size)
        else:
            request, ending = self._scatter(None)
            while request is not None:
                self._run_own_part(request, ending)
                request, ending = self._scatter(None)
        if isinstance(ending, Exception):
            raise ending
        return ending

    def run_judge(self, command: list[str], environment: Mapping[str, str], **options: Any) -> int:
        """On rank 0: runs the program to its end, serving its workers."""
        return serve_here(self._implementation, self._run_ranks, command, environment, **options)

    def _scatter(self, parts: list[Any] | None) -> Any:
        own = [None]
        self._dist.scatter_object_list(own, parts, src=0, group=self._control)
        return own[0]

    def _run_ranks(self, request: Request, arena: memoryview, _descriptor: int) -> list[Outcome]:
        memories = [memory_of(request, rank, arena) for rank in range(len(request["ranks"]))]
        contents = [bytes(memory) for memory in memories] + [b""] * (self._size - len(memories))
        results = self._run_own_part(*self._scatter([(request, part) for part in contents]))
        for memory, (_, part) in zip(memories, results, strict=False):
            memory[:] = part
        # A rank that only gave up waiting is not the one to blame.
        outcomes = [outcome for outcome, _ in results[: len(memories)]]
        return sorted(outcomes, key=lambda outcome: "Timed out" in outcome.message)

    def _run_own_part(self, request: Request, content: bytes) -> list[tuple[Outcome, bytearray]]:
        seconds = request["timeout_seconds"]
        # Ranks that wait for one that has raised must give up in time to answer.
        self._groups = self._groups or Groups(self._implementation.declaration.device, seconds / 2)
        own = self._groups.of(request["problem"]["cp"], request["problem"]["sp"])
        outcome, memory = Outcome(), bytearray(content)
        if own:
            with _ending_job_after(seconds, self._rank), as_default_group(own["group"]):
                outcome = run_rank(
                    self._implementation, request, self._rank, memoryview(memory), own
                )
        results: list[Any] = [None] * self._size
        self._dist.gather_object(
            (outcome, memory), results if self._rank == 0 else None, dst=0, group=self._control
        )
        statuses: list[Any] = [None] * self._size
        self._dist.all_gather_object(statuses, outcome.status, group=self._control)
        if "error" in statuses or len(set(statuses[: len(request["ranks"])])) > 1:
            self._groups = None  # Messages may be under way, and would reach the next case.
        return results
