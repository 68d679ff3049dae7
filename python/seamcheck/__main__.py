"""The `seamcheck` command of the Python package, which starts the one C++ program."""

import itertools
import os
import signal
import sys

from .adapters import is_adapter
from .core.errors import InvalidInput
from .core.library import program
from .declaring.loading import load_target
from .ranks import torchrun
from .running.run import environment


def _start(arguments: list[str]) -> int:
    command = [program(), *arguments]
    # Under torchrun every rank is here, and they serve one program together.
    words = [part for word in arguments for part in word.split("=", word.startswith("--"))]
    backends = [value for flag, value in itertools.pairwise(words) if flag == "--backend"]
    targets = [backend for backend in backends if ".py:" in backend or is_adapter(backend)]
    if targets and torchrun.is_active():
        job = torchrun.Job(load_target(targets[0]))
        return job.share(lambda: job.run_judge(command, environment()))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execve(command[0], command, environment())


def main() -> None:
    try:
        sys.exit(_start(sys.argv[1:]))
    except InvalidInput as error:
        print(f"seamcheck: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
