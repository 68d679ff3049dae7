"""One rank's run of an arrangement: its inputs, and its passes under a tap."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..core.arrays import Array
from .arrangements import PADDING, Call
from .records import LOSS, Observation, read, sketch
from .sites import INPUT, RESULT, Hooks
from .subject import Step, Subject
from .taps import Comparer, Recorder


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


def forward(
    subject: Subject, hooks: Hooks, call: Call, inputs: torch.Tensor, step: Step
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the result, and the inputs as the model got them."""
    hooks.start(call)
    if call.kind != "piece" or call.positions[0, 0] == 0:
        step.cache = {}
    if inputs.is_floating_point():
        inputs = hooks.see(INPUT, inputs.requires_grad_(torch.is_grad_enabled()))
    with subject.under_autocast():
        output = subject.run(call, inputs.clone(), step)  # The model may change its input in place.
    output = output if step.wants_loss else hooks.see(RESULT, output)
    hooks.turn()
    return output, inputs


def run(
    subject: Subject,
    tap: Recorder | Comparer,
    calls: Sequence[Call],
    data: Data,
    step: Step,
    beat: Callable[[], None],
) -> Observation:
    job, model, losses = tap.job, subject.model, []
    sketches: dict[str, torch.Tensor] = {}

    def take_gradients() -> None:
        for name, weight in model.named_parameters() if job.changed is None else ():
            if weight.grad is not None:
                width = weight.shape[-1] if weight.ndim > 1 else 1
                rows = weight.grad.to_dense().reshape(-1, width)
                sketches[name] = sketches.get(name, 0) + sketch(rows, 4).flatten()
        model.zero_grad()

    model.zero_grad()
    with (
        tap.on(model, tap.recording.detailed, beat),
        torch.set_grad_enabled(job.gradients),
        tap.restoring,
    ):
        for call in calls:
            inputs = data.inputs(call.tokens, job.changed)
            output, inputs = forward(subject, tap, call, inputs, step)
            if subject.returns_shares:
                losses.append(output.detach().cpu().double().sum().item())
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
            if step.way == "sharded":  # A model that sums over the ranks would sum these again.
                take_gradients()
    observation = tap.observation()
    if losses:
        observation.totals[LOSS] = np.array([sum(losses)])
    take_gradients()
    observation.totals.update(zip(sketches, read([*sketches.values()]), strict=True))
    return observation
