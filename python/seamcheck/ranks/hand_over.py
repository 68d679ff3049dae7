"""Serves the judge from the process that started it, where the function already is.

The judge's worker then only hands its socket and its arena over.
"""

import os
import select
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..core.process import started
from ..declaring.implementation import Implementation
from .server import RunRanks, Server

ADDRESS_VARIABLE = "SEAMCHECK_HAND_OVER"


def hand_over(target: str, descriptors: list[int]) -> bool:
    """In the worker: whether these descriptors were asked for, and have been finished with."""
    if ADDRESS_VARIABLE not in os.environ:
        return False
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(os.environ[ADDRESS_VARIABLE])
        socket.send_fds(link, [os.fsencode(target)], descriptors)
        link.recv(1)
    return True


def take_over(link: socket.socket) -> tuple[str, socket.socket, int]:
    """A worker's target, its channel to the judge, and its arena."""
    target, (channel, arena), _, _ = socket.recv_fds(link, 2**16, 2)
    return os.fsdecode(target), socket.socket(fileno=channel), arena


def serve_here(
    implementation: Implementation,
    run_ranks: RunRanks | None,
    command: list[str],
    environment: Mapping[str, str],
    **options: Any,
) -> int:
    """Runs the program to its end, and returns its exit code."""
    with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        address = str(Path(folder) / "socket")
        listener.bind(address)
        listener.listen()
        variables = {**environment, ADDRESS_VARIABLE: address}
        with started(command, variables, **options) as judge:
            _serve(implementation, run_ranks, listener, judge)
    return judge.returncode


def _serve(
    implementation: Implementation,
    run_ranks: RunRanks | None,
    listener: socket.socket,
    judge: subprocess.Popen[Any],
) -> None:
    workers: dict[socket.socket, tuple[Server, socket.socket, int]] = {}
    while judge.poll() is None:
        for ready in select.select([listener, *workers], [], [], 0.1)[0]:
            if ready is listener:
                link = listener.accept()[0]
                _, channel, arena = take_over(link)
                workers[channel] = Server(implementation, run_ranks, channel, arena), link, arena
            elif not workers[ready][0].answer_next():
                _, link, arena = workers.pop(ready)
                os.close(arena)
                link.close()
                ready.close()
