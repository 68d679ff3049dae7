"""A model under test, and how to call it through a user's `forward`."""

import abc
import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch

from ..core.arrays import Array
from ..core.errors import InvalidInput, Unsupported, WrongResult
from ..core.library import require_known
from ..core.signature import OFFSETS, vocabulary
from .arrangements import CACHED_WAYS, PADDING, Call
from .request import Request

_ARGUMENTS = (
    *("x", "tokens", *OFFSETS, "max_seqlen", "positions", "sequences", "is_real"),
    *("group", "rank", "cp", "partition", "cache", "num_tokens"),
)
_ALIASES = {
    "input_ids": "tokens",
    "position_ids": "positions",
    "seq_idx": "sequences",
    "num_items_in_batch": "num_tokens",
}
_NEEDED = {
    "packed": ("cu_seqlens", "positions", "seqlens", "sequences"),
    "padded": ("is_real", "cu_seqlens_padded"),
    "left_padded": ("is_real",),
    "sharded": ("group",),
    "decoded": ("cache",),
    "chunked": ("cache",),
    "accumulated": ("num_tokens",),
}


@dataclass
class Step:
    """What the calls of one run share."""

    lens: tuple[int, ...]
    way: str
    group: Any
    partition: str
    wants_loss: bool
    cache: dict[str, Any] = field(default_factory=dict)


