"""One rank's run of an arrangement, in which every anchor is compared and then put right.

Since each module gets the baseline's inputs, and in the backward pass the baseline's gradients, an
error belongs to the code since the last anchor, and rounding does not pile up with depth.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ..core.arrays import Array
from .arrangements import CACHED_WAYS, PADDING, Call
from .sites import INPUT, RESULT, Anatomy, Hooks, Place
from .subject import Step, Subject

Key = tuple[Place, bool]
"""A site, and whether its gradient is meant."""

LOSS = "the loss"
NOT_JUDGED = -1.0
_SKETCH_COLUMNS = 16


def sketch(rows: torch.Tensor, columns: int = _SKETCH_COLUMNS) -> torch.Tensor:
    """A linear map of each row to a few numbers, which keeps its length roughly."""
    if rows.shape[1] <= columns:
        return rows.float()
    return rows.float() @ _projection(rows.shape[1], columns, rows.device)


def read(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Brings tensors of fp32 to the host in one copy."""
    if not tensors or all(tensor.is_cpu for tensor in tensors):
        return [tensor.numpy() for tensor in tensors]
    joined = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


@functools.cache
def _projection(features: int, columns: int, device: torch.device) -> torch.Tensor:
    values = np.random.default_rng(0).standard_normal((features, columns), np.float32)
    return torch.from_numpy(values / columns**0.5).to(device)


class Data:
    """A token's inputs depend on the seed, its sequence and its position alone."""

    def __init__(self, subject: Subject, lens: tuple[int, ...], seed: int) -> None:
        self._subject, self._seed = subject, seed
        drawn = [subject.draw(np.random.default_rng([seed, i]), n) for i, n in enumerate(lens)]
        drawn.append(subject.draw(np.random.default_rng([seed, 2**31]), 1))  # For padding.
        self._usual, self._other = map(np.concatenate, zip(*drawn, strict=True))
        self._cotangent: torch.Tensor | None = None

    def inputs(self, tokens: Array, changed: Array | None = None) -> torch.Tensor:
        values = self._usual[tokens]
        if changed is not None:
            values[changed[tokens]] = self._other[tokens[changed[tokens]]]
        return self._subject.tensor(values, self._subject.dtype if values.ndim == 3 else None)

    def cotangent(self, output: torch.Tensor) -> torch.Tensor:
        """The gradient of the result, by token."""
        if self._cotangent is None:
            shape = len(self._usual), output.shape[-1]
            values = torch.randn(shape, generator=torch.Generator().manual_seed(self._seed))
            values[PADDING] = 0
            self._cotangent = (values / shape[1] ** 0.5).to(output)
        return self._cotangent


@dataclass(frozen=True)
class Job:
    """How to run an arrangement."""

    gradients: bool
    changed: Array | None = None
    """Tokens that get other inputs. They are not put right, and their gradient must be 0."""
    gain: float = 1
    """Multiplies the gradient of the result."""
    share: float = 1
    """So does this, but the model is expected to undo it."""
    shake: float = 0
    """Each anchor's values move by this share, up or down at random, once they are put right."""
    shake_seed: int = 0
    released: frozenset[Place] = frozenset()
    """Anchors that are left alone."""
    limits: Mapping[Place, Array] | None = None
    """If given, values are put right only where they are within these."""


@dataclass
class Recording:
    """The baseline's rows at each site, and which of them are known."""

    anatomy: Anatomy
    lens: tuple[int, ...]
    detailed: bool
    """Whether sites that are no anchors are watched too."""
    wants_loss: bool
    rows: dict[Key, torch.Tensor] = field(default_factory=dict)
    known: dict[Key, Array] = field(default_factory=dict)


@dataclass
class Observation:
    errors: dict[Key, Array] = field(default_factory=dict)
    """The length of each token's difference from the baseline, or NOT_JUDGED."""
    sketches: dict[Key, Array] = field(default_factory=dict)
    """Of those differences."""
    totals: dict[str, Array] = field(default_factory=dict)
    """The loss, and a sketch of each weight's gradient."""

    def add(self, other: "Observation") -> None:
        """Takes in another rank's."""
        for key, errors in other.errors.items():
            self.errors[key] = np.maximum(self.errors.get(key, NOT_JUDGED), errors)
            self.sketches[key] = self.sketches.get(key, 0) + other.sketches[key]
        for name, total in other.totals.items():
            self.totals[name] = self.totals.get(name, 0) + total


