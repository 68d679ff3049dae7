"""Judges one arrangement against the baseline."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..core.arrays import Array
from ..core.errors import Unsupported
from .arrangements import CACHED_WAYS, PADDING, Arrangement
from .bench import FINEST_ROUNDING, MARGIN, Baseline
from .records import LOSS, NOT_JUDGED, Job, Key, Observation
from .sites import RESULT, Place

Kind = Literal["influence", "output", "stray gradient", "gradient", "total"]
"""An influence is a change in a token's output when only other tokens change. A stray gradient
is one that reaches those other tokens. A total is the loss, or a weight's gradient."""

Measures = Mapping[Place, tuple[Array, Array]]
"""For each site, each token's error and its limit."""

# No power of 2, so that what is left of a cancellation is rounded anew.
_OTHER_GAIN = 1.37

# At equal shapes no near tie is tipped, so an influence needs few.
_SHAKES = {"influence": 3, "output": 13, "gradient": 13, "total": 13}


@dataclass(frozen=True)
class Finding:
    kind: Kind
    place: Place
    ratios: Array
    """Error over limit by token, or one for a total."""
    token: int | None
    """The first that is wrong."""
    error: float
    limit: float

    @property
    def is_leak(self) -> bool:
        return self.kind in ("influence", "stray gradient")

    @property
    def key(self) -> Key:
        return self.place, self.kind in ("gradient", "stray gradient")


