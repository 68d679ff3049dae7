"""Translates between an implementation's conventions and ours, for runs and dumps alike."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core.arrays import Array, widened
from ..core.errors import InvalidInput
from ..core.signature import Signature, TensorSpec
from ..layout import Layout
from . import token_ids
from .conventions import GATE_PARAMETERS, Conventions

# Raw gates reach a decay of 1, and a beta of 0 or 1, only at infinity. These come within rounding.
_LEAST_DECAY_RATE = 1e-20
_BETA_RANGE = (1e-20, 1 - 1e-9)

_IMPOSSIBLE_ID = 2**31 - 1


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _with_sinks(lse: Array, sinks: Array | None) -> Array:
    if sinks is None:
        return lse
    exact = widened(lse).astype(np.float64)
    # Some kernels write +inf for a row without keys.
    return np.logaddexp(np.where(exact == np.inf, -np.inf, exact), widened(sinks))


@dataclass(frozen=True)
class Translator:
    conventions: Conventions
    signature: Signature
    format: str
    settings: Mapping[str, Any]
    """Options, and A_log and dt_bias for a raw gate."""
    layout: Callable[[], Layout]
    """Of the query tokens. It is only asked for if ids have to be translated."""
    rank: int

    def to_theirs(self, name: str, ours: Array) -> Array:
        spec = self.signature.tensors[name]
        with np.errstate(all="ignore"):
            return self.axes_to_theirs(spec, self._values_to_theirs(spec, ours))

    def axes_to_theirs(self, spec: TensorSpec, values: Array) -> Array:
        """A view of the same memory."""
        if self._swaps_state(spec):
            return values.swapaxes(-1, -2)
        if not spec.has_tokens:
            return values
        values = np.moveaxis(values, self._token_axis, self._their_token_axis(spec))
        return values[None] if self._adds_batch_axis else values

    def to_ours(self, name: str, given: Mapping[str, Array]) -> Array:
        """`given` has their tensors, since a gate's gradient also depends on the gate."""
        spec = self.signature.tensors[name]
        values = self._axes_to_ours(spec, given[name])
        with np.errstate(all="ignore"):
            if spec.gradient_of and self._is_recoded(spec):
                gate = self._axes_to_ours(spec, widened(given[spec.primal])).astype(np.float64)
                return self._gate_gradient(spec, gate, widened(values))
            values = self._values_to_ours(spec, values)
            if spec.role == "log_sum_exp" and not self.conventions.lse_with_sinks:
                return _with_sinks(values, given.get("sinks"))
            return values

    @property
    def _token_axis(self) -> int:
        return 1 if self.format == "bshd" else 0

    @property
    def _token_axes(self) -> int:
        return 1 if self.format == "thd" else 2

    @property
    def _adds_batch_axis(self) -> bool:
        return self.conventions.batch_axis and self.format == "thd"

    def _swaps_state(self, spec: TensorSpec) -> bool:
        return spec.axis == "sequence" and self.conventions.state == "vk"

    def _their_token_axis(self, spec: TensorSpec) -> int:
        conventions = self.conventions
        if spec.role == "log_sum_exp" and conventions.lse_heads_first is not None:
            return -1 if conventions.lse_heads_first else self._token_axis
        if conventions.tokens_last:
            return -1
        if conventions.heads_first and spec.has_heads:
            return self._token_axes if spec.optional_dim["name"] else -len(spec.dims)
        return self._token_axis

    def _axes_to_ours(self, spec: TensorSpec, values: Array) -> Array:
        if self._swaps_state(spec):
            return values.swapaxes(-1, -2)
        if not spec.has_tokens:
            return values
        if self._adds_batch_axis and values.shape[:1] == (1,):
            values = values[0]
        if values.ndim < self._token_axes:
            axes = {"thd": "[T]", "bshd": "[B, S]", "sbhd": "[S, B]"}[self.format]
            raise InvalidInput(
                f"{spec.name} has the shape {values.shape}, but under {self.format} its tokens are "
                f"{axes}; a pack of [T] tokens needs cu_seqlens"
            )
        return np.moveaxis(values, self._their_token_axis(spec), self._token_axis)

    def _is_recoded(self, spec: TensorSpec) -> bool:
        if spec.role == "log_decay":
            return self.conventions.gate != "log"
        return spec.role == "write_strength" and self.conventions.beta == "raw"

    def _is_wide_cache(self, spec: TensorSpec) -> bool:
        return self.conventions.wide_cache and spec.dims[-1:] == ["w-1"]

    def _gate_parameters(self, gate: Array) -> tuple[Array, Array]:
        if not all(name in self.settings for name in GATE_PARAMETERS):
            raise InvalidInput("a raw gate needs A_log and dt_bias")
        a_log, bias = (np.asarray(self.settings[name], np.float64) for name in GATE_PARAMETERS)
        if gate.ndim > self._token_axes + 1:  # A gate for each channel has a bias for each.
            return np.exp(a_log).reshape(-1, 1), bias.reshape(a_log.size, -1)
        return np.exp(a_log), bias

    def _values_to_theirs(self, spec: TensorSpec, ours: Array) -> Array:
        if spec.holds_block_ids:
            return self._ids_to_theirs(ours)
        if self._is_wide_cache(spec):
            # The oldest token is not 0, so that a kernel that reads it fails.
            return np.insert(ours, 0, 0 if spec.gradient_of else 1, axis=-1)
        if not self._is_recoded(spec) or spec.gradient_of:
            return ours
        exact = ours.astype(np.float64)
        if spec.role == "write_strength":
            beta = np.clip(exact, *_BETA_RANGE)
            return (np.log(beta) - np.log1p(-beta)).astype(ours.dtype)
        if self.conventions.gate == "linear":
            return np.exp(np.minimum(exact, 0)).astype(ours.dtype)
        rate, bias = self._gate_parameters(ours)
        softplus = np.maximum(-exact, _LEAST_DECAY_RATE) / rate
        return (softplus + np.log(-np.expm1(-softplus)) - bias).astype(ours.dtype)

    def _values_to_ours(self, spec: TensorSpec, theirs: Array) -> Array:
        if spec.holds_block_ids:
            return self._ids_to_ours(theirs)
        if self._is_wide_cache(spec):
            if spec.gradient_of and widened(theirs[..., 0]).any():
                raise InvalidInput(f"{spec.name} is not 0 for the oldest token of the cache")
            return theirs[..., 1:]
        if spec.name == "loss" and self.conventions.loss == "mean":
            ranks = self.settings.get("cp", 1) * self.settings.get("sp", 1)
            return widened(theirs).astype(np.float64) / ranks
        if spec.role == "log_sum_exp" and self.conventions.lse_base != math.e:
            return widened(theirs).astype(np.float64) * math.log(self.conventions.lse_base)
        if not self._is_recoded(spec) or spec.gradient_of:
            return theirs
        theirs = widened(theirs)
        exact = theirs.astype(np.float64)
        if spec.role == "write_strength":
            ours = _sigmoid(exact)
        elif self.conventions.gate == "linear":
            ours = np.log(np.where(exact == 0, np.finfo(np.float64).tiny, exact))
        else:
            rate, bias = self._gate_parameters(exact)
            ours = -rate * np.logaddexp(0, exact + bias)
        return ours.astype(np.promote_types(theirs.dtype, np.float32))

    @property
    def _block_size(self) -> int:
        return self.settings.get("block_size", 4)

    def _positions(self) -> Array:
        layout = self.layout()
        return np.where(layout.is_real(self.rank), layout.positions(self.rank), -1)

    def _first_ids(self, dtype: Any) -> Array:
        """For each token, the id in the pack of its sequence's first token or block."""
        layout = self.layout()
        counts = np.array(layout.padded)
        if self.conventions.blocks == "blocks":
            told = counts if self.conventions.padding_as_tokens else np.array(layout.lengths)
            counts = told // self._block_size
        return np.cumsum([0, *counts]).astype(dtype)[layout.sequences(self.rank)][..., None]

    def _ids_to_theirs(self, ids: Array) -> Array:
        if self.conventions.blocks == "tokens":
            ids = token_ids.from_blocks(ids, self._positions(), self._block_size)
        if self.conventions.ids_from == "pack":
            ids = np.where(ids < 0, ids, ids + self._first_ids(ids.dtype))
        return ids

    def _ids_to_ours(self, ids: Array) -> Array:
        if self.conventions.ids_from == "pack":
            own = ids - self._first_ids(np.promote_types(ids.dtype, np.int32))
            own[own < 0] = _IMPOSSIBLE_ID  # One of an earlier sequence is no unused slot.
            np.copyto(own, ids, where=ids < 0)
            ids = own
        if self.conventions.blocks == "tokens":
            topk = self.settings.get("topk")
            ids = token_ids.to_blocks(ids, self._positions(), self._block_size, topk)
        return ids

    def _gate_gradient(self, spec: TensorSpec, gate: Array, gradient: Array) -> Array:
        """By the chain rule."""
        if spec.role == "write_strength":
            return gradient / (_sigmoid(gate) * _sigmoid(-gate))
        if self.conventions.gate == "linear":
            return gradient * gate
        rate, bias = self._gate_parameters(gate)
        return gradient / (-rate * _sigmoid(gate + bias))
