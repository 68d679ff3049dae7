"""A model that is ready to be examined, and its baseline: each sequence alone, with its noise."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
import torch

from ..core.arrays import Array
from ..core.errors import InvalidInput, Unsupported, WrongResult, describe_exception
from . import running
from .arrangements import Arrangement, alone, default_lens, sequence_of_token
from .first_runs import FirstRuns
from .records import LOSS, Job, Key, Observation, Recording
from .request import Request
from .running import Data
from .sites import RESULT, Place
from .subject import Step, Subject
from .taps import Comparer, Recorder

MARGIN = 3
"""The limit, as a multiple of the noise."""

FINEST_ROUNDING = 2.0**-15
"""Stands for one rounding in fp32, where sums in another order differ by many."""

_ROUNDING_OF_A_TERM = 2.0**-28
"""A gradient that sums over a vocabulary in fp32 loses small terms, in some orders of summation."""

_WIDE_SHAKE = 3
_NOTABLE_BYTES = 2**28
_TF32_ROUNDING = 2.0**-11


class Ranks(Protocol):
    def run(self, arrangement: Arrangement, recording: Recording, job: Job) -> Observation: ...


class Bench:
    def __init__(
        self, subject: Subject, request: Request, group: Any, beat: Callable[[], None]
    ) -> None:
        self.subject, self.request, self.group, self.beat = subject, request, group, beat
        self.ranks: Ranks | None = None
        self.lens = request.lens or default_lens(
            subject.seams.values(), subject.longest, request.seed
        )
        if max(self.lens) > subject.longest:
            raise InvalidInput(f"the model takes at most {subject.longest} tokens in a sequence")
        self._baselines: dict[tuple[Any, ...], Baseline] = {}
        self.first_runs = first = FirstRuns(subject, request, self.lens, group, beat)
        self.anatomy, self.warnings = first.anatomy, first.warnings
        self._eval_runs = None if subject.is_training else first
        types = [torch.finfo(dtype) for dtype in first.dtypes if dtype.itemsize > 1]
        coarsest = max(types, key=lambda each: each.eps)
        if coarsest.bits == 16 and subject.dtype.itemsize > 2:
            self.warn(f"it computes in {coarsest.dtype} in places, so it has that type's limits")
        # On a GPU, convolutions and Triton's products round fp32 to TF32 by default.
        finest = FINEST_ROUNDING if subject.device.type == "cpu" else _TF32_ROUNDING
        self.rounding: float = max(coarsest.eps / 2, finest)

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """There a model may call other modules, and return something else."""
        subject, usual = self.subject, self.first_runs
        with subject.in_eval_mode():
            try:
                first = self._eval_runs = self._eval_runs or FirstRuns(
                    subject, self.request, self.lens, self.group, self.beat
                )
            except InvalidInput as error:
                raise WrongResult(f"in eval mode, {error}") from error
            self.first_runs, self.anatomy = first, first.anatomy
            try:
                yield
            finally:
                self.first_runs, self.anatomy = usual, usual.anatomy

    def baseline(self, lens: tuple[int, ...], wants_loss: bool, way: str) -> "Baseline":
        """Only the last one is kept, as its file holds a run's activations."""
        # With gradients, many modules choose another kernel, which `batched` would show.
        gradients = self.first_runs.has_gradients and way != "batched"
        key = lens, wants_loss, self.subject.is_training, gradients
        if key not in self._baselines:
            self._baselines.clear()
            self._baselines[key] = Baseline(self, lens, wants_loss, gradients)
        return self._baselines[key]

    def warn(self, warning: str) -> None:
        self.warnings += [warning] * (warning not in self.warnings)