class _Tap(Hooks):
    def __init__(self, recording: Recording, job: Job, device: torch.device) -> None:
        super().__init__()
        self.recording, self.job, self.device = recording, job, device
        self.size = sum(recording.lens) + 1
        # A module that is called more or less often here, as in a ring, plays another part.
        self.miscounted: set[str] = set()

    def start(self, call: Call) -> None:
        super().start(call)
        self.tokens = call.tokens.flatten() % self.size
        self.indices = torch.from_numpy(self.tokens).to(self.device)

    def turn(self) -> None:
        super().turn()
        usual = self.recording.anatomy.calls
        self.miscounted |= {name for name, count in self.calls.items() if count != usual.get(name)}

    def see(self, place: Place, tensor: torch.Tensor, has_indices: bool = False) -> torch.Tensor:
        site = self.recording.anatomy.sites.get(place)
        if site is None or not (site.is_anchor or self.recording.detailed):
            return tensor
        if place in self.job.released or site.rows(tensor, self.call) is None:
            return tensor

        def pass_through(tensor: torch.Tensor, is_gradient: bool) -> torch.Tensor:
            # A tensor of its own gets the gradient that comes back through this site alone.
            own = tensor.clone() if site.is_anchor else tensor.view_as(tensor)
            view = site.rows(own.detach(), self.call)
            assert view is not None
            right = self.visit((place, is_gradient), view.reshape(len(self.tokens), -1))
            if right is not None and site.is_anchor:
                view.copy_(right.view(view.shape))
            return own

        def on_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or (place.module in self.miscounted and place.call >= 0):
                return None
            return pass_through(gradient, True)

        own = pass_through(tensor, False)
        if own.requires_grad:
            own.register_hook(on_gradient)
        return own

    def visit(self, key: Key, rows: torch.Tensor) -> torch.Tensor | None:
        """Returns the rows to go on with."""
        raise NotImplementedError

    def observation(self) -> Observation:
        return Observation()


class Recorder(_Tap):
    def visit(self, key: Key, rows: torch.Tensor) -> None:
        recording = self.recording
        if key not in recording.rows:
            recording.rows[key] = rows.new_zeros(self.size, rows.shape[1])
            recording.known[key] = np.zeros(self.size, bool)
        recording.rows[key][self.indices] = rows.to(recording.rows[key].dtype)
        recording.known[key][self.tokens] = True


