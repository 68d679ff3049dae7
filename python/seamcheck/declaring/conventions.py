import math
from dataclasses import dataclass
from typing import Literal

from ..core.errors import InvalidInput
from ..core.library import require_known


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How an implementation's tensors differ from ours. docs/how-to/python.md has the details."""

    heads_first: bool = False
    """Tensors with heads are [B, H, S, D], or [H, T, D] under thd."""
    tokens_last: bool = False
    """The token axis comes last: [B, C, S], or [C, T] under thd."""
    batch_axis: bool = False
    """Under thd, tensors have a leading axis of 1."""
    local_offsets: bool = False
    """Offsets and lengths are divided by cp."""
    padding_as_tokens: bool = False
    """It is told padded lengths alone, and takes padding for tokens."""
    lse_heads_first: bool | None = None
    """`lse` is [B, H, S], or [H, T] under thd. None follows `heads_first`."""
    lse_base: float = math.e
    lse_with_sinks: bool = True
    """`lse` includes the sink."""
    state: Literal["kv", "vk"] = "kv"
    """The last two axes of `h0`, `ht` and their gradients."""
    wide_cache: bool = False
    """A convolution's `x0` and `xt` hold W tokens, of which the oldest is never read."""
    gate: Literal["log", "linear", "raw"] = "log"
    """`g` is the decay's log, the decay, or raw: log = -exp(A_log) * softplus(g + dt_bias)."""
    beta: Literal["linear", "raw"] = "linear"
    """Raw is before the sigmoid."""
    blocks: Literal["blocks", "tokens"] = "blocks"
    """What the ids in `blocks` count."""
    ids_from: Literal["sequence", "pack"] = "sequence"
    """Where they count from. A batch counts as a pack of its padded sequences."""
    accumulate: Literal["fp32", "bf16"] = "fp32"
    """The type in which ranks merge partial results."""
    score_dtype: Literal["fp32", "data", "bf16"] = "fp32"
    """The type that holds scores. "data" is that of the inputs, as in eager attention."""
    state_dtype: Literal["fp32", "data", "bf16"] = "fp32"
    """The type that holds a recurrent state from one token or chunk to the next."""
    sum_dtype: Literal["fp32", "data", "bf16"] = "fp32"
    """The type that holds a running sum from one tile of keys or tokens to the next."""
    finite_padding: bool = False
    """Input padding must be finite."""
    zero_padding: bool = False
    """It writes zeros to output padding, which is then judged."""
    reduces_gradients: bool = False
    """Gradients of unsharded inputs, such as weights, are already summed over the ranks."""
    loss: Literal["total", "share", "mean"] = "total"
    """Each rank returns the whole loss, or the ranks' values add up to it, or their mean is it."""
    gradients: Literal["summed", "averaged"] = "summed"
    """Averaged: the trainer will divide the gradient of a loss by the number of ranks."""

    def __post_init__(self) -> None:
        require_known("state", self.state, ["kv", "vk"])
        require_known("gate", self.gate, ["log", "linear", "raw"])
        require_known("beta", self.beta, ["linear", "raw"])
        require_known("blocks", self.blocks, ["blocks", "tokens"])
        require_known("ids_from", self.ids_from, ["sequence", "pack"])
        require_known("accumulate", self.accumulate, ["fp32", "bf16"])
        require_known("loss", self.loss, ["total", "share", "mean"])
        require_known("gradients", self.gradients, ["summed", "averaged"])
        for name, dtype in self.roundings().items():
            require_known(name, dtype, ["fp32", "data", "bf16"])
        if self.heads_first and self.tokens_last:
            raise InvalidInput("heads_first and tokens_last exclude each other")
        if not self.lse_base > 1:
            raise InvalidInput("lse_base must be above 1")

    def roundings(self) -> dict[str, str]:
        """What is declared to be held in less than fp32."""
        names = ("score_dtype", "state_dtype", "sum_dtype")
        return {name: getattr(self, name) for name in names if getattr(self, name) != "fp32"}


GATE_PARAMETERS = ("A_log", "dt_bias")
