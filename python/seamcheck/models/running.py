"""One rank's run of an arrangement, in which every anchor is compared and then put right.

Since each module gets the baseline's inputs, and in the backward pass the baseline's gradients, an
error belongs to the code since the last anchor, and rounding does not pile up with depth.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from ..core.arrays import Array
from .arrangements import CACHED_WAYS, PADDING, Call
from .sites import INPUT, RESULT, Anatomy, Hooks, Place
from .subject import Step, Subject
from .tables import Tables

Key = tuple[Place, bool]
"""A site, and whether its gradient is meant."""

LOSS = "the loss"
NOT_JUDGED = -1.0
_SKETCH_COLUMNS = 16
_MOST_PENDING_BYTES = 2**21
_MOST_FREED_BYTES = 2**24


def sketch(rows: torch.Tensor, columns: int = _SKETCH_COLUMNS) -> torch.Tensor:
    """A linear map of each row to a few numbers, which keeps its length roughly."""
    if rows.shape[1] <= columns:
        return rows.float()
    return rows.float() @ _projection(rows.shape[1], columns, rows.device)


def read(tensors: Sequence[torch.Tensor]) -> list[Array]:
    """Brings tensors of one type to the host in one copy."""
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


class Recording:
    """The baseline's rows at each site, and which of them are known."""

    def __init__(
        self, anatomy: Anatomy, lens: tuple[int, ...], detailed: bool, wants_loss: bool
    ) -> None:
        """`detailed` is whether sites that are no anchors are watched too."""
        self.anatomy, self.lens = anatomy, lens
        self.detailed, self.wants_loss = detailed, wants_loss
        self.size = sum(lens) + 1
        self.known: dict[Key, Array] = {}
        self.dtypes: dict[Key, torch.dtype] = {}
        self.tables = Tables(self.size)  # Of bytes, as NumPy has no bf16.

    def rows(self, key: Key, span: range | None = None) -> torch.Tensor:
        values = self.tables.read(key, span or range(self.size))
        return torch.from_numpy(values).view(self.dtypes[key])


@dataclass
class Observation:
    sketches: Tables
    """Of each token's difference from the baseline."""
    errors: dict[Key, Array] = field(default_factory=dict)
    """The length of that difference, or NOT_JUDGED."""
    totals: dict[str, Array] = field(default_factory=dict)
    """The loss, and a sketch of each weight's gradient."""
    miscounted: set[Place] = field(default_factory=set)
    """Anchors that were put right, and then proved to play another part here."""

    def add(self, other: "Observation") -> None:
        """Takes in another rank's."""
        for key, errors in other.errors.items():
            self.errors[key] = np.maximum(self.errors.get(key, NOT_JUDGED), errors)
            self.sketches.add(key, range(len(errors)), other.sketches[key])
        for name, total in other.totals.items():
            self.totals[name] = self.totals.get(name, 0) + total
        self.miscounted |= other.miscounted


