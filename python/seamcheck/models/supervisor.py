"""Starts the workers and watches them, so that a crash or a hang costs one way."""

import contextlib
import ctypes
import dataclasses
import gc
import json
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import IO, Any

import cloudpickle
import torch

from ..core.errors import InvalidInput
from ..running.run import environment
from . import worker
from .request import Facts, Outcome, Request
from .tables import path_of, unnamed_file

_PR_SET_PDEATHSIG = 1
_SECONDS_BETWEEN_LINES = 10
_STARTER = "import sys, seamcheck.models.worker as worker; worker.serve_file(*sys.argv[1:])"


def _become_worker(request: Request | str, assignment: worker.Assignment) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor answers Ctrl-C.
    gc.freeze()  # A collection would walk, and so copy, all that the fork shares.
    pipes = [os.dup(number) for number in (assignment.supervisor, *assignment.peers)]
    assignment = dataclasses.replace(assignment, supervisor=pipes[0], peers=pipes[1:])
    if isinstance(request, Request):
        worker.serve(request, assignment)
        return
    for number in pipes:
        os.set_inheritable(number, True)
    own = json.dumps(dataclasses.asdict(assignment))
    os.execve(sys.executable, [sys.executable, "-c", _STARTER, request, own], environment())


def _shipped(request: Request, file: IO[bytes]) -> Request | str:
    """A fork is instant and copies nothing, but neither CUDA nor a process group survives it."""
    if torch.cuda.device_count() == 0 and not torch.distributed.is_initialized():
        return request
    try:
        with open(file.fileno(), "wb", closefd=False) as stream:
            cloudpickle.dump(request, stream)
    except Exception as error:  # Pickling runs the model's own code, and the disk may be full.
        raise InvalidInput(
            f"the model cannot be sent to another process ({error}); give a function that builds it"
        ) from error
    return path_of(file.fileno())


@contextlib.contextmanager
def _workers(
    request: Request | str, ways: Sequence[str], size: int
) -> Iterator[dict[Connection, Any]]:
    """Each rank's pipe and process."""
    context, started = multiprocessing.get_context("fork"), {}
    threads = max(torch.get_num_threads() // size, 1)
    with contextlib.ExitStack() as stack:
        store = path_of(stack.enter_context(unnamed_file()).fileno())
        links = [[stack.enter_context(end) for end in context.Pipe()] for _ in range(size - 1)]
        for rank in range(size):
            ours, theirs = context.Pipe()
            ends = [links[rank - 1][1]] if rank else [link[0] for link in links]
            peers = [end.fileno() for end in ends]
            assignment = worker.Assignment(ways, rank, size, threads, store, theirs.fileno(), peers)
            process = context.Process(target=_become_worker, args=(request, assignment))
            with theirs, warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            started[stack.enter_context(ours)] = process
        yield started


class Supervisor:
    def __init__(self, request: Request, timeout: float | None) -> None:
        casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        autocasts = {device: torch.get_autocast_dtype(device) for device in casting}
        self.request = dataclasses.replace(request, autocasts=autocasts)
        self.facts = Facts(request.name or "model")
        self.outcomes: dict[str, Outcome] = {}
        # On a GPU, compiling a kernel can take minutes.
        self._timeout = timeout or (600 if torch.cuda.device_count() else 120)
        self._done = 0
        self._way_started = self._last_line = time.monotonic()

    def run(self) -> None:
        if (self.request.device or "").startswith("cuda") and not torch.cuda.device_count():
            raise InvalidInput(f"the device is {self.request.device}, but PyTorch finds no GPU")
        with unnamed_file() as file:
            shipped, size = _shipped(self.request, file), 1
            try:
                while ways := self.request.ways[self._done :]:
                    with _workers(shipped, ways, size) as workers:
                        size = self._listen(workers)
            finally:
                if sys.stderr.isatty():
                    print("\r\033[K", end="", file=sys.stderr, flush=True)

    def _listen(self, workers: dict[Connection, Any]) -> int:
        """Until these workers are of no more use. Returns how many the next way needs."""
        last_sign = None  # Building the model, which may mean downloading it, has no deadline.
        while self._done < len(self.request.ways):
            self._show_progress()
            messages = [_receive(pipe, workers) for pipe in wait(list(workers), 0.2)]
            if messages:
                last_sign = time.monotonic()
            elif last_sign and time.monotonic() > last_sign + self._timeout:
                messages = [("error", f"it made no progress for {self._timeout:g} s")]
            # A crash comes first, as it makes the other ranks raise.
            for kind, content in sorted(messages, key=lambda message: message[0] != "crash"):
                if kind == "invalid":
                    raise InvalidInput(content)
                if kind == "needs ranks":
                    return max(self.request.cps)
                if kind in ("error", "crash"):
                    self._end_way_with(content)
                    return 1
                if kind == "facts":
                    self.facts = content
                elif kind in ("so far", "outcome"):
                    self._note(content, is_final=kind == "outcome")
        return 1

    def _end_way_with(self, error: str) -> None:
        way = self.request.ways[self._done]
        if self.facts.dtype == "unknown":
            raise InvalidInput(f"the model could not be built and run on one sequence: {error}")
        if failure := self.outcomes.get(way):
            failure.warnings = [*failure.warnings, f"while {way} was being explained, {error}"]
        outcome = failure or Outcome(way, "error", error, self.request.repeat(way, None))
        self._note(outcome, is_final=True)

    def _note(self, outcome: Outcome, is_final: bool) -> None:
        outcome.seconds = time.monotonic() - self._way_started
        self.outcomes[outcome.way] = outcome
        if is_final:
            self._done += 1
            self._way_started = time.monotonic()

    def _show_progress(self) -> None:
        ways, done = self.request.ways, self._done
        doing = ways[done] if self.facts.dtype != "unknown" else "building the model"
        status = f"{done} of {len(ways)} judged, now {doing}"
        if sys.stderr.isatty():
            bar = ("###" * done).ljust(3 * len(ways), "-")
            print(f"\r\033[K[{bar}] {status}\r", end="", file=sys.stderr, flush=True)
        elif time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"seamcheck: {status}", file=sys.stderr, flush=True)


def _receive(pipe: Any, workers: dict[Connection, Any]) -> tuple[str, Any]:
    try:
        return pipe.recv()
    except (EOFError, OSError):
        workers[pipe].join(5)
        code = workers[pipe].exitcode or 0
        who = f"rank {list(workers).index(pipe)}" if len(workers) > 1 else "it"
        return (
            "crash",
            f"{who} crashed ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})",
        )
