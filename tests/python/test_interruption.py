"""A run is heard while it lasts, and ends with its caller."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPT = """
import os, signal, time
import numpy as np
import seamcheck

signal.signal(signal.SIGINT, signal.default_int_handler)

@seamcheck.implements("roll", arrays="numpy")
def roll(x):
    if x.shape[1] == 5:
        print("stuck", os.getpid(), os.getppid(), flush=True)
        time.sleep(500)
    return np.zeros_like(x)

try:
    seamcheck.run(roll, cases=[f"roll format=bshd lens={n}" for n in (1, 5)], timeout=400)
except KeyboardInterrupt as interrupt:
    print([verdict.status for verdict in interrupt.result.verdicts], interrupt.result.exit_code)
"""


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_the_caller_is_stopped(number, tmp_path):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    variables = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], env=variables, **streams) as caller:
        # It arrives while the case still runs.
        children = next(line for line in caller.stderr if line.startswith("stuck")).split()[1:]
        assert all(map(is_running, children))
        caller.send_signal(number)
        output, errors = caller.communicate(timeout=120)
    if number == signal.SIGINT:
        assert output == "['pass'] 2\n" and "1 passed" in errors
    deadline = time.monotonic() + 60
    while any(map(is_running, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, children))