def ratios_of(errors: Array, limits: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(errors > 0, errors / limits, errors)


def is_wrong(measures: Measures, place: Place) -> bool:
    return place in measures and bool((measures[place][0] > measures[place][1]).any())


class Trial:
    def __init__(
        self, baseline: Baseline, arrangement: Arrangement, released: frozenset[Place] = frozenset()
    ) -> None:
        self.baseline, self.arrangement = baseline, arrangement
        self.anatomy = baseline.bench.anatomy
        has_gradients = baseline.gradients and arrangement.way not in (*CACHED_WAYS, "batched")
        self.job = Job(has_gradients, in_place=arrangement.way in CACHED_WAYS)
        self.unread: set[Place] = set()
        """Anchors that differ here, with no effect on what follows."""
        self._release(released)

    def _release(self, places: Iterable[Place]) -> None:
        """Runs the arrangement, with these anchors left alone too."""
        self.job = dataclasses.replace(self.job, released=self.job.released.union(places))
        self.seen = self.baseline.run(self.arrangement, self.job)
        self._probes: list[tuple[Array, Observation]] | None = None
        self._moves: list[dict[Place, Array]] | None = None
        # An anchor that is put right and not judged would erase a fault before it.
        if self.seen.miscounted:
            self._release(self.seen.miscounted)

    def judge(self) -> Finding | None:
        """The first thing that is wrong, in the order of the forward pass."""
        if self.first("output") and self._release_repaired(self.seen):
            return self.judge()
        found = self.settled(["influence", "output", "stray gradient"])
        # A few tokens that a module gets sorted may have been in order until the others changed.
        if found and found.kind == "influence" and self._is_right(found):
            for changed, seen in self._probed():
                if self._release_repaired(seen, changed):
                    return self.judge()
        if found and found.kind == "stray gradient" and not self._is_linear(found):
            found = self.settled(["influence", "output"])
        found = found or self.settled(["gradient"]) or self.settled(["total"])
        # Randomness looks like an influence, and passes for noise, under which a fault can hide.
        if found.kind == "influence" if found else not self.baseline.bench.first_runs.repeats:
            for place in self.baseline.random_places():
                if not found or place == found.place:
                    raise Unsupported(
                        f"it is random, or keeps a state: {place.module or 'the result'} differs "
                        "between two runs of a sequence alone"
                    )
        return found

    def first(self, kind: Kind) -> Finding | None:
        measures = self.measures(kind)
        for place in measures if kind == "total" else self.anatomy.sites:
            if is_wrong(measures, place) and (
                kind == "total" or self.anatomy.sites[place].is_anchor
            ):
                errors, limits = measures[place]
                at = int(np.argmax(errors > limits))
                token = None if kind == "total" else at if at < len(errors) - 1 else PADDING
                ratios = ratios_of(errors, limits)
                return Finding(kind, place, ratios, token, float(errors[at]), float(limits[at]))
        return None

    def measures(self, kind: Kind) -> Measures:
        if kind == "total":
            return self._totals()
        if kind in ("output", "gradient"):
            return self._values(self.seen, kind == "gradient")
        merged: dict[Place, tuple[Array, Array]] = {}
        for own in self._leaks(kind):
            for place, (errors, limits) in own.items():
                merged[place] = np.maximum(errors, merged.get(place, own[place])[0]), limits
        return merged

    def _leaks(self, kind: Kind) -> list[Measures]:
        if kind == "stray gradient":
            return [self.strays(seen, changed) for changed, seen in self._probed()]
        if self._moves is None:
            self._moves = [self._moved(seen) for _, seen in self._probed()]
        return [self._with_limits(moves) for moves in self._moves]

    def probe(self, changed: Array, gradients: bool, gain: float = 1) -> Observation:
        """The same shapes, with other inputs for some tokens."""
        job = dataclasses.replace(self.job, gradients=gradients, changed=changed, gain=gain)
        return self.baseline.run(self.arrangement, job)

    def influence(self, probed: Observation) -> Measures:
        return self._with_limits(self._moved(probed))

    def _moved(self, probed: Observation) -> dict[Place, Array]:
        moves = {}
        for key, errors in probed.errors.items():
            if not key[1] and key in self.seen.errors:
                with np.errstate(all="ignore"):
                    moved = np.linalg.norm(probed.sketches[key] - self.seen.sketches[key], axis=1)
                is_judged = (errors >= 0) & np.isfinite(self.seen.errors[key])
                moves[key[0]] = np.where(is_judged, np.nan_to_num(moved, nan=np.inf), NOT_JUDGED)
        return moves

    def _with_limits(self, moves: Mapping[Place, Array]) -> Measures:
        """At equal shapes nothing is rounded anew, unless experts get other numbers of rows."""
        limit = self.baseline.limit
        return {place: (moved, limit((place, False)) / MARGIN) for place, moved in moves.items()}

    def strays(self, probed: Observation, changed: Array) -> Measures:
        """These are exactly 0 in any precision, but for a reset by a steep decay."""
        return {
            key[0]: (
                np.where(changed, errors, NOT_JUDGED),
                np.full_like(errors, FINEST_ROUNDING * self.baseline.sizes[key].max()),
            )
            for key, errors in probed.errors.items()
            if key[1] and self.baseline.sizes[key].any()
        }

    def has_evidence(self) -> bool:
        """Whether each token's result was compared, and zeros in its place would have failed."""
        if self.baseline.recording.wants_loss:
            total, limit = self.baseline.totals()[LOSS]
            return bool(abs(total[0]) > limit)
        key = RESULT, False
        if key not in self.seen.errors or (self.seen.errors[key][:PADDING] < 0).any():
            raise Unsupported("it returns no row for some of the tokens")
        return bool((self.baseline.sizes[key] > self.baseline.limit(key)).any())

    def _values(self, seen: Observation, of_gradients: bool) -> Measures:
        is_exact = self.arrangement.way == "batched"
        return {
            key[0]: (errors, np.zeros_like(errors) if is_exact else self.baseline.limit(key))
            for key, errors in seen.errors.items()
            if key[1] == of_gradients
        }

    def _totals(self) -> Measures:
        measures = {}
        for name, (expected, limit) in self.baseline.totals().items():
            if (self.job.gradients or name == LOSS) and np.isfinite(expected).all():
                error = np.linalg.norm(self.seen.totals.get(name, 0) - expected)
                measures[Place(name, 0)] = np.nan_to_num([error], nan=np.inf), np.array([limit])
        return measures

    def _probed(self) -> list[tuple[Array, Observation]]:
        """Padding changes in each probe. In a pack, so does every other sequence."""
        if self._probes is None:
            arrangement, parity = self.arrangement, self.baseline.sequence_of_token % 2
            masks = [parity < 0] if arrangement.has_padding else []
            if any(call.kind == "pack" and len(call.lengths) > 1 for call in arrangement.calls):
                masks = [parity == 0, parity == 1]
            if arrangement.way in ("accumulated", "batched"):
                masks = []
            changes = [np.append(mask, True) for mask in masks]
            self._probes = [(each, self.probe(each, self.job.gradients)) for each in changes]
        return self._probes

    def _earliest(self, kinds: list[Kind]) -> Finding | None:
        def turn(found: Finding) -> int:
            # A gradient is spoilt by the code that comes after its site, in the same caller.
            is_forward = found.kind in ("influence", "output")
            place = found.place if is_forward else self.anatomy.caller(found.place)
            return self.anatomy.order.get(place, len(self.anatomy.order))

        return min(filter(None, map(self.first, kinds)), key=turn, default=None)

    def settled(self, kinds: list[Kind]) -> Finding | None:
        """A finding stands once its sequence has had all its shakes."""
        baseline, is_exact = self.baseline, self.arrangement.way == "batched"
        while (found := self._earliest(kinds)) and found.kind in _SHAKES and not is_exact:
            own = baseline.sequences
            if found.token is not None:
                own = [int(baseline.sequence_of_token[found.token])]
            due = [i for i in own if baseline.shakes[i] < _SHAKES[found.kind]]
            if not due:
                break
            baseline.shake(due)
        return found

    def _is_right(self, found: Finding) -> bool:
        """Whether its site is, as long as no token changes."""
        return not is_wrong(self.measures("output"), found.place)

    def _is_linear(self, found: Finding) -> bool:
        """A leak grows with the gradient that causes it. What is left of `a - a` does not."""
        key, wrong = (found.place, True), found.ratios > 1
        for changed, seen in self._probed():
            if is_wrong(self.strays(seen, changed), found.place):
                usual = seen.sketches[key][wrong & changed]
                other = self.probe(changed, True, _OTHER_GAIN).sketches[key][wrong & changed]
                if not np.linalg.norm(other / _OTHER_GAIN - usual) > np.linalg.norm(usual) / 4:
                    return True
        return False

    def _release_repaired(self, usual: Observation, changed: Array | None = None) -> bool:
        """Stops judging modules whose outputs differ by design. Returns whether there were any.

        Such a module gets its tokens in another order, or its caller corrects it afterwards. Then
        putting it right spoils a later site, or nothing reads the values that differ. With a real
        fault, putting it right is what heals the later sites, though a small gain may hide that.
        """
        strict = self._values(usual, False)
        limits = {place: limit for place, (_, limit) in strict.items()}
        job = dataclasses.replace(self.job, gradients=False, limits=limits, changed=changed)
        seen = self.baseline.run(self.arrangement, job)
        lenient, order = self._values(seen, False), self.anatomy.order
        wrong, spoilt = (
            {place: np.greater(*measures[place]) for place in lenient if place in strict}
            for measures in (lenient, strict)
        )

        # Most tokens decide, since a few may be near a tie, or near a limit that is not settled.
        def up_to_healing(place: Place) -> list[Place]:
            """The sites after it that are right, up to the first of its callers that is."""
            right = [p for p in wrong if wrong[p][wrong[place]].mean() < 0.5]
            judged = [p for p in right if (lenient[p][0][wrong[place]] >= 0).mean() > 0.5]
            healed = next((p for p in self.anatomy.ancestors(place) if p in judged), place)
            return [p for p in right if order[place] < order[p] <= order[healed]]

        def spoils(place: Place) -> bool:
            # Past the next site that differs, it may be that one which spoils them.
            differing = (p for p in wrong if wrong[p][wrong[place]].mean() >= 0.5)
            end = min((order[p] for p in differing if order[p] > order[place]), default=len(order))
            counts = ((spoilt[p] & ~wrong[p]).sum() for p in later[place] if order[p] < end)
            return bool(4 * max(counts, default=0) > wrong[place].sum())

        def is_unread(place: Place, other: Observation) -> bool:
            moved = (seen.sketches[p, False] != other.sketches[p, False] for p in later[place])
            return all(each[wrong[place]].any(axis=1).mean() < 0.5 for each in moved)

        def moves_others(place: Place, other: Observation) -> bool:
            """As a first token's key does, which that token itself does not need."""
            apart = {p: seen.sketches[p, False] - other.sketches[p, False] for p in later[place]}
            counts = ((np.linalg.norm(apart[p], axis=1) > limits[p]).sum() for p in apart)
            return bool(2 * max(counts) >= wrong[place].sum())

        later = {p: sites for p in wrong if wrong[p].any() and (sites := up_to_healing(p))}
        repaired = set(filter(spoils, later))
        if unread := {place for place in later.keys() - repaired if is_unread(place, usual)}:
            job = dataclasses.replace(job, stretched=frozenset(unread))
            stretched = self.baseline.run(self.arrangement, job)
            # What overflows becomes NaN under a mask that multiplies.
            if any(np.isinf(errors).any() for errors in stretched.errors.values()):
                job = dataclasses.replace(job, stretch=16)
                stretched = self.baseline.run(self.arrangement, job)
            unread = {p for p in unread if is_unread(p, stretched)}
            unread -= {p for p in unread if moves_others(p, stretched)}
            self.unread |= unread
        if repaired or unread:
            self._release(repaired | unread)
        return bool(repaired or unread)
