"""Narrows a finding down: to the shortest sequences, and to the innermost module."""

import time
from collections.abc import Callable, Iterator

from ..core.errors import Unsupported, WrongResult
from .arrangements import Arrangement
from .bench import Baseline
from .records import LOSS
from .sites import RESULT, Place
from .trial import Finding, Trial, is_wrong

_FEWEST_TRIES, _MOST_TRIES = 9, 24
_SHRINKING_SECONDS = 2
CLEARLY_WRONG = 8

Arrange = Callable[[tuple[int, ...]], Arrangement | None]


def _retry(trial: Trial, found: Finding, arrangement: Arrangement, detailed: bool = False) -> Trial:
    bench, wants_loss = trial.baseline.bench, trial.baseline.recording.wants_loss
    gradients = trial.job.gradients and found.kind not in ("influence", "output")
    baseline = Baseline(bench, arrangement.lens, wants_loss, gradients, detailed)
    return Trial(baseline, arrangement, trial.job.released)


def _shorter(lens: tuple[int, ...], wrong: int) -> Iterator[tuple[int, ...]]:
    """The boldest first. `wrong` is the first sequence that goes wrong."""
    yield from [(1, 1), (2,), (2, 2), (1, 2), (2, 3), (5,), (5, 5)]
    yield from ((length,) for length in sorted(lens, reverse=True)[:2])
    yield from (lens[max(wrong - 1, 0) : wrong + 1], lens[wrong : wrong + 2], lens[: wrong + 2])
    yield from (lens[:i] + lens[i + 1 :] for i in reversed(range(len(lens))))
    for step in (2, 4, 8, 16, 2**31):
        for i, length in enumerate(lens):
            yield (*lens[:i], length - max(length // step, 1), *lens[i + 1 :])


def shrink(trial: Trial, found: Finding, arrange: Arrange, seconds: float) -> tuple[Trial, Finding]:
    """The fewest tokens that were found to go wrong at the same site.

    Beyond its boldest tries, it takes no more `seconds` than it took to find the failure.
    """
    best, tried = (trial, found), {trial.arrangement.lens}
    deadline = time.thread_time() + max(seconds, _SHRINKING_SECONDS)
    while len(tried) < (_MOST_TRIES if time.thread_time() < deadline else _FEWEST_TRIES):
        lens, token = best[0].arrangement.lens, best[1].token
        wrong = int(best[0].baseline.sequence_of_token[token or 0])
        options = (arrange(each) for each in _shorter(lens, wrong) if each and min(each) > 0)
        untried = (a for a in options if a and a.lens not in tried and sum(a.lens) < sum(lens))
        if not (arrangement := next(untried, None)):
            break
        tried.add(arrangement.lens)
        try:
            smaller = _retry(trial, found, arrangement)
        except (Unsupported, WrongResult):  # The model need not take lengths that nobody asked for.
            continue
        again = smaller.first(found.kind)
        if again and again.ratios.max() < CLEARLY_WRONG:  # The command must fail too.
            again = smaller.settled([found.kind])
        if again and again.place == found.place:
            best = smaller, again
    return best


def module_of(trial: Trial, found: Finding) -> str:
    """As far as the anchors alone can tell."""
    if found.kind == "total":
        return "" if found.place.module == LOSS else found.place.module.rpartition(".")[0]
    is_forward = found.kind in ("influence", "output")
    return (found.place if is_forward else trial.anatomy.caller(found.place)).module


def innermost_module(trial: Trial, found: Finding) -> str:
    """The first whose inputs agree and whose output does not; for a gradient, the reverse."""
    if found.kind == "total":
        return module_of(trial, found)
    detailed = _retry(trial, found, trial.arrangement, detailed=True)
    for _ in range(2):
        detailed.baseline.shake(detailed.baseline.sequences)
    anatomy, measures = trial.anatomy, detailed.measures(found.kind)
    wrong = [place for place in anatomy.sites if is_wrong(measures, place)]
    wrong_inputs = {place.output for place in wrong if place.is_input}

    def within(outer: Place) -> list[Place]:
        return [place for place in wrong if outer in anatomy.ancestors(place)]

    if found.kind in ("influence", "output"):
        outer = next(
            p for p in anatomy.ancestors(found.place) if p not in wrong_inputs or p == RESULT
        )
        culprits = [
            place
            for place in within(outer)
            if not place.is_input
            and place.output not in wrong_inputs
            and anatomy.order[place] <= anatomy.order[found.place]
        ]
        return culprits[0].module if culprits else outer.module
    outer = anatomy.caller(found.place)
    culprits = [
        place
        for place in within(outer)
        if place.is_input
        and anatomy.order[place] > anatomy.order[found.place]
        and place.output not in wrong
        and place.output not in trial.job.released
        and (RESULT in measures or place.output in measures)  # Averages leave the last unjudged.
    ]
    # Of several faults the first counts, and within it the innermost module.
    inner = [place for place in culprits if culprits[0].output in anatomy.ancestors(place)]
    return inner[-1].module if inner else outer.module