class Baseline:
    """Noise is how far a site moves when each anchor before it is shaken by one rounding.

    A route or a selection that is nearly a tie jumps when it is shaken often enough. So a token
    that looks wrong gets more and harder shakes, and counts only if none moves it as far. In 16
    bits it also gets a run in fp32, which shows the roundings between one anchor and the next.
    """

    def __init__(
        self,
        bench: Bench,
        lens: tuple[int, ...],
        wants_loss: bool,
        gradients: bool,
        detailed: bool = False,
    ) -> None:
        self.bench, self.lens, self.gradients = bench, lens, gradients
        self.recording = Recording(bench.anatomy, lens, detailed, wants_loss)
        self.data = Data(bench.subject, lens, bench.request.seed)
        self.sequence_of_token = sequence_of_token(lens)
        # With its loss, a sequence of one token has nothing to predict.
        self.sequences = [i for i, length in enumerate(lens) if length > wants_loss]
        recorder = Recorder(self.recording, Job(gradients), bench.subject.device)
        self._totals = {i: self._record(recorder, i) for i in self.sequences}
        self.sizes = {key: _lengths(self.recording.rows(key)) for key in self.recording.known}
        if not wants_loss and self.has_nan((RESULT, False)):
            raise WrongResult("it gives NaN for a sequence alone")
        if self.recording.tables.bytes_in_memory() > _NOTABLE_BYTES:
            bench.warn("its activations were kept in memory; set TMPDIR to a disk that has room")

        gradient_sizes = [np.median(sizes) for key, sizes in self.sizes.items() if key[1]]
        self._usual_gradient = float(np.median(gradient_sizes or [0]))
        self.shakes = dict.fromkeys(self.sequences, 0)
        self._noise = {key: np.zeros_like(sizes) for key, sizes in self.sizes.items()}
        self._total_noise: dict[int, dict[str, float]] = {i: {} for i in self.sequences}
        self.shake(self.sequences)
        anchors = [(place, site) for place, site in bench.anatomy.sites.items() if site.is_anchor]
        terms = {(p, True): site.width for (p, _), (_, site) in itertools.pairwise(anchors)}
        for key, noise in self._noise.items():
            rounding = max(bench.rounding, _ROUNDING_OF_A_TERM * terms.get(key, 0))
            floor = np.maximum(np.median(noise[:-1]), rounding * self.sizes[key])
            np.maximum(noise, floor, out=noise)

    def run(self, arrangement: Arrangement, job: Job) -> Observation:
        if len(arrangement.ranks) > 1:
            assert self.bench.ranks
            return self.bench.ranks.run(arrangement, self.recording, job)
        return self._run(Comparer(self.recording, job, self.bench.subject.device), arrangement)

    def _record(self, recorder: Recorder, sequence: int) -> dict[str, Array]:
        try:
            return self._run(recorder, alone(self.lens, [sequence])).totals
        except (Unsupported, WrongResult):
            raise
        except Exception as error:
            what = f"a sequence alone, of length {self.lens[sequence]},"
            hint = "if the model need not take that length, choose others with `lens`"
            raise WrongResult(f"{what} raises {describe_exception(error)}; {hint}") from error

    def _run(self, tap: Recorder | Comparer, arrangement: Arrangement) -> Observation:
        bench, wants_loss = self.bench, self.recording.wants_loss
        step = Step(
            self.lens, arrangement.way, bench.group, bench.request.partitions[0], wants_loss
        )
        return running.run(bench.subject, tap, arrangement.calls, self.data, step, bench.beat)

    def shake(self, sequences: Iterable[int]) -> None:
        for i in sequences:
            count = self.shakes[i]
            self.shakes[i] += 1
            # After the first come pairs with opposite signs, one of which tips a near tie.
            strength = min(1 + (count + 1) // 4, MARGIN - 0.5)
            share = self.bench.rounding * strength * (-1) ** count
            job = Job(self.gradients, shake=share, shake_seed=(count + 1) // 2)
            self._add_noise(i, job, strength)
            if count == _WIDE_SHAKE and self.bench.subject.dtype.itemsize == 2:
                # Some kernels take no fp32, and some models do not fit in it. The limit then stays.
                with contextlib.suppress(Exception), self.bench.subject.in_fp32():
                    self._add_noise(i, Job(self.gradients), 1)

    def _add_noise(self, sequence: int, job: Job, strength: float) -> None:
        seen = self.run(alone(self.lens, [sequence]), job)
        for key, errors in seen.errors.items():
            moved = np.where(errors < np.inf, errors, 0)
            # What is left of a cancellation, as in a saturated softmax's gradient, is rounded anew
            # by any shake, and does not grow with its strength.
            is_residue = key[1] & (moved > 16 * strength * self.bench.rounding * self.sizes[key])
            moved = np.where(is_residue, moved, moved / strength)
            self._noise[key] = np.maximum(self._noise[key], moved)
        noise = self._total_noise[sequence]
        for name, total in seen.totals.items():
            moved = np.linalg.norm(total - self._totals[sequence].get(name, 0)) / strength
            noise[name] = max(noise.get(name, 0), float(moved))

    def random_places(self) -> list[Place]:
        """Those that differ by more than rounding when the baseline merely runs again."""
        seen = self.run(alone(self.lens, self.sequences), Job(False))
        return [
            key[0]
            for key, errors in seen.errors.items()
            if (errors > MARGIN * self.bench.rounding * self.sizes[key]).any()
        ]

    def has_nan(self, key: Key) -> bool:
        return bool(self.recording.rows(key).isnan().any())

    def limit(self, key: Key) -> Array:
        """For each token, how long its difference from the baseline may be."""
        limits, sizes = MARGIN * self._noise[key], self.sizes[key]
        if not key[1]:
            return limits
        # A gradient with no right digit, as when it should be 0, is what rounding leaves of larger
        # terms. It has rare large values, so it need only be small beside the other gradients.
        scale = max(sizes.max(), self._usual_gradient)
        loose = np.maximum(MARGIN * limits, self.bench.rounding * scale)
        return np.where(limits >= sizes, loose, limits)

    def totals(self) -> dict[str, tuple[Array, float]]:
        """The loss and each weight's gradient over all the sequences, and their limits."""
        sums = {}
        weights = self.bench.subject.model.named_parameters() if self.gradients else ()
        names = [LOSS] if self.recording.wants_loss or self.bench.subject.returns_shares else []
        for name in names + [name for name, weight in weights if weight.requires_grad]:
            parts = [totals[name] for totals in self._totals.values() if name in totals]
            noise = np.linalg.norm([noise.get(name, 0) for noise in self._total_noise.values()])
            floor = self.bench.rounding * sum(float(np.linalg.norm(part)) for part in parts)
            sums[name] = np.sum(parts or [np.zeros(1)], axis=0), MARGIN * max(float(noise), floor)
        sizes = {name: float(np.linalg.norm(total)) for name, (total, _) in sums.items()}
        loose = self.bench.rounding * float(np.median([n for n in sizes.values() if n > 0] or [0]))
        for name, (total, limit) in sums.items():
            if limit >= sizes[name] and name != LOSS:  # As in `limit`.
                sums[name] = total, max(limit, loose)
        return sums


def _lengths(rows: torch.Tensor) -> Array:
    """Logits that are masked out, by -inf or by the lowest number, do not count."""
    values = rows.float()
    return values.where(values.abs() < 1e18, 0).norm(dim=1).numpy()
