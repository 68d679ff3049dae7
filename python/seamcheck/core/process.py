"""Runs the `seamcheck` program as a child that is heard, can be interrupted, and is never left."""

import codecs
import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any

# Asks Linux to end this process with its parent (PR_SET_PDEATHSIG), and becomes the program.
_TIED_TO_PARENT = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGTERM))
for number in (signal.SIGPIPE, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""

_REPORTING_SECONDS = 30


@contextlib.contextmanager
def started(
    command: list[str], environment: Mapping[str, str], **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """After Ctrl-C, the program has time to write its reports."""
    tied = [sys.executable, "-I", "-S", "-c", _TIED_TO_PARENT, str(os.getpid()), *command]
    # In a session of its own it hears of Ctrl-C once, from us, as in a notebook.
    with subprocess.Popen(tied, env=environment, start_new_session=True, **options) as child:
        try:
            yield child
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_REPORTING_SECONDS)
            raise
        finally:
            child.kill()


def run_to_end(command: list[str], environment: Mapping[str, str], **options: Any) -> int:
    with started(command, environment, **options) as child:
        return child.wait()


@contextlib.contextmanager
def echoing(file: IO[bytes]) -> Iterator[None]:
    """Copies what is added to `file` to `sys.stderr`, which is all that a notebook shows."""
    done = threading.Event()

    def copy() -> None:
        decoder, offset, is_last = codecs.getincrementaldecoder("utf-8")("replace"), 0, False
        while not is_last:
            is_last = done.wait(0.2)
            while added := os.pread(file.fileno(), 2**16, offset):
                offset += len(added)
                print(decoder.decode(added), end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
