"""`seamcheck doctor`: judges every adapter whose library is installed, and prints a line on each.

The program reads the command line, and hands over its values in a fixed order.
"""

import json
import os
import shlex
import subprocess
import sys
import textwrap
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from ..core.errors import InvalidInput
from ..core.library import program
from ..core.process import started
from ..running.run import environment, list_cases
from . import ADAPTERS, Adapter, select
from .catalogue import DECLINED, NOT_RUN
from .fork_server import fork_server
from .rows import FAILURES, Row, row_of, row_without_run

_WIDTH = max(map(len, ADAPTERS)) + 2
_MOST_JOBS = 8  # Each holds PyTorch, and some of the card's memory.


def _judge(
    adapter: Adapter, selection: list[str], variables: dict[str, str], stop: threading.Event
) -> Row:
    if stop.is_set():
        return row_without_run(adapter, "it was interrupted")
    with TemporaryDirectory() as folder, TemporaryFile("w+", errors="replace") as errors:
        report = Path(folder) / "report.json"
        command = [program(), "run", f"--backend={adapter.name}", "--jobs=1", f"--json={report}"]
        streams = {"stdout": subprocess.DEVNULL, "stderr": errors}
        with (
            suppress(KeyboardInterrupt),
            started([*command, *selection], variables, **streams) as judge,
        ):
            while judge.poll() is None:
                if stop.wait(0.1):
                    raise KeyboardInterrupt  # The judge then reports what it has so far.
        if report.exists():
            return row_of(adapter, json.loads(report.read_bytes()), shlex.join(selection))
        errors.seek(0)
        last = ["it was interrupted", *errors.read().splitlines()][0 if stop.is_set() else -1]
    return row_without_run(adapter, last.rpartition(f"{NOT_RUN}: ")[2])


def _obstacles(adapters: list[Adapter]) -> dict[str, str]:
    return {each.name: reason for each in adapters if (reason := each.obstacle())}


def _rows(adapters: list[Adapter], selection: list[str], jobs: int) -> Iterator[Row]:
    obstacles, stop = _obstacles(adapters), threading.Event()
    runnable = [each for each in adapters if each.name not in obstacles]
    forked = [each for each in runnable if each.may_fork]
    plain = environment()
    with (
        fork_server([each.kernel for each in forked], plain)
        if forked
        else nullcontext(plain) as shared,
        ThreadPoolExecutor(jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS)) as pool,
    ):
        futures = [
            pool.submit(_judge, each, selection, shared if each in forked else plain, stop)
            for each in runnable
        ]
        for future in futures:
            try:
                row = future.result()
            except KeyboardInterrupt:
                stop.set()
                row = future.result()
            yield {**row, "interrupted": True} if stop.is_set() else row
    for name, reason in obstacles.items():
        yield row_without_run(ADAPTERS[name], reason)


def _lacks_gradients(row: Row) -> bool:
    return any("gradients" in names for names in row["left_out"].values())


def _describe(row: Row) -> str:
    head = f"{row['name']:{_WIDTH}}{row['verdict']:13}"
    if row["verdict"] in ("not run", "unsupported"):
        return head + row["reason"]
    counts = ", ".join(f"{count} {name}" for name, count in row["counts"].items() if count)
    lines = [head + counts + (row["worst_ratio"] and f"; worst error / limit {row['worst_ratio']}")]
    for failure in row["failures"][:2]:
        lines += [f"    {failure['verdict']}: {failure['cause'] or failure['message']}"]
        lines += [f"      {failure['command']}"]
    if refusals := {why: count for why, count in row["declined"].items() if DECLINED in why}:
        lines += [f"    in {sum(refusals.values())} of the cases, {next(iter(refusals))}"]
    if _lacks_gradients(row):
        lines += ["    gradients were not judged"]
    return "\n".join(lines)


def _standing(row: Row) -> str:
    is_forward_only = row["verdict"] == "pass" and _lacks_gradients(row)
    return "forward only" if is_forward_only else str(row["verdict"])


def _conclusion(rows: list[Row]) -> str:
    judged = [row for row in rows if "hardware" in row]
    versions = {f"{name} {number}" for row in judged for name, number in row["versions"].items()}
    lines = [", ".join([*sorted({row["hardware"] for row in judged}), *sorted(versions)])]
    for verdict, advice in [
        ("pass", "Safe on the cases that were tried"),
        ("forward only", "Right in the forward pass, but gradients were not judged"),
        ("imprecise", "Right, but with less precision than a fused kernel"),
        ("undiagnosed", "Imprecise, with more failures than there was time to explain"),
        ("raises", "Raises on some valid cases"),
        ("wrong", "Not safe, since some results are wrong"),
    ]:
        if names := [row["name"] for row in rows if _standing(row) == verdict]:
            lines.append(f"{advice}: {', '.join(names)}.")
    if len(lines) == 1:
        return "Nothing could be judged here."
    if names := [row["name"] for row in rows if row["verdict"] not in ("pass", *FAILURES)]:
        lines.append(f"Not judged: {', '.join(names)}.")
    lines.append("`seamcheck run --backend NAME` tries more cases, and says what it leaves out.")
    return "\n".join(textwrap.fill(line, 100, break_on_hyphens=False) for line in lines)


def _check_selection(tier: str, where: str) -> None:
    """A slip in it is then told once, and not for each adapter."""
    try:
        list_cases("roll", tier=tier, where=where or None)
    except InvalidInput as error:
        if "holds no case" not in str(error):  # An adapter's own matrix may hold some.
            raise InvalidInput(str(error).removeprefix("seamcheck: ")) from None


def _check_writable(path: Path) -> None:
    if path.exists():
        is_writable = not path.is_dir() and os.access(path, os.W_OK)
    else:
        is_writable = path.parent.is_dir() and os.access(path.parent, os.W_OK)
    if not is_writable:
        raise InvalidInput(f"cannot write the report to {path}")


def main(tier: str, where: str, jobs: str, listing: str, path: str, _: str, *names: str) -> int:
    adapters = select(names)
    if listing:
        obstacles = _obstacles(adapters)
        for each in adapters:
            print(f"{each.name:{_WIDTH}}{each.op:15}{obstacles.get(each.name, 'installed')}")
        return 0
    _check_selection(tier, where)
    if path:
        _check_writable(Path(path))
    selection = [f"--tier={tier}", *([f"--where={where}"] if where else [])]
    rows = []
    for row in _rows(adapters, selection, int(jobs)):
        print(_describe(row), flush=True)
        rows.append(row)
    print(f"\n{_conclusion(rows)}")
    if path:
        Path(path).write_text(json.dumps({"seamcheck_report": 1, "kernels": rows}, indent=1) + "\n")
    verdicts = {row["verdict"] for row in rows}
    if verdicts & set(FAILURES):
        return 1
    # What was asked for by name must have been judged, and a library by one adapter at least.
    passed = {row["name"] for row in rows if row["verdict"] == "pass"}
    missed = [name for name in names if passed.isdisjoint(each.name for each in select([name]))]
    is_cut_short = any("interrupted" in row for row in rows)
    return 0 if "pass" in verdicts and not missed and not is_cut_short else 2


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except (InvalidInput, OSError) as error:
        print(f"seamcheck: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(2)
