"""The matrix, or the ways of the model check, as pytest tests."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..declaring.implementation import Implementation
from ..declaring.loading import is_importing
from ..dumps.files import PathLike
from ..models.check import check_model, chosen_ways
from .result import Result, Verdict
from .run import list_cases, require_implementation, run

# Starting a worker takes seconds, so a test also runs the selected cases around it.
_BATCH = 400


def _explanation(details: Mapping[str, Any]) -> Iterator[str]:
    if details.get("module") is not None:
        yield f"First wrong module: {details['module'] or '(the root)'}"
    yield from (finding["message"] for finding in details.get("findings", []))
    diagnosis = details.get("diagnosis") or {}
    yield from [
        *diagnosis.get("where", []),
        *diagnosis.get("moved", []),
        diagnosis.get("cause", ""),
    ]
    if shrunk := details.get("shrunk"):
        yield f"Smallest failing case: {shrunk['name']}"
        yield from _explanation(shrunk)
    elif "command" in details:
        yield f"Repeat: {details['command']}"


class _Batches:
    """The verdicts on the cases that pytest has selected, made when they are first needed."""

    def __init__(self, judge: Callable[[list[str]], Result], selected: list[str], size: int):
        self._judge, self._selected, self._size = judge, selected, size
        self._judged: dict[str, tuple[Verdict, Result]] = {}

    def judged(self, descriptor: str) -> tuple[Verdict, Result]:
        if descriptor not in self._judged:
            start = self._selected.index(descriptor) // self._size * self._size
            result = self._judge(self._selected[start : start + self._size])
            for verdict in result.verdicts:
                self._judged[verdict.details.get("way", verdict.name)] = verdict, result
        return self._judged[descriptor]

    def complaint(self, descriptor: str) -> str | None:
        """About the selection as a whole. Its first test carries it, in whichever process."""
        if descriptor != self._selected[0]:
            return None
        result = self.judged(descriptor)[1]
        if stale := result.report["stale_known"]:
            return "\n".join(["These known failures now pass, so take them off the list:", *stale])
        valid = [case for case in self._selected if "expect=refuse" not in case] or self._selected
        if all(self.judged(case)[1].exit_code == 2 for case in valid):
            return f"No selected case gave evidence, and a skip is no pass.\n{result}"
        return None

    def settle(self, descriptor: str, is_required: bool = False) -> None:
        """Passes, fails or skips the running test."""
        import pytest

        verdict = self.judged(descriptor)[0]
        if verdict.failed or (verdict.status == "unsupported" and is_required):
            lines = dict.fromkeys([verdict.reason, *_explanation(verdict.details)])
            pytest.fail("\n".join(filter(None, lines)), pytrace=False)
        if complaint := self.complaint(descriptor):
            pytest.fail(complaint, pytrace=False)
        if verdict.status == "known":
            pytest.xfail(verdict.reason or "a known failure")
        if verdict.status != "pass":
            pytest.skip(verdict.reason)


def as_tests(
    function: Implementation,
    *,
    tier: str = "smoke",
    where: str | None = None,
    seed: int | None = None,
    require: str | None = None,
    timeout: float | None = None,
    known: PathLike | None = None,
) -> Callable[..., None]:
    """A test for each case, with its descriptor as id: `test_roll = seamcheck.as_tests(my_roll)`.

    A case that cannot be fitted to the function is skipped, unless it matches `require` or all
    would be. A failure that the file `known` lists is an expected one.
    """
    import pytest

    if is_importing():
        return lambda: None
    op = require_implementation(function).declaration.op
    required = set(list_cases(op, tier=tier, where=require, seed=seed) if require else [])

    selection: dict[str, Any] = {"tier": tier, "where": where, "seed": seed, "require": require}
    descriptors = list(dict.fromkeys(list_cases(function, **selection)))
    judge = functools.partial(run, function, timeout=timeout, known=known)

    def judge_batch(cases: list[str]) -> Result:
        return judge(cases=cases, require=require if required.intersection(cases) else None)

    @functools.cache
    def batches_of(session: Any) -> _Batches:
        own = [item for item in session.items if getattr(item, "obj", None) is test]
        selected = [item.callspec.params["descriptor"] for item in own]
        if known and len(selected) == len(descriptors):
            # Only a run of the whole tier can show that a known failure is gone.
            return _Batches(lambda _: judge(**selection), selected, len(selected))
        return _Batches(judge_batch, selected, _BATCH)

    def test(descriptor: str, request: Any) -> None:
        batches_of(request.session).settle(descriptor)

    # Left to itself, pytest numbers the long ones.
    cases = [pytest.param(descriptor, id=descriptor) for descriptor in descriptors]
    return pytest.mark.parametrize("descriptor", cases)(test)


def as_model_tests(
    model: Any, forward: Callable[..., Any] | None = None, **options: Any
) -> Callable[..., None]:
    """A test for each way of `check_model`, which gets the same arguments.

    A way that the model does not serve is skipped, unless `ways` names it or all would be.
    """
    import pytest

    ways = list(chosen_ways(options.get("ways")))
    batches = _Batches(lambda _: check_model(model, forward, **options), ways, len(ways))

    def test(way: str) -> None:
        for warning in batches.judged(way)[0].details.get("warnings") or ():
            warnings.warn(f"seamcheck: {warning}", stacklevel=1)
        batches.settle(way, is_required=options.get("ways") is not None)

    return pytest.mark.parametrize("way", ways)(test)
