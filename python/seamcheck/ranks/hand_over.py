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

_ADDRESS_VARIABLE = "SEAMCHECK_HAND_OVER"


def hand_over(descriptors: list[int]) -> bool:
    """In the worker: whether these descriptors were asked for, and have been finished with."""
    if _ADDRESS_VARIABLE not in os.environ:
        return False
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(os.environ[_ADDRESS_VARIABLE])
        socket.send_fds(link, [b"\0"], descriptors)
        link.recv(1)
    return True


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
        variables = {**environment, _ADDRESS_VARIABLE: address}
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
                channel_descriptor, arena = socket.recv_fds(link, 1, 2)[1]
                channel = socket.socket(fileno=channel_descriptor)
                workers[channel] = Server(implementation, run_ranks, channel, arena), link, arena
            elif not workers[ready][0].answer_next():
                _, link, arena = workers.pop(ready)
                os.close(arena)
                link.close()
                ready.close()