class Subject(abc.ABC):
    joins: Literal["pack", "batch"] | None = "batch"
    """How it takes several padded sequences at once."""
    packs = True
    takes_padded_shards = True
    takes_positions = True
    has_loss = False
    """Whether `run` returns the model's own loss when the step asks for it."""
    returns_shares = False
    """Whether the rows of its result add up to the loss, those of padding included."""
    seams: Mapping[str, int] = {}
    """The sizes of its windows, chunks and convolutions."""
    longest = 2**31
    unfilled: tuple[str, ...] = ()
    adaptations = 0
    autocasts: Mapping[str, torch.dtype] = {}
    """By the type of device."""

    def __init__(self, model: torch.nn.Module, device: str | None) -> None:
        self.model = model.to(device) if device else model
        tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
        largest = max(tensors, key=torch.numel, default=torch.zeros((), device=device))
        self.dtype, self.device = largest.dtype, largest.device

    @abc.abstractmethod
    def objection(self, way: str) -> str | None:
        """Why it cannot express a way, if that is known beforehand."""

    @abc.abstractmethod
    def draw(self, random: np.random.Generator, length: int) -> tuple[Array, Array]:
        """Inputs for a sequence, and others that differ at every token."""

    @abc.abstractmethod
    def run(self, call: Call, inputs: torch.Tensor, step: Step) -> torch.Tensor:
        """From [rows, length] or [rows, length, width] to [rows, length, features]."""

    def describe_input(self) -> str:
        return "input_ids [1, T]"

    def is_refusal(self, error: Exception) -> bool:
        return isinstance(error, Unsupported | NotImplementedError)

    def adapt(self) -> bool:
        """Tries another form of call, after a sequence alone has raised. False if none is left."""
        return False

    @property
    def is_training(self) -> bool:
        """Adapters that are added to a loaded model are, though its root is not."""
        return any(module.training for module in self.model.modules())

    def state(self) -> Any:
        """What trying the model has settled, for the other ranks to take over."""
        return self.is_training, self.adaptations

    def take_state(self, state: Any) -> None:
        is_training, adaptations = state
        if not is_training:
            self.model.eval()
        while self.adaptations < adaptations:
            self.adapt()

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, is_training in modes.items():
                if module.training != is_training:
                    module.train(is_training)  # An adapter may have merged its weights.

    @contextlib.contextmanager
    def under_autocast(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.autocasts.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield

    @contextlib.contextmanager
    def in_fp32(self) -> Iterator[None]:
        """In place, as a copy of a large model would not fit beside it. Nothing is rounded."""
        usual, tensors = self.dtype, (*self.model.parameters(), *self.model.buffers())
        narrow = [tensor for tensor in tensors if tensor.dtype == usual]
        try:
            for tensor in narrow:
                tensor.data = tensor.data.float()
            self.dtype = torch.float32
            yield
        finally:
            self.model.zero_grad()
            self.dtype = usual
            for tensor in narrow:
                tensor.data = tensor.data.to(usual)

    def tensor(self, values: Any, dtype: Any = None) -> torch.Tensor:
        return torch.tensor(np.asarray(values), dtype=dtype, device=self.device)


def draw_tokens(random: np.random.Generator, length: int, ids: Array) -> tuple[Array, Array]:
    usual, step = random.integers([0, 1], len(ids), (length, 2)).T
    return ids[usual], ids[(usual + step) % len(ids)]


def arguments_of(request: Request, model: Any) -> tuple[dict[str, str], list[str]]:
    """Our name for each parameter that is to be filled, and the parameters that are not."""
    parameters = list(inspect.signature(request.forward or model.forward).parameters.values())
    for name in request.names:
        require_known("parameter in names:", name, [parameter.name for parameter in parameters])
    aliases = {**vocabulary().aliases, **_ALIASES}
    filled, unfilled = {}, []
    for parameter in parameters[1:] if request.forward else parameters:
        name = parameter.name
        ours = request.names.get(name, name if name in _ARGUMENTS else aliases.get(name, name))
        if ours in _ARGUMENTS:
            filled[name] = ours
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            if parameter.default is parameter.empty or request.names.get(name):
                require_known("parameter of a model's forward:", ours or name, _ARGUMENTS)
            unfilled += [name] if ours else []
    wanted, given = ("x", "width") if request.width else ("tokens", "vocab")
    if {"x", "tokens"} & {*filled.values()} != {wanted}:
        raise InvalidInput(f"with {given}=, forward must take the model, and then `{wanted}`")
    return filled, unfilled


class ForwardSubject(Subject):
    def __init__(self, model: torch.nn.Module, request: Request) -> None:
        super().__init__(model, request.device)
        self._forward: Callable[..., Any] | None = request.forward
        self._width, self._vocab = request.width, request.vocab
        self._conventions, self._insists = request.conventions, request.ways_are_chosen
        self._parameters, unfilled = arguments_of(request, model)
        self.unfilled = tuple(unfilled)
        takes = self._takes = set(self._parameters.values())
        self.packs = not takes.isdisjoint(_NEEDED["packed"])
        self.takes_positions = "positions" in takes
        self.takes_padded_shards = self._conventions.padding_as_tokens or not takes.isdisjoint(
            _NEEDED["padded"]
        )
        self.returns_shares = "num_tokens" in takes and not takes.isdisjoint(_NEEDED["padded"])
        self._tells_real_lengths = (
            "cu_seqlens_padded" in takes and not self._conventions.padding_as_tokens
        )
        self.seams = {
            f"{name}.{size}": int(np.max(value or 0))
            for name, module in model.named_modules()
            for size in ("kernel_size", "window", "window_size", "sliding_window", "chunk_size")
            if isinstance(value := getattr(module, size, None), int) or _are_sizes(value)
        }
        # Whether there is a batch axis, and whether a call that keeps nothing still gets a cache.
        axes = [True] if self._conventions.batch_axis else [False, True][: 1 + ("is_real" in takes)]
        caches = [False, True][: 1 + ("cache" in takes)]
        self._forms = [(axis, cache) for axis in axes for cache in caches]
        self.adapt()

    def adapt(self) -> bool:
        if not self._forms:
            return False
        self.adaptations += 1
        self._has_batch_axis, self._always_caches = self._forms.pop(0)
        self.joins = "pack" if self.packs else None
        if self._has_batch_axis and self._takes.isdisjoint(OFFSETS):
            self.joins = "batch"
        return True

    def objection(self, way: str) -> str | None:
        if way == "left_padded" and self._tells_real_lengths:
            return "cu_seqlens_padded puts the padding on the right"
        if way == "batched" or (way == "accumulated" and "num_tokens" in self._takes):
            return None if self.joins else "forward takes one sequence at a time"
        if self._insists or not self._takes.isdisjoint(_NEEDED[way]):
            return None
        return "forward takes no " + " or ".join(f"`{name}`" for name in _NEEDED[way][:2])

    def describe_input(self) -> str:
        axes = ["T", *([str(self._width)] if self._width else [])]
        axes = ["1"] * self._has_batch_axis + axes[:: -1 if self._conventions.tokens_last else 1]
        hint = "" if self._has_batch_axis else " (Conventions(batch_axis=True) adds a batch axis)"
        return f"{'x' if self._width else 'tokens'} [{', '.join(axes)}]{hint}"

    def draw(self, random: np.random.Generator, length: int) -> tuple[Array, Array]:
        if not self._width:
            return draw_tokens(random, length, np.arange(self._vocab or 0))
        both = random.standard_normal((length, 2, self._width), np.float32)
        return both[:, 0], both[:, 1]

    def run(self, call: Call, inputs: torch.Tensor, step: Step) -> torch.Tensor:
        moves_tokens = self._conventions.tokens_last
        inputs = inputs.movedim(1, -1).contiguous() if moves_tokens else inputs
        arguments = {
            theirs: self._argument(ours, call, inputs, step)
            for theirs, ours in self._parameters.items()
        }
        output = (
            self._forward(self.model, **arguments) if self._forward else self.model(**arguments)
        )
        if not (torch.is_tensor(output) and output.is_floating_point()):
            what = output.dtype if torch.is_tensor(output) else type(output).__name__
            raise WrongResult(f"forward returned {what}, and not one tensor of real numbers")
        if type(output) is not torch.Tensor:
            output = output.clone()  # This waits for a functional collective.
        if self._conventions.loss == "mean" and step.group is not None:
            # The value is cp times the share. `gradients` says what becomes of its gradient.
            output = output.detach() / step.group.size() + (output - output.detach())
        rows = output if self._has_batch_axis else output[None]
        rows = rows.movedim(-1, 1) if moves_tokens and rows.ndim > 1 else rows
        if rows.shape[:2] != call.tokens.shape or not rows.numel():
            raise WrongResult(
                f"forward returned the shape {tuple(output.shape)}, which has no row for each of "
                f"{call.tokens.size} tokens"
            )
        return rows.reshape(*call.tokens.shape, -1)

    def _argument(self, name: str, call: Call, inputs: torch.Tensor, step: Step) -> Any:
        cp = step.group.size() if step.group is not None else 1
        if name in OFFSETS or name == "max_seqlen":
            is_real = self._tells_real_lengths and name in ("cu_seqlens", "seqlens")
            lengths = np.array(call.lengths if is_real else call.padded)
            if self._conventions.local_offsets:
                if (lengths % cp).any():
                    raise Unsupported("local_offsets needs lengths that cp divides")
                lengths //= cp
            if name == "max_seqlen":
                return int(lengths.max())
            offsets = lengths if name == "seqlens" else np.cumsum([0, *lengths])
            return self.tensor(offsets, torch.int32)
        per_token = {
            "positions": call.positions,
            "sequences": call.sequences,
            "is_real": call.tokens != PADDING,
        }
        if name in (*per_token, "x", "tokens"):
            rows = self.tensor(per_token[name]) if name in per_token else inputs
            return rows if self._has_batch_axis else rows[0]
        if name == "cache":
            return step.cache if step.way in CACHED_WAYS or self._always_caches else None
        return {
            "group": step.group,
            "rank": step.group.rank() if step.group is not None else 0,
            "cp": cp,
            "partition": step.partition,
            "num_tokens": sum(step.lens),
        }[name]


def _are_sizes(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and all(isinstance(n, int) for n in value)