class _Tap(Hooks):
    def __init__(self, recording: Recording, job: Job, device: torch.device) -> None:
        super().__init__()
        self.recording, self.job, self.device = recording, job, device
        # A module that is called more or less often here, as in a ring, plays another part.
        self.miscounted: set[str] = set()
        self._pending: list[tuple[Callable[[Array], None], torch.Tensor]] = []
        self._pending_bytes = self._freed_bytes = 0

    def start(self, call: Call) -> None:
        self.settle()
        super().start(call)
        self._freed_bytes = 0
        self.tokens = call.tokens.flatten() % self.recording.size
        self.span = range(self.tokens.min(), self.tokens.max() + 1)

    def turn(self) -> None:
        super().turn()
        usual = self.recording.anatomy.calls
        self.miscounted |= {name for name, count in self.calls.items() if count != usual.get(name)}

    def see(self, place: Place, tensor: torch.Tensor, has_indices: bool = False) -> torch.Tensor:
        site = self.recording.anatomy.sites.get(place)
        if site is None or not (site.is_anchor or self.recording.detailed):
            return tensor
        if place in self.job.released or not (axes := site.axes(tensor, self.call)):
            return tensor

        def pass_through(tensor: torch.Tensor, is_gradient: bool) -> torch.Tensor:
            # A tensor of its own gets the gradient that comes back through this site alone.
            own = tensor.clone() if site.is_anchor else tensor.view_as(tensor)
            view = own.detach().movedim(axes, (0, 1)[: len(axes)])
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
            self._freed_bytes += tensor.nbytes * tensor.is_cpu
        # The original leaves a hole among the activations, in which glibc fits no aligned tensor.
        if self._freed_bytes > _MOST_FREED_BYTES:
            self._freed_bytes = 0
            ctypes.CDLL(None).malloc_trim(0)
        return own

    def visit(self, key: Key, rows: torch.Tensor) -> torch.Tensor | None:
        """Returns the rows to go on with."""
        raise NotImplementedError

    def to_host(self, take: Callable[[Array], None], values: torch.Tensor) -> None:
        """From a GPU they come in batches, as each wait for one costs more than a module."""
        if values.is_cpu:
            take(values.numpy())
            return
        self._pending.append((take, values))
        self._pending_bytes += values.nbytes
        if self._pending_bytes > _MOST_PENDING_BYTES:
            self.settle()

    def settle(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        for (take, _), values in zip(pending, read([each for _, each in pending]), strict=True):
            take(values)

    def observation(self) -> Observation:
        self.settle()
        return Observation(Tables(0))


class Recorder(_Tap):
    """For sequences alone, whose tokens are consecutive."""

    def visit(self, key: Key, rows: torch.Tensor) -> None:
        recording = self.recording
        if key not in recording.known:
            recording.known[key], recording.dtypes[key] = np.zeros(recording.size, bool), rows.dtype
        recording.known[key][self.tokens] = True
        own = rows.new_empty(rows.shape, dtype=recording.dtypes[key]).copy_(rows)
        write = functools.partial(recording.tables.write, key, self.span.start)
        self.to_host(write, own.view(torch.uint8))


class Comparer(_Tap):
    def __init__(self, recording: Recording, job: Job, device: torch.device) -> None:
        super().__init__(recording, job, device)
        self._seen = Observation(Tables(recording.size))
        self._is_zero: dict[Place, torch.Tensor] = {}
        self._random = torch.Generator(device).manual_seed(job.shake_seed)

    def start(self, call: Call) -> None:
        super().start(call)
        tokens, changed = self.tokens, self.job.changed
        self._changed = tokens == self.recording.size - 1 if changed is None else changed[tokens]
        self._has_changes = self._changed.any()
        is_whole_span = np.array_equal(tokens, self.span)
        self._indices = None if is_whole_span else self._to_device(tokens - self.span.start)

    def visit(self, key: Key, rows: torch.Tensor) -> torch.Tensor | None:
        if key not in self.recording.known:
            return None
        (place, is_gradient), tokens, changed, job = key, self.tokens, self._changed, self.job
        expected = self.recording.rows(key, self.span).to(rows, non_blocking=True)
        if self._indices is not None:
            expected = expected.index_select(0, self._indices)
        judged = replaced = self.recording.known[key][tokens] & ~changed
        if is_gradient and self._has_changes:
            # A value that a mask has set to 0 may have a gradient, which that mask then stops.
            stray = rows.where(self._is_zero[place], 0)
            expected = torch.where(self._to_device(changed[:, None]), stray, expected * job.gain)
            replaced = judged | changed
            judged = judged if job.changed is None else replaced
        elif job.gradients and self._has_changes:
            self._is_zero[place] = ~rows.any(dim=1, keepdim=True)

        # Equal infinities are no error.
        difference = (rows.float() - expected.float()).masked_fill_(rows == expected, 0)
        errors = torch.linalg.vector_norm(difference, dim=1, keepdim=True)
        # Of a shake, only the lengths are needed.
        measured = errors if job.shake else torch.cat([errors, sketch(difference)], dim=1)
        self.to_host(functools.partial(self._note, key, judged), measured)

        if job.shake and rows.is_floating_point():
            signs = torch.randint(2, rows.shape, generator=self._random, device=self.device)
            expected = (expected * (signs * (2 * job.shake) + (1 - job.shake))).to(rows.dtype)
        if job.limits is not None and not is_gradient and place in job.limits:
            is_within = errors <= self._to_device(job.limits[place][tokens, None])
            expected = expected.where(is_within, rows)
        if replaced.all():
            return expected
        return expected.where(self._to_device(replaced[:, None]), rows)

    def _to_device(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def _note(self, key: Key, judged: Array, measured: Array) -> None:
        errors, tokens, sketches = self._seen.errors, self.tokens, measured[:, 1:]
        if key not in errors:
            errors[key] = np.full(self.recording.size, NOT_JUDGED, np.float32)
        if self._indices is not None or not judged.all():
            tokens, measured = tokens[judged], measured[judged]
            sketches = np.zeros((len(self.span), sketches.shape[1]), np.float32)
            sketches[tokens - self.span.start] = measured[:, 1:]
        np.maximum.at(errors[key], tokens, np.fmin(measured[:, 0], np.inf))  # NaN counts as inf.
        if not self.job.shake:
            self._seen.sketches.add(key, self.span, sketches)

    def observation(self) -> Observation:
        self.settle()
        seen, sites = self._seen, self.recording.anatomy.sites
        odd = {place for place, _ in seen.errors if place.module in self.miscounted}
        odd -= {INPUT, RESULT}
        seen.errors = {key: errors for key, errors in seen.errors.items() if key[0] not in odd}
        seen.miscounted = {place for place in odd if sites[place].is_anchor}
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
    output = subject.run(call, inputs.clone(), step)  # The model may change its input in place.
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
