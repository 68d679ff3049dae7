"""Imports the libraries once, and forks a worker for each adapter.

Importing transformers or Megatron takes longer than judging an adapter. A fork is safe only where
no GPU and no threads have been started, so this serves PyTorch on a CPU.
"""

import contextlib
import fcntl
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from .._worker import serve
from ..core.process import started
from ..ranks.hand_over import ADDRESS_VARIABLE, take_over


@contextlib.contextmanager
def fork_server(kernels: list[str], environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Gives the environment under which the judge's workers hand over to it."""
    with TemporaryDirectory() as folder:
        address = Path(folder) / "socket"
        command = [sys.executable, "-m", __name__, str(address), *kernels]
        silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with started(command, {**environment, "OMP_NUM_THREADS": "1"}, **silent) as server:
            while server.poll() is None and not address.exists():
                time.sleep(0.1)
            # If an import has crashed it, workers of their own will show which.
            yield {**environment, **({ADDRESS_VARIABLE: str(address)} if address.exists() else {})}


def _work(link: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    target, channel, arena = take_over(link)
    # When the judge kills its worker, the link closes, and SIGIO ends this process and its ranks.
    os.setsid()
    fcntl.fcntl(link, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(link, fcntl.F_SETFL, os.O_ASYNC)
    serve(target, channel, arena)


def _main(address: str, *kernels: str) -> None:
    for kernel in [*kernels, "torch.fx.experimental.symbolic_shapes"]:
        with contextlib.suppress(Exception):  # Its worker will meet that too, and explain it.
            pkgutil.resolve_name(kernel)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.create_server(f"{address}.new", family=socket.AF_UNIX)
    os.rename(f"{address}.new", address)
    while True:
        with listener.accept()[0] as link:
            if os.fork() == 0:
                try:
                    listener.close()
                    _work(link)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
