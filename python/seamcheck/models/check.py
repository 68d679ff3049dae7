"""`check_model`, which is imported without PyTorch."""

import dataclasses
import json
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.errors import InvalidInput
from ..core.library import call, require_known
from ..core.signature import vocabulary
from ..declaring.conventions import Conventions
from ..declaring.loading import stop_if_importing
from ..dumps.files import PathLike
from ..running.result import ModelResult
from .arrangements import DEFAULT_WAYS, WAYS
from .request import Facts, Outcome, Request

_MOST_RANKS = 64
_MOST_SEQUENCES = 1024
_MOST_TOKENS = 2**20


@dataclass(frozen=True)
class Named:
    """A function that builds a model, with the name and the command that the reports give."""

    build: Callable[[], Any]
    name: str
    command: Sequence[str]
    is_tiny: bool = False


def _listed(values: Any) -> tuple[Any, ...]:
    if isinstance(values, str):
        return tuple(values.split(","))
    return tuple(values) if isinstance(values, Iterable) else (values,)


def _integers(name: str, values: Any, least: int, most: int) -> tuple[int, ...]:
    listed = _listed(values.tolist() if hasattr(values, "tolist") else values)
    is_whole = all(isinstance(n, numbers.Integral) for n in listed)
    if not (listed and is_whole and least <= min(listed) and max(listed) <= most):
        raise InvalidInput(f"{name} takes whole numbers from {least} to {most}, not {values!r:.80}")
    return tuple(map(int, listed))


def _integer(name: str, value: Any, least: int, most: int) -> int:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        raise InvalidInput(f"{name} takes a whole number from {least} to {most}, not {value!r:.80}")
    return int(value)


def chosen_ways(ways: str | Iterable[str] | None) -> tuple[str, ...]:
    """In the order in which they run."""
    chosen = [
        require_known("way", way, WAYS) for way in _listed(DEFAULT_WAYS if ways is None else ways)
    ]
    if not chosen:
        raise InvalidInput("`ways` is empty")
    return tuple(way for way in WAYS if way in chosen)


def check_model(
    model: Any,
    forward: Callable[..., Any] | None = None,
    *,
    width: int | None = None,
    vocab: int | None = None,
    ways: str | Iterable[str] | None = None,
    lens: Iterable[int] | None = None,
    cp: int | Iterable[int] = (2, 4),
    partitions: str | Iterable[str] = "zigzag",
    conventions: Conventions | None = None,
    names: Mapping[str, str | None] | None = None,
    seed: int = 0,
    device: Any = None,
    timeout: float | None = None,
    json: PathLike | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    known: PathLike | None = None,
    update_known: bool = False,
    force: bool = False,
) -> ModelResult:
    """Checks that each token gets the same answer packed, padded, sharded or decoded as alone.

    `model` is a module, or a function that builds one. A transformers causal language model needs
    nothing more. Any other needs `forward(model, ...)`, which takes `x` of `width` features or
    `tokens` below `vocab`, and whatever else it names, and returns a row for each token. A copy of
    the model runs in another process, and `timeout` is the seconds that one module may take there.
    docs/how-to/models.md has the details.
    """
    stop_if_importing()
    paths = {"json": json, "junit": junit, "html": html, "known": known}
    files: dict[str, Any] = {key: os.fspath(path or "") for key, path in paths.items()}
    files.update(force=force, update_known=update_known)
    call("claim_reports", files=files)
    if update_known and not known:
        raise InvalidInput("update_known needs the file `known`")
    if not callable(model) and not isinstance(model, Named):
        raise InvalidInput(
            f"the model must be a module, or a function that builds one: {model!r:.80}"
        )
    if forward is not None and not callable(forward):
        raise InvalidInput(f"forward must be a function, not {forward!r:.80}")
    if not isinstance(conventions, Conventions | None):
        raise InvalidInput(f"conventions must be a seamcheck.Conventions, not {conventions!r:.80}")
    if (width is not None and vocab is not None) or (forward and width is None and vocab is None):
        raise InvalidInput("give either width=, for an input `x`, or vocab=, for `tokens`")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise InvalidInput(f"timeout must be a number above 0, not {timeout!r:.80}")
    if not isinstance(names, Mapping | None):
        raise InvalidInput(f"names must map forward's names to ours, not {names!r:.80}")
    lengths = None if lens is None else _integers("lens", lens, 1, _MOST_TOKENS)
    if lengths and (len(lengths) > _MOST_SEQUENCES or sum(lengths) > _MOST_TOKENS):
        raise InvalidInput(f"lens may hold {_MOST_SEQUENCES} sequences and {_MOST_TOKENS} tokens")
    named = model if isinstance(model, Named) else Named(model, "", ())
    request = Request(
        model=named.build,
        forward=forward,
        name=named.name,
        width=None if width is None else _integer("width", width, 1, 2**20),
        vocab=None if vocab is None else _integer("vocab", vocab, 2, 2**24),
        names=dict(names or {}),
        conventions=conventions or Conventions(),
        ways=chosen_ways(ways),
        ways_are_chosen=ways is not None,
        lens=lengths,
        cps=tuple(sorted({*_integers("cp", cp, 2, _MOST_RANKS)})),
        partitions=tuple(
            require_known("partition", name, vocabulary().partitions)
            for name in _listed(partitions)
        )
        or ("zigzag",),
        seed=_integer("seed", seed, 0, 2**63 - 1),
        device=None if device is None else str(device),
        command=named.command,
    )

    from .supervisor import Supervisor

    supervisor, started = Supervisor(request, timeout), time.monotonic()

    def result(is_interrupted: bool) -> ModelResult:
        outcomes, seconds = list(supervisor.outcomes.values()), time.monotonic() - started
        if named.is_tiny:
            supervisor.facts.left_out.append("its real sizes and weights")
        return _published(supervisor.facts, outcomes, files, seconds, is_interrupted)

    try:
        supervisor.run()
    except KeyboardInterrupt as interrupt:
        partial = interrupt.result = result(True)  # type: ignore[attr-defined]
        print(partial, file=sys.stderr, flush=True)
        raise
    return result(False)


def _published(
    facts: Facts,
    outcomes: list[Outcome],
    files: Mapping[str, Any],
    seconds: float,
    is_interrupted: bool,
) -> ModelResult:
    judged = {outcome.way for outcome in outcomes if outcome.status != "unsupported"}
    left_out = [way for way in WAYS if way not in judged] + facts.left_out
    left_out += [part for outcome in outcomes if outcome.way in judged for part in outcome.left_out]
    ways = [
        {**dataclasses.asdict(outcome), "name": facts.descriptor(outcome.way), "dtype": facts.dtype}
        for outcome in outcomes
    ]
    said = {"model": facts.name, "left_out": list(dict.fromkeys(left_out)), "ways": ways}
    reply = call(
        "publish_model",
        # A model's exception may quote a file name that is not UTF-8.
        **json.loads(json.dumps(said, ensure_ascii=False).encode(errors="replace")),
        device=facts.device,
        seconds=seconds,
        interrupted=is_interrupted,
        files=files,
    )
    return ModelResult(reply["text"].rstrip(), reply["exit_code"], json.loads(reply["report"]))
