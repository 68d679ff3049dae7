"""A model that is ready to be examined, and its baseline: each sequence alone, with its noise."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import torch

from ..core.arrays import Array
from ..core.errors import InvalidInput, Unsupported, WrongResult, describe_exception
from . import running
from .arrangements import Arrangement, alone, default_lens, sequence_of_token
from .request import Request
from .running import Comparer, Data, Job, Key, Observation, Recorder, Recording
from .sites import RESULT, Anatomy, Place, Sighting
from .subject import Step, Subject

MARGIN = 3
"""The limit, as a multiple of the noise."""

FINEST_ROUNDING = 2.0**-15
"""Stands for one rounding in fp32, where sums in another order differ by many."""

_WIDE_SHAKE = 3
_TF32_ROUNDING = 2.0**-11


class Ranks(Protocol):
    def run(self, arrangement: Arrangement, recording: Recording, job: Job) -> Observation: ...


class Bench:
    def __init__(
        self, subject: Subject, request: Request, group: Any, beat: Callable[[], None]
    ) -> None:
        self.subject, self.request, self.group, self.beat = subject, request, group, beat
        self.ranks: Ranks | None = None
        self.warnings: list[str] = []
        self.lens = request.lens or default_lens(
            subject.seams.values(), subject.longest, request.seed
        )
        if max(self.lens) > subject.longest:
            raise InvalidInput(f"the model takes at most {subject.longest} tokens in a sequence")
        self._baseline: Baseline | None = None
        self.has_gradients = False
        self.anatomy = self._dissect()
        coarsest = max(
            torch.finfo(dtype).eps / 2 for dtype in self.anatomy.dtypes if dtype.itemsize > 1
        )
        # On a GPU, convolutions and Triton's products round fp32 to TF32 by default.
        finest = FINEST_ROUNDING if subject.device.type == "cpu" else _TF32_ROUNDING
        self.rounding: float = max(coarsest, finest)

    def baseline(self, lens: tuple[int, ...], wants_loss: bool) -> "Baseline":
        """Only the last one is kept, as it holds a run's activations."""
        last = self._baseline and self._baseline.recording
        if not last or (last.lens, last.wants_loss) != (lens, wants_loss):
            self._baseline = last = None
            self._baseline = Baseline(self, lens, wants_loss, self.has_gradients)
        assert self._baseline
        return self._baseline

    def _dissect(self) -> Anatomy:
        # A length of 1 could not be told from a batch axis.
        lens = sorted({length for length in self.lens if length > 4})[:2]
        lens = lens if len(lens) == 2 else [shortest := min(lens, default=5), 2 * shortest]
        if lens[1] > self.subject.longest:
            lens[1] = lens[0] - 1
        errors = []
        while True:
            try:
                first, output = self._sight(lens[0])
                break
            except Exception as error:
                errors.append(error)
                if not self.subject.adapt():
                    why = (
                        str(error)
                        if isinstance(error, WrongResult)
                        else describe_exception(errors[0])
                    )
                    raise InvalidInput(f"the model fails on one sequence alone: {why}") from error
        if self.subject.model.training and not torch.equal(output, self._sight(lens[0])[1]):
            self.warnings.append("it is random in training mode, so it was checked in eval mode")
            self.subject.model.eval()
            first, output = self._sight(lens[0])
        try:
            if output.requires_grad:
                output.backward(torch.ones_like(output))
                self.has_gradients = True
        except Exception as error:
            self.warnings.append(f"its backward pass raises {describe_exception(error)}")
        self.subject.model.zero_grad()
        return Anatomy(self.subject.model, [first, self._sight(lens[1])[0]])

    def _sight(self, length: int) -> tuple[Sighting, torch.Tensor]:
        lens, sighting = (length,), Sighting()
        call = alone(lens, [0]).calls[0]
        inputs = Data(self.subject, lens, self.request.seed).inputs(call.tokens)
        step = Step(lens, "alone", self.group, self.request.partitions[0], wants_loss=False)
        with sighting.on(self.subject.model, True, self.beat):
            return sighting, running.forward(self.subject, sighting, call, inputs, step)[0]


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
        sizes = running.read([_lengths(rows) for rows in self.recording.rows.values()])
        self.sizes = dict(zip(self.recording.rows, sizes, strict=True))
        if (
            result := self.recording.rows.get((RESULT, False))
        ) is not None and result.isnan().any():
            raise WrongResult("it gives NaN for a sequence alone")

        gradient_sizes = [np.median(sizes) for key, sizes in self.sizes.items() if key[1]]
        self._usual_gradient = float(np.median(gradient_sizes or [0]))
        self.shakes = dict.fromkeys(self.sequences, 0)
        self._noise = {key: np.zeros_like(sizes) for key, sizes in self.sizes.items()}
        self._total_noise: dict[int, dict[str, float]] = {i: {} for i in self.sequences}
        self.shake(self.sequences)
        self._floor = {
            key: np.maximum(np.median(noise[:-1]), bench.rounding * self.sizes[key])
            for key, noise in self._noise.items()
        }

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
            raise WrongResult(f"{what} raises {describe_exception(error)}") from error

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
            moved = np.nan_to_num(errors, posinf=0)
            # What is left of a cancellation, as in a saturated softmax's gradient, is rounded anew
            # by any shake, and does not grow with its strength.
            is_residue = key[1] & (moved > 16 * strength * self.bench.rounding * self.sizes[key])
            moved = np.where(is_residue, moved, moved / strength)
            self._noise[key] = np.maximum(self._noise[key], moved)
        noise = self._total_noise[sequence]
        for name, total in seen.totals.items():
            moved = np.linalg.norm(total - self._totals[sequence].get(name, 0)) / strength
            noise[name] = max(noise.get(name, 0), float(moved))

    def is_random(self, place: Place) -> bool:
        key = place, False
        errors = self.run(alone(self.lens, self.sequences), Job(False)).errors[key]
        return bool((errors > MARGIN * self.bench.rounding * self.sizes[key]).any())

    def limit(self, key: Key) -> Array:
        """For each token, how long its difference from the baseline may be."""
        limits, sizes = MARGIN * np.maximum(self._noise[key], self._floor[key]), self.sizes[key]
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
        names = [running.LOSS] if self.recording.wants_loss else []
        for name in names + [name for name, weight in weights if weight.requires_grad]:
            parts = [totals[name] for totals in self._totals.values() if name in totals]
            noise = np.linalg.norm([noise.get(name, 0) for noise in self._total_noise.values()])
            floor = self.bench.rounding * sum(float(np.linalg.norm(part)) for part in parts)
            sums[name] = np.sum(parts or [np.zeros(1)], axis=0), MARGIN * max(float(noise), floor)
        sizes = {name: float(np.linalg.norm(total)) for name, (total, _) in sums.items()}
        loose = self.bench.rounding * float(np.median([n for n in sizes.values() if n > 0] or [0]))
        for name, (total, limit) in sums.items():
            if limit >= sizes[name] and name != running.LOSS:  # As in `limit`.
                sums[name] = total, max(limit, loose)
        return sums


def _lengths(rows: torch.Tensor) -> torch.Tensor:
    """Logits that are masked out, by -inf or by the lowest number, do not count."""
    values = rows.float()
    return values.where(values.abs() < 1e18, 0).norm(dim=1)
