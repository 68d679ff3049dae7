"""From one way to its outcome."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..core.arrays import Array
from . import arrangements, blame
from .arrangements import CACHED_WAYS, PADDING, position_of_token
from .bench import Bench
from .causes import cause_of
from .records import LOSS
from .request import Outcome
from .sites import INPUT, RESULT
from .trial import Finding, Kind, Trial, ratios_of

_MEASURED: dict[str, Kind] = {"output": "output", "gradient": "gradient", "weights": "total"}
_MOST_MODULES = 64
_MOST_COLUMNS = 256
_OFF_THE_SCALE = 1e30  # JSON has no infinity.


def _arrangers(bench: Bench, way: str) -> Iterator[tuple[str, blame.Arrange]]:
    """For each case of a way: its name, and how it arranges any lengths that can show something."""
    subject, request = bench.subject, bench.request

    def on_one_rank(lens: tuple[int, ...]) -> arrangements.Arrangement | None:
        is_unpadded = way == "batched" or (way == "accumulated" and not subject.takes_padded_shards)
        if is_unpadded and subject.joins == "batch":
            lens = (sorted(lens)[len(lens) // 2],) * len(lens)
        if way.endswith("padded") and min(lens) == subject.longest > 1:
            lens = (*lens[:-1], subject.longest - 1)  # The padding needs a position too.
        if way == "accumulated" and subject.has_loss:
            lens = tuple(length for length in lens if length > 1)
        # A micro-batch of one sequence is the baseline itself, unless the loss gets a count.
        if len(lens) < {"packed": 2, "batched": 2, "accumulated": 3 - subject.has_loss}.get(way, 1):
            return None
        if max(lens) < {"decoded": 2, "chunked": 4}.get(way, 1):
            return None
        return arrangements.on_one_rank(way, lens, subject.joins)

    def sharded(cp: int, partition: str, lens: tuple[int, ...]) -> arrangements.Arrangement:
        if not subject.takes_padded_shards:
            lens = arrangements.unpadded_lens(lens, request.cps)
        return arrangements.sharded(lens, cp, partition, subject.packs)

    if way != "sharded":
        yield way, on_one_rank
        return
    for cp, partition in itertools.product(request.cps, request.partitions):
        yield f"cp={cp} partition={partition}", functools.partial(sharded, cp, partition)


def examine(bench: Bench, way: str, say: Callable[[Outcome], None]) -> Outcome:
    """`say` gets a failure at once, and again as more is known, in case the model then crashes."""
    # In training mode, many models keep no cache.
    with bench.in_eval_mode() if way in CACHED_WAYS else contextlib.nullcontext():
        return _examine(bench, way, say)


def _examine(bench: Bench, way: str, say: Callable[[Outcome], None]) -> Outcome:
    subject, outcome = bench.subject, Outcome(way, "unsupported", warnings=bench.warnings)
    cases = [(name, arrange, bench.lens) for name, arrange in _arrangers(bench, way)]
    if way == "sharded" and subject.takes_padded_shards and not bench.request.lens:
        cases += [(name, arrange, (1,)) for name, arrange, _ in cases]  # Ranks with no real token.
    elif way == "sharded" and not subject.takes_padded_shards:
        outcome.left_out.append("shards with padding")
    for name, arrange, lens in cases:
        if name in outcome.left_out:
            continue  # It refused the real case, and a single token is no evidence.
        if not (arrangement := arrange(lens)):
            outcome.reason = "these lengths are too few or too short to be arranged in this way"
            continue
        wants_loss = way == "accumulated" and subject.has_loss
        started = time.thread_time()
        trial = None  # Its baseline must go before the next one is recorded.
        try:
            trial = Trial(bench.baseline(arrangement.lens, wants_loss, way), arrangement)
            found = trial.judge()
            has_evidence = found or trial.has_evidence()
        except Exception as error:
            if not subject.is_refusal(error):
                raise
            outcome.reason = (
                " ".join(str(error).split())[:300] or f"it raises {type(error).__name__}"
            )
            outcome.left_out += [name] if way == "sharded" and name not in outcome.left_out else []
            continue
        _measure(outcome, trial)
        if found:
            return _explain(outcome, trial, found, arrange, say, time.thread_time() - started)
        if has_evidence:
            outcome.status = "pass"
        outcome.reason = "a wrong result would not have shown, as all zeros would pass"
    if outcome.status != "pass":
        return outcome
    if not bench.first_runs.mixes_tokens:
        # So it is when a module takes the tokens for a batch, and then no leak could show.
        hint = f"if it should, see that the model takes {subject.describe_input()}"
        outcome.warnings = [*bench.warnings, f"no token's result depends on another token; {hint}"]
    return dataclasses.replace(outcome, reason="")


def _measure(outcome: Outcome, trial: Trial) -> None:
    outcome.cp = len(trial.arrangement.ranks)
    for name, kind in _MEASURED.items():
        for errors, limits in trial.measures(kind).values():
            worst = min(float(ratios_of(errors, limits).max()), _OFF_THE_SCALE)
            outcome.ratios[name] = max(outcome.ratios.get(name, 0), worst)
    if not trial.job.gradients and outcome.way not in (*CACHED_WAYS, "batched"):
        outcome.absent, outcome.left_out = ["gradients"], [*outcome.left_out, "gradients"]
    baseline = trial.baseline
    # A projection that starts at 0 hides what feeds it.
    if mute := [p for (p, back), sizes in baseline.sizes.items() if not (back or sizes.any())]:
        outcome.left_out.append(f"what feeds {mute[0].module or 'the result'}, which gives only 0")
    if trial.unread:
        name = min(trial.unread, key=trial.anatomy.order.__getitem__).module
        outcome.left_out.append(f"{name} in {outcome.way}, where it differs and has no effect")
    totals = baseline.totals().items() if trial.job.gradients else ()
    if spoilt := [name for name, (total, _) in totals if not np.isfinite(total).all()]:
        outcome.left_out.append(f"{_total_named(spoilt[0])}, which is not finite alone")


def _total_named(name: str) -> str:
    return name if name == LOSS else f"the gradient of {name}"


def _explain(
    outcome: Outcome,
    trial: Trial,
    found: Finding,
    arrange: blame.Arrange,
    say: Callable[[Outcome], None],
    seconds: float,
) -> Outcome:
    request, arrangement = trial.baseline.bench.request, trial.arrangement
    sharding = {}
    if outcome.way == "sharded":
        sharding = {"cp": outcome.cp, "partitions": arrangement.partition}
    outcome.status, outcome.module = "fail", blame.module_of(trial, found)
    outcome.finding = _described(trial, found)
    outcome.reason = outcome.finding["message"]
    is_usual = arrangement.lens == trial.baseline.bench.lens
    outcome.command = request.repeat(
        outcome.way, None if is_usual else arrangement.lens, **sharding
    )
    outcome.where = [" ".join([_lens_of(trial), *(f"{k}={v}" for k, v in sharding.items())])]
    outcome.heat_map = _heat_map(trial, found)
    say(outcome)

    smallest, again = blame.shrink(trial, found, arrange, seconds)
    if smallest is not trial:
        outcome.shrunk = {
            "name": _lens_of(smallest),
            "command": request.repeat(outcome.way, smallest.arrangement.lens, **sharding),
            "finding": _described(smallest, again),
        }
    # In a case that barely fails, the module at fault may be within its own limit.
    clearest = (smallest, again) if again.ratios.max() >= blame.CLEARLY_WRONG else (trial, found)
    outcome.module = blame.innermost_module(*clearest)
    say(outcome)
    outcome.cause, outcome.explanation = cause_of(trial, found, outcome.module) or ("", "")
    return outcome


def _lens_of(trial: Trial) -> str:
    return "lens=" + ",".join(map(str, trial.arrangement.lens))


def _share(part: float, whole: float) -> str:
    return f"{100 * part / whole:.3g}%" if whole > 0 and part < 10 * whole else f"{part:.3g}"


def _described(trial: Trial, found: Finding) -> dict[str, Any]:
    baseline, arrangement, token, name = (
        trial.baseline,
        trial.arrangement,
        found.token,
        found.place.module,
    )
    site = {"sequence": -1, "position": -1, "rank": -1}
    tensor = {INPUT: "the input", RESULT: "the result"}.get(
        found.place, f"the output of {name or 'the model'}"
    )
    if token is None:
        tensor = _total_named(name)
        size, at, count = float(np.linalg.norm(baseline.totals()[name][0])), "", ""
    else:
        tensor = f"the gradient at {tensor}" if found.key[1] else tensor
        sizes = baseline.sizes[found.key]
        size, at = (
            float(sizes.max() if found.kind == "stray gradient" else sizes[token]),
            ", in padding,",
        )
        count = f" ({(found.ratios[:-1] > 1).sum()} of {len(sizes) - 1} tokens)"
    if token not in (None, PADDING):
        site["sequence"] = int(baseline.sequence_of_token[token])
        site["position"] = int(position_of_token(arrangement.lens)[token])
        if len(arrangement.ranks) > 1:
            site["rank"] = int(arrangement.rank_of_token()[token])
        at = ", at " + ", ".join(f"{axis} {n}" for axis, n in site.items() if n >= 0) + ","
    error = _share(found.error, size)
    if not np.isfinite(found.error):
        what = "is not finite"
        if token is not None and baseline.has_nan(found.key):
            what += ", nor is it for a sequence alone"
    elif found.kind == "influence":
        what = f"moves by {error} when only other tokens change"
    elif found.kind == "stray gradient":
        what = f"is not 0 for the outputs of other sequences, but {error} of a usual one"
    else:
        what = f"is off by {error}, and rounding explains {_share(found.limit, size)}"
    return {
        "is_leak": found.is_leak,
        "tensor": tensor,
        "message": f"{tensor}{at} {what}{count if token != PADDING else ''}",
        "error": min(found.error, _OFF_THE_SCALE),
        "limit": min(found.limit, _OFF_THE_SCALE),
        **site,
    }


def _spans(labels: Array) -> list[list[int]]:
    edges = [0, *(np.flatnonzero(np.diff(labels)) + 1), len(labels)]
    spans = [[int(a), int(b), int(labels[a])] for a, b in itertools.pairwise(edges)]
    return spans if len(spans) <= _MOST_COLUMNS else []


def _heat_map(trial: Trial, found: Finding) -> dict[str, Any] | None:
    """The modules around the first wrong one, against the tokens."""
    if found.token is None:
        return None
    measures, arrangement = trial.measures(found.kind), trial.arrangement
    places = [place for place in trial.anatomy.sites if place in measures]
    first = max(min(places.index(found.place) - 8, len(places) - _MOST_MODULES), 0)
    places = places[first : first + _MOST_MODULES]
    ratios = np.stack([ratios_of(*measures[place])[:-1] for place in places])
    step = -(-ratios.shape[1] // _MOST_COLUMNS)
    cells = np.maximum.reduceat(ratios, np.arange(0, ratios.shape[1], step), axis=1)
    names = {INPUT: "(input)", RESULT: "(result)"}
    return {
        "tensor": found.kind,
        "modules": [names.get(place, place.module or "(the root)") for place in places],
        "rows": ratios.shape[1],
        "rows_per_column": step,
        "cells": np.nan_to_num(cells).clip(max=_OFF_THE_SCALE).flatten().tolist(),
        "sequences": _spans(trial.baseline.sequence_of_token),
        "ranks": _spans(arrangement.rank_of_token()) if len(arrangement.ranks) > 1 else [],
    }