class Comparer(_Tap):
    """Nothing is read back before the run ends, as each wait for a GPU costs more than a module."""

    def __init__(self, recording: Recording, job: Job, device: torch.device) -> None:
        super().__init__(recording, job, device)
        self._visits: list[tuple[Key, Array, Array]] = []
        self._measured: list[torch.Tensor] = []
        self._is_zero: dict[Place, torch.Tensor] = {}
        self._random = torch.Generator(device).manual_seed(job.shake_seed)

    def visit(self, key: Key, rows: torch.Tensor) -> torch.Tensor | None:
        if key not in self.recording.rows:
            return None
        (place, is_gradient), tokens, job = key, self.tokens, self.job
        expected = self.recording.rows[key].index_select(0, self.indices).to(rows.dtype)
        changed = tokens == self.size - 1 if job.changed is None else job.changed[tokens]
        judged = replaced = self.recording.known[key][tokens] & ~changed
        if is_gradient and changed.any():
            # A value that a mask has set to 0 may have a gradient, which that mask then stops.
            stray = rows.where(self._is_zero[place], 0)
            expected = torch.where(self._column(changed), stray, expected * job.gain)
            replaced = judged | changed
            judged = judged if job.changed is None else replaced
        elif job.gradients and changed.any():
            self._is_zero[place] = ~rows.any(dim=1, keepdim=True)

        # Equal infinities are no error.
        difference = (rows.float() - expected.float()).masked_fill_(rows == expected, 0)
        errors = torch.linalg.vector_norm(difference, dim=1, keepdim=True)
        self._visits.append((key, tokens, judged))
        self._measured.append(torch.cat([errors, sketch(difference)], dim=1))

        if job.shake and rows.is_floating_point():
            signs = torch.randint(2, rows.shape, generator=self._random, device=self.device)
            expected = (expected * (signs * (2 * job.shake) + (1 - job.shake))).to(rows.dtype)
        if job.limits is not None and not is_gradient and place in job.limits:
            expected = expected.where(errors <= self._column(job.limits[place][tokens]), rows)
        return expected if replaced.all() else expected.where(self._column(replaced), rows)

    def _column(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values[:, None]).to(self.device, non_blocking=True)

    def observation(self) -> Observation:
        seen = Observation()
        for (key, tokens, judged), measured in zip(self._visits, read(self._measured), strict=True):
            if key[0].module in self.miscounted and key[0].call >= 0:
                continue
            if key not in seen.errors:
                seen.errors[key] = np.full(self.size, NOT_JUDGED)
                seen.sketches[key] = np.zeros((self.size, measured.shape[1] - 1), np.float32)
            tokens, measured = tokens[judged], measured[judged]
            errors = np.where(np.isnan(measured[:, 0]), np.inf, measured[:, 0])
            np.maximum.at(seen.errors[key], tokens, errors)
            with np.errstate(all="ignore"):
                seen.sketches[key][tokens] += measured[:, 1:]
        return seen


def forward(
    subject: Subject, hooks: Hooks, call: Call, inputs: torch.Tensor, step: Step
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the result, and the inputs as the model got them."""
    hooks.start(call)
    if call.kind != "piece" or call.positions[0, 0] == 0:
        step.cache = {}
    if inputs.is_floating_point():
        inputs = hooks.see(INPUT, inputs.requires_grad_(torch.is_grad_enabled()))
    output = subject.run(call, inputs, step)
    output = output if step.wants_loss else hooks.see(RESULT, output)
    hooks.turn()
    return output, inputs


@contextlib.contextmanager
def _in_eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """In training mode, many models keep no cache."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


def run(
    subject: Subject,
    tap: Recorder | Comparer,
    calls: Sequence[Call],
    data: Data,
    step: Step,
    beat: Callable[[], None],
) -> Observation:
    job, model, losses = tap.job, subject.model, []
    model.zero_grad()
    with (
        tap.on(model, tap.recording.detailed, beat),
        torch.set_grad_enabled(job.gradients),
        _in_eval_mode(model) if step.way in CACHED_WAYS else contextlib.nullcontext(),
    ):
        for call in calls:
            inputs = data.inputs(call.tokens, job.changed)
            output, inputs = forward(subject, tap, call, inputs, step)
            if step.wants_loss:
                losses.append(output.item())
                gradient = torch.ones_like(output)
            elif job.gradients:
                kept = 1 if job.changed is None else ~job.changed[call.tokens]
                weights = subject.tensor(job.gain * job.share * kept, output.dtype)[..., None]
                gradient = data.cotangent(output)[subject.tensor(call.tokens)] * weights
            if job.gradients:
                # With a 0 added, an input's gradient is compared even if the model loses it.
                seeds = [(output, gradient), (inputs, torch.zeros_like(inputs))]
                if seeds := [seed for seed in seeds if seed[0].requires_grad]:
                    torch.autograd.backward(*zip(*seeds, strict=True))
    observation = tap.observation()
    if losses:
        observation.totals[LOSS] = np.array([sum(losses)])
    sketches = {}
    for name, weight in model.named_parameters() if job.changed is None else ():
        if weight.grad is not None:
            rows = weight.grad.to_dense().reshape(-1, weight.shape[-1] if weight.ndim > 1 else 1)
            sketches[name] = sketch(rows, 4).flatten()
    observation.totals.update(zip(sketches, read([*sketches.values()]), strict=True))
    model.zero_grad()
    return observation
