"""Why a way fails. Each cause is an experiment on the model, and is given only if it fits."""

import contextlib
import dataclasses
import re
from collections.abc import Callable

import numpy as np

from ..core.arrays import Array
from .arrangements import CACHED_WAYS, PADDING, Arrangement, alone, position_of_token
from .bench import Baseline, Bench
from .records import LOSS, Job, sketch
from .trial import Finding, Trial, is_wrong, ratios_of

Cause = tuple[str, str]
"""A stable name, and a sentence."""

_ENCODES_POSITIONS = re.compile("rope|rotary|pos|embed", re.IGNORECASE)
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
        # For each token, the position at which its run of neighbours in one call begins.
        is_start = (np.diff(self.piece, prepend=-1) != 0) | (self.positions == 0)
        self.piece_start = self.positions[is_start][np.cumsum(is_start) - 1]

    def leak(self) -> Cause | None:
        trial, found = self.trial, self.found
        sums_padding = self.baseline.bench.subject.returns_shares and self.arrangement.has_padding
        if found.place.module == LOSS and sums_padding:  # Each real token's share was right.
            return "padding_leaks", "padding has a share of the loss"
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
            key = found.key
            expected = sketch(self.baseline.recording.rows(key)).numpy()[:-1][self.wrong]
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
        parts = self.piece * len(self.arrangement.lens) + self.sequences
        pieces = parts[self.wrong] if found.kind != "total" else np.zeros(1)
        is_by_piece = all(np.ptp(factors[pieces == p]) < 0.1 * factors.max() for p in set(pieces))
        if is_by_piece and (found.kind != "total" or found.place.module == LOSS):
            return "mean_of_means", "a mean of means: each part is divided by a count of its own"
        return None

    def reach(self) -> Cause | None:
        """Which of its own sequence's tokens a wrong token depends on, here and when alone."""
        if self.found.kind != "output":
            return None
        first, worst = int(np.argmax(self.wrong)), int(np.argmax(self.found.ratios[:-1]))
        others = self.sequences != self.sequences[first]
        if self.arrangement.way in CACHED_WAYS and self._depends([first], others)[0]:
            return "boundaries_ignored", "a state outlives its sequence, and reaches the next one"
        own = self.sequences == self.sequences[worst]
        is_late = 2 * self.positions >= own.sum()
        here, when_alone = self._depends(own & ~is_late, own & is_late)
        if here and not when_alone:
            return "sees_later_tokens", "a token sees later tokens, which it does not when alone"
        if when_alone and not here and self.arrangement.way in CACHED_WAYS:
            return "not_causal", "in a full pass a token sees later tokens, which no cache holds"
        if self.is_in_pieces and (self._is_cut_off(0) or self._is_cut_off(_SHORT_REACH)):
            return "state_lost", "the state is lost between pieces: earlier tokens do not arrive"
        return None

    def _is_cut_off(self, reach: int) -> bool:
        """From its earlier pieces, but for `reach` tokens, which a convolution may still bring."""
        ratios = np.where(self.piece_start > 1.5 * reach, self.found.ratios[:-1], 0)
        token = int(np.argmax(ratios))
        earlier = self.positions < self.piece_start[token] - reach
        own = self.sequences == self.sequences[token]
        elsewhere = own & earlier & (self.piece != self.piece[token])
        return ratios[token] > 1 and self._depends([token], elsewhere) == (False, True)

    def _depends(self, tokens: Array | list[int], others: Array) -> tuple[bool, bool]:
        if not others.any():
            return False, False
        changed, place = np.append(others, False), self.found.place
        own, arrangement = np.unique(self.sequences[tokens]), self.arrangement
        if arrangement.way in CACHED_WAYS:  # To save time, only the pieces that can matter run.
            involved = np.isin(self.sequences, [*own, *self.sequences[others]])
            calls = arrangement.calls[: self.piece[tokens].max() + 1]
            calls = [call for call in calls if involved[call.tokens].any()]
            arrangement = dataclasses.replace(arrangement, ranks=[calls])
        job = dataclasses.replace(self.trial.job, gradients=False, changed=changed)
        moved, limits = self.trial.influence(self.baseline.run(arrangement, job))[place]
        apart = alone(arrangement.lens, own.tolist())
        errors = self.baseline.run(apart, Job(False, changed)).errors[place, False]
        here, when_alone = (moved > limits)[:-1][tokens], (errors > limits)[:-1][tokens]
        return bool(here.any()), bool(when_alone.any())

    def positions_shifted(self) -> Cause | None:
        """Tokens whose place in their call is their position are right, and the others are not."""
        if self.found.kind != "output":
            return None
        calls, way = self.arrangement.calls, self.arrangement.way
        place = self.arrangement.by_token(np.indices(call.tokens.shape)[1] for call in calls)
        if not self.is_in_pieces:
            if not self.wrong[place == self.positions].any() and self.wrong.any():
                if way == "left_padded":
                    return "padding_counted", "the amount of padding shifts the positions"
                if way == "packed" and self.wrong[place != self.positions].mean() > 0.5:
                    return "positions_not_restarted", "positions do not restart with each sequence"
            return None
        is_displaced = self.piece_start > 0
        module = self.baseline.bench.subject.model.get_submodule(self.module)
        name = self.module.rpartition(".")[2] + type(module).__name__
        unit = "rank" if way == "sharded" else "piece"
        cause = "positions_local", f"positions are local to the {unit}, not to the sequence"
        if not self.wrong[is_displaced].any():
            return None
        if _ENCODES_POSITIONS.search(name):
            return cause
        first_place = place[np.cumsum([0, *self.arrangement.lens])[self.sequences]]
        is_blind = True
        for local in (place, np.abs(place - first_place)):
            is_same, is_unmoved = self._alone_at(local)
            if is_same:
                return cause
            is_blind &= is_unmoved
        # An attention module that ignores the positions that it is given may count its own rows.
        is_everywhere = self.wrong[is_displaced].mean() > 0.6
        return cause if is_blind and is_everywhere and "att" in name.lower() else None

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
        is_unmoved = ratios_of(seen.errors[key], limits).max() <= 1
        return bool((apart <= 2 * limits)[:PADDING].all()), is_unmoved

    def precision(self) -> Cause | None:
        bench, gradients = self.baseline.bench, self.trial.job.gradients
        is_close = self.found.ratios.max() < 8
        if bench.subject.dtype.itemsize > 2 or len(self.arrangement.ranks) > 1 or not is_close:
            return None
        lens, wants_loss = self.arrangement.lens, self.baseline.recording.wants_loss
        # Some kernels take no fp32, and then the experiment says nothing.
        with contextlib.suppress(Exception), bench.subject.in_fp32():
            wide = Bench(bench.subject, bench.request, bench.group, bench.beat)
            wide.rounding = bench.rounding / 4  # Its tables, such as decays, stay rounded.
            if not Trial(Baseline(wide, lens, wants_loss, gradients), self.arrangement).judge():
                return "precision", "a value is held in 16 bits on the way: in fp32 this way passes"
        return None


def cause_of(trial: Trial, found: Finding, module: str) -> Cause | None:
    tests = _Experiments(trial, found, module)
    if trial.arrangement.way == "batched":
        return None
    if not np.isfinite(found.error):
        return None if found.is_leak and trial.baseline.has_nan(found.key) else tests.leak()
    experiments: list[Callable[[], Cause | None]] = [
        tests.leak,
        tests.precision,
        tests.scale,
        tests.reach,
        tests.positions_shifted,
    ]
    return next(filter(None, (experiment() for experiment in experiments)), None)
