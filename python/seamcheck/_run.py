"""Runs the `seamcheck` program, and reads its report."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from . import _torchrun
from ._errors import InvalidInput
from ._files import PathLike
from ._fitting import fit
from ._implementation import Implementation
from ._library import program
from ._loading import stop_if_importing
from ._result import Result
from ._shipping import file_target, ship


def environment() -> dict[str, str]:
    """Makes the program's Python workers this interpreter, with these packages."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return {**os.environ, "SEAMCHECK_PYTHON": sys.executable, "PYTHONPATH": paths}


def _flags(**values: Any) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def case_flags(descriptors: Iterable[str]) -> list[str]:
    flags = [f"--case={descriptor}" for descriptor in descriptors]
    # A command line may take a quarter of the stack's limit, and a full tier needs more.
    needed = 8 * sum(map(len, flags))
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_STACK, (needed if hard < 0 else min(needed, hard), hard))
    return flags


def default_timeout(implementation: Implementation) -> float | None:
    """On an accelerator, a first call may spend minutes compiling and tuning its kernels."""
    return None if implementation.declaration.device == "cpu" else 600


def _run_plainly(command: list[str], variables: Mapping[str, str], **options: Any) -> int:
    return subprocess.run(command, env=variables, **options).returncode


def _result_of(arguments: list[str], run_judge: Callable[..., int] = _run_plainly) -> Result:
    # A terminal shows the progress bar and what the function prints; a notebook shows neither.
    with TemporaryDirectory() as folder, TemporaryFile() as output, TemporaryFile() as errors:
        report = Path(folder) / "report.json"
        code = run_judge(
            [program(), *arguments, f"--json={report}"],
            environment(),
            stdout=output,
            stderr=None if sys.stderr.isatty() else errors,
        )
        for file in (output, errors):
            file.seek(0)
        text, complaints = (file.read().decode(errors="replace") for file in (output, errors))
        if not report.exists():
            cause = complaints.strip() or f"seamcheck ended with status {code}; its reason is above"
            raise (InvalidInput if code == 2 else RuntimeError)(cause)
        sys.stderr.write(complaints)
        return Result(text.rstrip(), code, json.loads(report.read_text(encoding="utf-8")))


def require_implementation(function: Any) -> Implementation:
    if isinstance(function, Implementation):
        return function
    raise InvalidInput(f"{function!r} is not marked with @seamcheck.implements")


def run(
    function: Implementation,
    *,
    tier: str = "standard",
    cases: str | Iterable[str] | None = None,
    where: str | None = None,
    seed: int | None = None,
    require: str | None = None,
    timeout: float | None = None,
    jobs: int | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
) -> Result:
    """Judges `function` on a tier of the matrix, fitted to it, or on the descriptors in `cases`.

    `where` keeps the cases that match, as in "format=thd cp=2". A case that matches `require`
    fails if it is unsupported. `timeout` is the seconds that a small case may take. Under torchrun,
    every rank calls this and gets the result.
    """
    stop_if_importing()
    implementation = require_implementation(function)
    timeout = default_timeout(implementation) if timeout is None else timeout
    arguments = ["run", *_flags(where=where, seed=seed, require=require, timeout=timeout)]
    arguments += _flags(junit=junit, html=html)
    if cases is None:
        cases = list_cases(implementation, tier=tier, require=require)
    if not (descriptors := [cases] if isinstance(cases, str) else list(cases)):
        raise InvalidInput("`cases` is empty")
    arguments += case_flags(descriptors)

    shown = file_target(implementation) or f"FILE.py:{implementation.__name__}"
    if _torchrun.is_active():
        job = _torchrun.Job(implementation)
        arguments += _flags(backend=shown, jobs=1)
        return job.share(lambda: _result_of(arguments, job.run_judge))
    with TemporaryDirectory() as folder:
        target = ship(implementation, Path(folder))
        # The commands that repeat a case must outlive the temporary file.
        arguments += [*_flags(backend=target, jobs=jobs or 1), f"--shown-backend={shown}"]
        return _result_of(arguments)


def check(
    *paths: PathLike,
    sample: int | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
) -> Result:
    """Judges case files, or folders of them. `sample` judges the edges and that many other rows."""
    files = [os.path.join(".", path) if str(path).startswith("-") else str(path) for path in paths]
    return _result_of(["check", *files, *_flags(sample=sample, junit=junit, html=html)])


def list_cases(
    of: str | Implementation,
    *,
    tier: str = "standard",
    where: str | None = None,
    seed: int | None = None,
    require: str | None = None,
) -> list[str]:
    """The descriptors of an op's matrix, or of that matrix fitted to what a function supports.

    Cases that match `require` are left as they are.
    """
    if isinstance(of, str):
        return _list(_flags(op=of, tier=tier, where=where, seed=seed))
    op = require_implementation(of).declaration.op
    kept = set(_list(_flags(op=op, tier=tier, where=require))) if require else set()
    matrix = _list(_flags(op=op, tier=tier))
    fitted = dict.fromkeys(case if case in kept else fit(case, of.declaration) for case in matrix)
    return _list([*case_flags(fitted), *_flags(where=where, seed=seed)])


def _list(arguments: list[str]) -> list[str]:
    command = [program(), "list", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise InvalidInput(done.stderr.strip())
    return done.stdout.splitlines()
