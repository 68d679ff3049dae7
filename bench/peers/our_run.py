"""Runs seamcheck_bench, which stands still between configurations while the peers are timed."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def listing(command: list[str]) -> dict[str, str]:
    """The descriptor of each benchmark that the command would time, by name."""
    text = subprocess.run([*command, "--list"], capture_output=True, text=True, check=False).stdout
    return dict(line.split("\t") for line in text.splitlines() if "\t" in line)


class OurRun:
    def __init__(self, command: list[str], output: Path) -> None:
        self.output = output
        self.process = subprocess.Popen(
            [*command, "--take-turns", f"--benchmark_out={output}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def turns(self) -> Iterator[None]:
        """Yields whenever the program waits for us, and once more after it has ended."""
        assert self.process.stdin and self.process.stdout
        for line in self.process.stdout:
            if line.endswith(b"your turn\n"):
                yield
                self.process.stdin.write(b"\n")
            else:
                print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        self.process.wait()
        yield

    def results(self) -> dict[str, Any] | None:
        """So far. Google Benchmark flushes its file after each benchmark, and closes it last."""
        text = self.output.read_text() if self.output.exists() else ""
        for ending in ("", "]}"):
            try:
                return dict(json.loads(text + ending))
            except json.JSONDecodeError:
                continue
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
