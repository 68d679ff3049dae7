"""The matrix as pytest tests."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..declaring.implementation import Implementation
from ..declaring.loading import is_importing
from .result import Verdict
from .run import list_cases, require_implementation, run

# Starting a worker takes seconds, so a test also runs the selected cases that follow it.
_BATCH = 400


def _explanation(details: Mapping[str, Any]) -> Iterator[str]:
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


def as_tests(
    function: Implementation,
    *,
    tier: str = "smoke",
    where: str | None = None,
    seed: int | None = None,
    require: str | None = None,
    timeout: float | None = None,
) -> Callable[..., None]:
    """A test for each case, with its descriptor as id: `test_roll = seamcheck.as_tests(my_roll)`.

    A case that cannot be fitted to the function is skipped. One that matches `require` must run.
    """
    import pytest

    if is_importing():
        return lambda: None
    op = require_implementation(function).declaration.op
    required = set(list_cases(op, tier=tier, where=require, seed=seed) if require else [])
    verdicts: dict[str, Verdict] = {}

    def test(descriptor: str, request: Any) -> None:
        if descriptor not in verdicts:
            own = [item for item in request.session.items if getattr(item, "obj", None) is test]
            selected = [item.callspec.params["descriptor"] for item in own]
            batch = selected[selected.index(descriptor) :][:_BATCH] if own else [descriptor]
            result = run(function, cases=batch, timeout=timeout)
            verdicts.update((verdict.name, verdict) for verdict in result.verdicts)
        verdict = verdicts.pop(descriptor)
        if verdict.status == "unsupported" and descriptor not in required:
            pytest.skip(verdict.reason)
        if verdict.status != "pass":
            lines = dict.fromkeys([verdict.reason, *_explanation(verdict.details)])
            pytest.fail("\n".join(filter(None, lines)), pytrace=False)

    descriptors = list_cases(function, tier=tier, where=where, seed=seed, require=require)
    return pytest.mark.parametrize("descriptor", descriptors)(test)
