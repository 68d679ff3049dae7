"""Why a way fails. Each cause is an experiment on the model, and is given only if it fits."""

import copy
import dataclasses
import re
from collections.abc import Callable

import numpy as np

from ..core.arrays import Array
from .arrangements import CACHED_WAYS, PADDING, Arrangement, alone, position_of_token
from .bench import Baseline, Bench
from .running import LOSS, Job, sketch
from .trial import Finding, Trial, is_wrong, ratios_of

Cause = tuple[str, str]
"""A stable name, and a sentence."""

_USES_POSITIONS = re.compile("att|rope|rotary|pos|embed", re.IGNORECASE)
_SHORT_REACH = 4


class _Experiments:
    def __init__(self, trial: Trial, found: Finding, module: str) -> None:
        self.trial, self.found, self.module = trial, found, module
        self.baseline, self.arrangement = trial.baseline, trial.arrangement
        self.sequences = self.baseline.sequence_of_token
        self.positions = position_of_token(self.arrangement.lens)
        self.wrong = found.ratios[:-1] > 1
        self.is_in_pieces = self.arrangement.way in ("sharded", *CACHED_WAYS)
        self.piece = self.arrangement.by_token(range(len(self.arrangement.calls)))

    def leak(self) -> Cause | None:
        trial, found = self.trial, self.found
        if not found.is_leak:
            return None
        if self.arrangement.has_padding:
            padding = np.append(self.sequences < 0, True)
            seen = trial.probe(padding, found.kind != "influence")
            own = (
                trial.influence(seen) if found.kind == "influence" else trial.strays(seen, padding)
            )
            if is_wrong(own, found.place) and not self._leaks_without_padding():
                return "padding_leaks", "padding leaks in: what it holds reaches real tokens"
        return "boundaries_ignored", "the boundaries are ignored: one sequence reaches another"

    def _leaks_without_padding(self) -> bool:
        if self.found.kind != "influence":
            return bool(self.wrong.any())
        seen = self.trial.probe(np.append(self.sequences % 2 == 0, False), False)
        return is_wrong(self.trial.influence(seen), self.found.place)

    def scale(self) -> Cause | None:
        found, cp = self.found, len(self.arrangement.ranks)
        if found.kind == "total":
            expected = self.baseline.totals()[found.place.module][0][None]
            got = self.trial.seen.totals.get(found.place.module, 0 * expected[0])[None]
        else:
            key = found.place, found.kind == "gradient"
            expected = sketch(self.baseline.recording.rows[key]).cpu().numpy()[:-1][self.wrong]
            got = expected + self.trial.seen.sketches[key][:-1][self.wrong]
        with np.errstate(all="ignore"):
            factors = (got * expected).sum(1) / (expected**2).sum(1)
            rest = np.linalg.norm(got - factors[:, None] * expected)
        if not rest < np.linalg.norm(got - expected) / 5 or factors.min() <= 0:
            return None
        for factor, words in ((cp, "multiplied"), (1 / cp, "divided")):
            if cp > 1 and found.kind != "output" and np.allclose(factors, factor, rtol=0.1):
                return "gradients_scaled_by_cp", f"gradients are {words} by cp, which is {cp}"
        if self.arrangement.way not in ("accumulated", "sharded"):
            return None
        pieces = self.piece[self.wrong] if found.kind != "total" else np.zeros(1)
        is_by_piece = all(np.ptp(factors[pieces == p]) < 0.1 * factors.max() for p in set(pieces))
        if is_by_piece and (found.kind != "total" or found.place.module == LOSS):
            return "mean_of_means", "a mean of means: each part is divided by a count of its own"
        return None

    def reach(self) -> Cause | None:
        """Which of its own sequence's tokens a wrong token depends on, here and when alone."""
        if self.found.kind != "output":
            return None
        token = int(np.argmax(self.found.ratios[:-1]))
        own = self.sequences == self.sequences[token]
        if self._is_cut_off(token, 0) or self._has_lost_recurrent_state():
            return "state_lost", "the state is lost between pieces: earlier tokens do not arrive"
        here, when_alone = self._depends(token, own & (self.positions > self.positions[token]))
        if here and not when_alone:
            return "sees_later_tokens", "a token sees later tokens, which it does not when alone"
        if when_alone and not here and self.arrangement.way in CACHED_WAYS:
            return "not_causal", "in a full pass a token sees later tokens, which no cache holds"
        return None

    def _is_cut_off(self, token: int, distance: int) -> bool:
        earlier = self.positions < self.positions[token] - distance
        own = self.sequences == self.sequences[token]
        elsewhere = own & earlier & (self.piece != self.piece[token])
        return self._depends(token, elsewhere) == (False, True)

    def _has_lost_recurrent_state(self) -> bool:
        """A short convolution in the same module may still bring the last few tokens."""
        ratios = np.where(self.positions > 2 * _SHORT_REACH, self.found.ratios[:-1], 0)
        return ratios.max() > 1 and self._is_cut_off(int(np.argmax(ratios)), _SHORT_REACH)

    def _depends(self, token: int, others: Array) -> tuple[bool, bool]:
        if not others.any():
            return False, False
        changed, place = np.append(others, False), self.found.place
        moved, limits = self.trial.influence(self.trial.probe(changed, False))[place]
        one = alone(self.arrangement.lens, [int(self.sequences[token])])
        errors = self.baseline.run(one, Job(False, changed)).errors[place, False]
        return bool(moved[token] > limits[token] / 4), bool(errors[token] > limits[token])

    def positions_shifted(self) -> Cause | None:
        """Tokens whose place in their call is their position are right, and the others are not."""
        if self.found.kind != "output":
            return None
        calls, way = self.arrangement.calls, self.arrangement.way
        place = self.arrangement.by_token(np.indices(call.tokens.shape)[1] for call in calls)
        if not self.is_in_pieces:
            if not self.wrong[place == self.positions].any() and self.wrong.any():
                if way == "left_padded":
                    return (
                        "padding_counted",
                        "the amount of padding matters, as if it took positions",
                    )
                if way == "packed" and self.wrong[place != self.positions].mean() > 0.5:
                    return "positions_not_restarted", "positions do not restart with each sequence"
            return None
        starts = np.flatnonzero(np.diff(self.piece, prepend=-1) | (self.positions == 0))
        start = starts[np.searchsorted(starts, np.arange(len(place)), "right") - 1]
        is_displaced = self.positions[start] > 0
        if not is_displaced.any() or self.wrong[is_displaced].mean() < 0.6:
            return None
        first_place = place[np.cumsum([0, *self.arrangement.lens])[self.sequences]]
        is_blind = True
        for local in (place, np.abs(place - first_place)):
            is_same, is_unmoved = self._alone_at(local)
            if is_same:
                break
            is_blind &= is_unmoved
        else:
            module = self.baseline.bench.subject.model.get_submodule(self.module)
            if not (is_blind and _USES_POSITIONS.search(self.module + type(module).__name__)):
                return None
        unit = "rank" if way == "sharded" else "piece"
        return (
            "positions_local",
            f"positions are local to the {unit}, and not those in the sequence",
        )

    def _alone_at(self, positions: Array) -> tuple[bool, bool]:
        """Whether a sequence alone, at these positions, is as wrong; and whether it is right."""
        lens, key = self.arrangement.lens, (self.found.place, False)
        calls = [
            dataclasses.replace(call, positions=positions[call.tokens])
            for call in alone(lens, range(len(lens))).calls
        ]
        seen = self.baseline.run(Arrangement("alone", lens, [calls]), Job(False))
        limits = self.baseline.limit(key)
        apart = np.linalg.norm(seen.sketches[key] - self.trial.seen.sketches[key], axis=1)
        return bool((apart <= 2 * limits)[:PADDING].all()), ratios_of(
            seen.errors[key], limits
        ).max() <= 1

    def precision(self) -> Cause | None:
        bench = self.baseline.bench
        is_close = self.found.ratios.max() < 8 or self.found.limit == 0
        if bench.subject.dtype.itemsize > 2 or len(self.arrangement.ranks) > 1 or not is_close:
            return None
        subject = copy.deepcopy(bench.subject)
        subject.dtype = next(subject.model.float().parameters()).dtype
        wide = Bench(subject, bench.request, bench.group, bench.beat)
        lens, wants_loss = self.arrangement.lens, self.baseline.recording.wants_loss
        if Trial(
            Baseline(wide, lens, wants_loss, self.trial.job.gradients), self.arrangement
        ).judge():
            return None
        return "precision", "a value is held in 16 bits on the way: in fp32 this way passes"


def cause_of(trial: Trial, found: Finding, module: str) -> Cause | None:
    tests = _Experiments(trial, found, module)
    if trial.arrangement.way == "batched":
        return None
    experiments: list[Callable[[], Cause | None]] = [
        tests.leak,
        tests.scale,
        tests.reach,
        tests.positions_shifted,
        tests.precision,
    ]
    return next(filter(None, (experiment() for experiment in experiments)), None)
