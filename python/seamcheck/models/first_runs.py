"""What a few runs of one sequence tell of a model: its sites, its types and its randomness."""

import contextlib
import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..core.arrays import Array
from ..core.errors import InvalidInput, WrongResult, describe_exception
from . import running
from .arrangements import alone
from .request import Request
from .sites import RESULT, Anatomy, Sighting, may_compile
from .subject import Step, Subject

_MOST_REPEATS = 32


class _Dtypes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes the types that operations return, as a module may cast to 16 bits and back."""

    def __init__(self, seen: set[torch.dtype]) -> None:
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.is_floating_point() and result.ndim:
            self.seen.add(result.dtype)
        return result


def _uncompiled() -> Any:
    return torch.compiler.set_stance("force_eager") if may_compile() else contextlib.nullcontext()


def _random_state(device: torch.device) -> bytes:
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    states = [state.numpy() for state in (torch.get_rng_state(), *own)]
    return pickle.dumps([states, random.getstate(), np.random.get_state()])


class FirstRuns:
    def __init__(
        self,
        subject: Subject,
        request: Request,
        lens: tuple[int, ...],
        group: Any,
        beat: Callable[[], None],
    ) -> None:
        self._subject, self._request, self._group, self._beat = subject, request, group, beat
        self.warnings: list[str] = []
        # A length of 1 could not be told from a batch axis.
        length, *longer = sorted({length for length in lens if length > 4})[:2] or [5]
        first, output = self._first(length)
        if subject.is_training and not self.repeats:
            subject.model.eval()
            self.warnings = ["it is random in training mode, so it was checked in eval mode"]
            first, output = self._first(length)
        changed = np.arange(length + 1) % 3 == 0
        kept = subject.tensor(~changed[:-1])
        self.mixes_tokens = not output[0, kept].equal(self._run(length, changed)[1][0, kept])
        self.dtypes = set(first.dtypes)
        if subject.dtype.itemsize > 2:
            with contextlib.suppress(Exception), _uncompiled(), _Dtypes(self.dtypes):
                self._run(length)
        second = self._run(longer[0])[0] if longer else self._at_another_length(length)
        self.anatomy = Anatomy(subject.model, [first, second])
        if RESULT not in self.anatomy.sites:
            raise InvalidInput(
                "forward must return a plain tensor whose rows are of one size at any length, "
                f"but it returned {first.shapes.get(RESULT)} and then {second.shapes.get(RESULT)}"
            )

    def _first(self, length: int) -> tuple[Sighting, torch.Tensor]:
        """Settles the form of the call, whether there are gradients, and whether a run repeats."""
        subject, whys = self._subject, {}
        while True:
            try:
                sighting, output = self._run(length)
                break
            except Exception as error:
                why = str(error) if isinstance(error, WrongResult) else describe_exception(error)
                whys[why] = f"given {subject.describe_input()}: {why}"
                if not subject.adapt():
                    every = "; ".join(whys.values())
                    raise InvalidInput(f"the model fails on one sequence alone, {every}") from error
        self.has_gradients = output.requires_grad
        try:
            if self.has_gradients:
                output.backward(torch.ones_like(output))
        except Exception as error:
            self.has_gradients = False
            self.warnings.append(f"its backward pass raises {describe_exception(error)}")
        subject.model.zero_grad()
        output = output.detach()
        sighting = self._run(length)[0]  # The first run may have called a module to fill a table.
        # A model that draws random numbers, as to drop a layer now and then, gets many tries.
        for _ in range(_MOST_REPEATS):
            before = _random_state(subject.device)
            again, repeated = self._run(length)
            self.repeats = output.equal(repeated) and sighting.repeats(again)
            if not self.repeats or before == _random_state(subject.device):
                break
        return sighting, output

    def _at_another_length(self, length: int) -> Sighting:
        """The model may take only multiples of the length that was asked for, or none above it."""
        if 2 * length <= self._subject.longest:
            with contextlib.suppress(Exception):
                return self._run(2 * length)[0]
        return self._run(length - 1)[0]

    def _run(self, length: int, changed: Array | None = None) -> tuple[Sighting, torch.Tensor]:
        subject, lens, sighting = self._subject, (length,), Sighting()
        call = alone(lens, [0]).calls[0]
        inputs = running.Data(subject, lens, self._request.seed).inputs(call.tokens, changed)
        step = Step(lens, "alone", self._group, self._request.partitions[0], wants_loss=False)
        with sighting.on(subject.model, True, self._beat):
            return sighting, running.forward(subject, sighting, call, inputs, step)[0]
