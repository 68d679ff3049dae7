"""Runs the `seamcheck` program, and reads its report."""

import dataclasses
import functools
import json
import os
import resource
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

from ..core.errors import InvalidInput
from ..core.library import program
from ..core.process import echoing, run_to_end
from ..declaring.implementation import Implementation
from ..declaring.loading import stop_if_importing
from ..declaring.shipping import file_target, ship
from ..dumps.files import PathLike
from ..ranks import torchrun
from ..ranks.hand_over import serve_here
from .result import Result


def environment() -> dict[str, str]:
    """Makes the program's Python workers this interpreter, with these packages."""
    paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return {**os.environ, "SEAMCHECK_PYTHON": sys.executable, "PYTHONPATH": paths}


def _flags(**values: Any) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in values.items()
        if value is not None and value is not False
    ]


def _case_flags(cases: str | Iterable[str]) -> list[str]:
    flags = [f"--case={case}" for case in ([cases] if isinstance(cases, str) else cases)]
    if not flags:
        raise InvalidInput("`cases` is empty")
    # A command line may take a quarter of the stack's limit, and a full tier needs more.
    needed = 8 * sum(map(len, flags))
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_STACK, (needed if hard < 0 else min(needed, hard), hard))
    return flags


def _text_of(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace").rstrip()


def _result_of(arguments: list[str], run_judge: Callable[..., int] = run_to_end) -> Result:
    with TemporaryDirectory() as folder, TemporaryFile() as output, TemporaryFile() as errors:
        report = Path(folder) / "report.json"

        def result() -> Result:
            contents = json.loads(report.read_text(encoding="utf-8"))
            return Result(_text_of(output), contents["exit_code"], contents)

        try:
            with echoing(errors):
                code = run_judge(
                    [program(), *arguments, f"--json={report}"],
                    environment(),
                    stdout=output,
                    stderr=None if sys.stderr.isatty() else errors,
                )
        except KeyboardInterrupt as interrupt:
            # It goes on, or Ctrl-C would end only one run of a loop or of a test session.
            if report.exists():
                partial = result()
                print(partial, file=sys.stderr, flush=True)
                interrupt.result = partial  # type: ignore[attr-defined]
            raise
        if not report.exists():
            cause = _text_of(errors) or f"seamcheck ended with status {code}; its reason is above"
            raise (InvalidInput if code == 2 else RuntimeError)(cause)
        return dataclasses.replace(result(), exit_code=code)


def require_implementation(function: Any) -> Implementation:
    if isinstance(function, Implementation):
        return function
    raise InvalidInput(f"{function!r} is not marked with @seamcheck.implements")


def _shown_target(implementation: Implementation) -> str:
    return file_target(implementation) or f"FILE.py:{implementation.__name__}"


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
    known: PathLike | None = None,
    update_known: bool = False,
    force: bool = False,
) -> Result:
    """Judges `function` on a tier of the matrix, fitted to it, or on the descriptors in `cases`.

    `where` keeps the cases that match, as in "format=thd cp=2". A case that matches `require`
    fails if it is unsupported. `timeout` is the seconds that a small case may take. `known` names
    a file of known failures. Under torchrun, every rank calls this and gets the result.
    """
    stop_if_importing()
    implementation = require_implementation(function)
    arguments = ["run", *_flags(where=where, seed=seed, require=require, timeout=timeout)]
    arguments += _flags(junit=junit, html=html, known=known, update_known=update_known, force=force)
    arguments += _flags(tier=tier) if cases is None else _case_flags(cases)

    shown = _shown_target(implementation)
    if torchrun.is_active():
        job = torchrun.Job(implementation)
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
    known: PathLike | None = None,
    update_known: bool = False,
    force: bool = False,
) -> Result:
    """Judges case files, or folders of them. `sample` judges the edges and that many other rows."""
    files = [os.path.join(".", path) if str(path).startswith("-") else str(path) for path in paths]
    flags = _flags(junit=junit, html=html, known=known, update_known=update_known, force=force)
    return _result_of(["check", *files, *_flags(sample=sample), *flags])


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
    command = [program(), "list", *_flags(tier=tier, where=where, seed=seed)]
    run_judge: Callable[..., int] = run_to_end
    if isinstance(of, str):
        command += _flags(op=of)
    else:
        command += _flags(backend=_shown_target(require_implementation(of)), require=require)
        run_judge = functools.partial(serve_here, of, None)
    with TemporaryFile("w+") as output, TemporaryFile("w+", errors="replace") as errors:
        code = run_judge(command, environment(), stdout=output, stderr=errors)
        for file in (output, errors):
            file.seek(0)
        if code != 0:
            raise InvalidInput(errors.read().strip())
        return output.read().splitlines()
