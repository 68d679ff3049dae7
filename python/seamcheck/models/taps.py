"""The hooks of a run: they record each anchor, or compare it and then put it right.

Since each module gets the baseline's inputs, and in the backward pass the baseline's gradients, an
error belongs to the code since the last anchor, and rounding does not pile up with depth.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable

import numpy as np
import torch

from ..core.arrays import Array
from .arrangements import Call
from .records import NOT_JUDGED, Job, Key, Observation, Recording, read, sketch
from .sites import INPUT, RESULT, Hooks, Place
from .tables import Tables

_MOST_PENDING_BYTES = 2**21
_MOST_FREED_BYTES = 2**24


def _write(target: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
        target.copy_(values)


class _Tap(Hooks):
    def __init__(self, recording: Recording, job: Job, device: torch.device) -> None:
        super().__init__(recording.anatomy.calls)
        self.recording, self.job, self.device = recording, job, device
        self.restoring = contextlib.ExitStack()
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
            own = tensor
            if not self.job.in_place or tensor.requires_grad or 0 in tensor.stride():
                # A tensor of its own gets the gradient that comes back through this site alone.
                own = tensor.clone() if site.is_anchor else tensor.view_as(tensor)
            view = own.detach().movedim(axes, (0, 1)[: len(axes)])
            right = self.visit((place, is_gradient), view.reshape(len(self.tokens), -1))
            if right is not None and site.is_anchor:
                if own is tensor and (tensor._base is not None or tensor.is_inference()):
                    self.restoring.callback(_write, view, view.clone())  # It may be a table's.
                _write(view, right.view(view.shape))
            return own

        def on_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None or (place.module in self.miscounted and place.call >= 0):
                return None
            return pass_through(gradient, True)

        own = pass_through(tensor, False)
        if own.requires_grad and torch.is_grad_enabled():
            own.register_hook(on_gradient)
            self._freed_bytes += tensor.nbytes * tensor.is_cpu
        # The original leaves a hole among the activations, in which glibc fits no aligned tensor.
        if self._freed_bytes > _MOST_FREED_BYTES:
            self._freed_bytes = 0
            ctypes.CDLL(None).malloc_trim(0)
        return own

    def is_recomputed(self, key: Key) -> bool:
        return self.forward_calls is not None and not key[1]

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
        if self.is_recomputed(key):
            return
        if key not in recording.known:
            recording.known[key], recording.dtypes[key] = np.zeros(recording.size, bool), rows.dtype
        recording.known[key][self.tokens] = True
        own = rows.new_empty(rows.shape, dtype=recording.dtypes[key]).copy_(rows)
        write = functools.partial(recording.tables.write, key, self.span.start)
        self.to_host(write, own.view(torch.uint8))


def _stretched(rows: torch.Tensor, expected: torch.Tensor, gain: float) -> torch.Tensor:
    """Relative to the baseline, so that nested modules do not compound it."""
    gain, most = gain / 8 if rows.dtype == torch.float16 else gain, torch.finfo(rows.dtype).max
    direction = torch.nn.functional.normalize(rows.float().nan_to_num(), dim=1)
    length = expected.float().norm(dim=1, keepdim=True)
    return (gain * length * direction).clamp(-most, most).to(rows.dtype)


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
        # Of a shake or a recompute, only the lengths are needed.
        is_sketched = not (job.shake or self.is_recomputed(key))
        measured = torch.cat([errors, sketch(difference)], dim=1) if is_sketched else errors
        if not (job.shake and self.is_recomputed(key)):  # A wrong recompute is no noise.
            self.to_host(functools.partial(self._note, key, judged), measured)

        if job.shake and rows.is_floating_point():
            signs = torch.randint(2, rows.shape, generator=self._random, device=self.device)
            expected = (expected * (signs * (2 * job.shake) + (1 - job.shake))).to(rows.dtype)
        if job.limits is not None and not is_gradient and place in job.limits:
            is_within = errors <= self._to_device(job.limits[place][tokens, None])
            wrong = _stretched(rows, expected, job.stretch) if place in job.stretched else rows
            expected = expected.where(is_within, wrong)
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
        if sketches.shape[1]:
            self._seen.sketches.add(key, self.span, sketches)

    def observation(self) -> Observation:
        self.settle()
        seen, sites = self._seen, self.recording.anatomy.sites
        odd = {place for place, _ in seen.errors if place.module in self.miscounted}
        odd -= {INPUT, RESULT}
        seen.errors = {key: errors for key, errors in seen.errors.items() if key[0] not in odd}
        seen.miscounted = {place for place in odd if sites[place].is_anchor}
        return seen
