"""Reads a call's arguments. Each is understood, harmless or off, or the dump is refused."""

import dataclasses
import enum
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arrays import Array, is_tensor, to_numpy
from ..core.signature import KEY_OFFSETS, OFFSETS, Signature, vocabulary
from ..declaring.conventions import GATE_PARAMETERS, Conventions
from .callee import Callee
from .contents import value_names

# Flags that declare a convention when they are on.
_CONVENTION_FLAGS: dict[str, dict[str, Any]] = {
    "state_v_first": {"state": "vk"},
    "transpose_state_layout": {"state": "vk"},
    "use_gate_in_kernel": {"gate": "raw"},
    "use_beta_sigmoid_in_kernel": {"beta": "raw"},
    "head_first": {"heads_first": True},
}
_MASKS = ("attn_mask_type", "bottom_right_diagonal", "window_size", "sliding_window")
_LENGTHS = ("seq_idx", "seqused_q", "seqused_k")
_OFF = ("", "none", "no_bias", "vanilla")


def readable_names(signature: Signature) -> list[str]:
    """All that `names` may map an argument to."""
    return [*value_names(signature), *_CONVENTION_FLAGS, *_MASKS, *_LENGTHS]


def our_name(name: str, signature: Signature, names: Mapping[str, str | None]) -> str | None:
    if name in names:
        return names[name]
    ours = signature.meaning_of(name)
    return ours if ours in (*value_names(signature), *signature.harmless) else name


def _is_off(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in _OFF
    return isinstance(value, numbers.Number | np.bool_) and value == 0


def _are_same(a: Any, b: Any) -> bool:
    return a is b or np.array_equal(to_numpy(a), to_numpy(b))


class Arguments:
    """One call's `values` by our names, its `conventions`, and the `refusals` of what is left."""

    def __init__(
        self,
        callee: Callee,
        signature: Signature,
        names: Mapping[str, str | None],
        conventions: Conventions,
    ) -> None:
        self._callee, self._signature, self._names = callee, signature, names
        self._theirs: dict[str, str] = {}
        self.conventions = dataclasses.replace(conventions, **callee.conventions)
        self.values: dict[str, Any] = {}
        self.refusals: list[str] = []
        self.joins_rows = False
        """The rows of its batch lie end to end in the pack that the offsets describe."""
        self.returns_lse = True

    def name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Fills `values`, without yet reading them."""
        options = [*self._signature.options, "format"]
        aliases = [theirs for theirs, ours in vocabulary().aliases.items() if ours in options]
        of_state = [*self._signature.options, *aliases, *self._names, *_CONVENTION_FLAGS, *_MASKS]
        of_state += [name for name, spec in self._signature.inputs.items() if spec.axis == "shared"]
        of_state += GATE_PARAMETERS if self.conventions.gate == "raw" else ()
        ignored = [name for name, ours in self._names.items() if ours is None]
        self.values.update(self._callee.options)
        for layer in self._callee.told(
            args, kwargs, [*of_state, "cp_group", "return_max_logit"], ignored
        ):
            found: dict[str, Any] = {}
            for theirs, value in layer.items():
                ours = our_name(theirs, self._signature, self._names)
                if ours is None or value is None or ours in self._signature.harmless:
                    continue
                if ours in found and not _are_same(found[ours], value):
                    self.refusals.append(f"`{self._theirs[ours]}` and `{theirs}` disagree")
                found[ours] = value.name if isinstance(value, enum.Enum) else value
                self._theirs[ours] = theirs
            self.values.update(found)

    def read(self, settings: Mapping[str, Any]) -> None:
        """What the user states in `settings` overrides what the call says."""
        values = self.values
        if values.pop("local_cp_size", None) == 1:
            values.pop("group", None)
        values.update(settings)
        self._read_conventions()
        if "window_left" in self._signature.options:
            self._read_masks()
        self._read_sequence_ids()
        self._read_used_lengths()
        values.update(settings)
        self._drop_repeated_key_offsets()
        if "activation" in values and callable(activation := values["activation"]):
            values["activation"] = getattr(activation, "__name__", type(activation).__name__)
        self._refuse_the_rest()

    def _read_conventions(self) -> None:
        values, changes = self.values, dict[str, Any]()
        is_gate_stated = "use_gate_in_kernel" in values
        for name, change in _CONVENTION_FLAGS.items():
            changes.update(change if values.pop(name, False) else {})
        if self._signature.moves_rows and values.get("dims") in (-1, 0, 1):
            changes.update({"tokens_last": True} if values.pop("dims") == -1 else {})
        self.conventions = dataclasses.replace(self.conventions, **changes)
        if self.conventions.gate == "raw" and "A_log" in values:
            values.setdefault("dt_bias", np.zeros(values["A_log"].shape))
        elif not is_gate_stated and (given := sorted(values.keys() & GATE_PARAMETERS)):
            self.refusals.append(f"`{given[0]}` is given, but the conventions have no gate='raw'")
        self.returns_lse = not values.pop("return_max_logit", False)

    def _read_masks(self) -> None:
        values = self.values
        if values.pop("bottom_right_diagonal", True) is False:
            values["align"] = "top_left"
        if (
            isinstance(values.get("attn_mask_type"), str)
            and values["attn_mask_type"] != "arbitrary"
        ):
            self._read_mask_type(values.pop("attn_mask_type"))
        if np.shape(values.get("window_size", 0)) == (2,):
            left, right = (-1 if side is None else side for side in values.pop("window_size"))
            values.update(window_left=left, window_right=-1 if values.get("causal") else right)
        # Without a causal mask, libraries disagree on what it means.
        width = values.get("sliding_window")
        if isinstance(width, int | np.integer) and (width < 0 or (width and values.get("causal"))):
            values["window_left"] = max(int(values.pop("sliding_window")) - 1, -1)

    def _read_mask_type(self, kind: str) -> None:
        """That of Transformer Engine and Megatron, such as padding_causal_bottom_right."""
        values = self.values
        values["causal"] = "causal" in kind
        if values["causal"]:
            values["align"] = "bottom_right" if "bottom_right" in kind else "top_left"
        elif list(values.get("window_size", ())) == [-1, 0]:
            del values["window_size"]  # It stood for the causal mask that the module was made with.
        is_padded_batch = "padding" in kind and self._format != "thd"
        if self._callee.is_transformer_engine and (not is_padded_batch or "cu_seqlens" in values):
            values.pop("attention_mask", None)  # It is read only where nothing else tells lengths.
        if is_padded_batch:
            for offsets, lengths in [("cu_seqlens", "seqlens"), ("cu_seqlens_k", "seqlens_k")]:
                if offsets in values:
                    values["format"] = self._format
                    values[lengths] = np.diff(to_numpy(values.pop(offsets)))

    @property
    def _format(self) -> str:
        return self.values.get("format", "thd" if "cu_seqlens" in self.values else "bshd")

    def _read_sequence_ids(self) -> None:
        """`seq_idx` numbers each token's sequence. It stays unread unless offsets can say that."""
        values = self.values
        has_ids = any(spec.holds_block_ids for spec in self._signature.tensors.values())
        if "seq_idx" not in values or self._format == "sbhd" or has_ids:
            return
        ids = np.atleast_2d(to_numpy(values["seq_idx"]))
        steps = np.diff(ids, prepend=-1)
        if (ids < 0).any() or (steps < 0).any():
            return
        starts = np.flatnonzero(steps)
        if self._format == "thd" and "cu_seqlens" in values:
            offsets = to_numpy(values.get("cu_seqlens_padded", values["cu_seqlens"]))
            if set(starts) | {ids.size} != {*offsets, ids.size}:
                return
        else:
            self.joins_rows = self._format == "bshd" and np.ndim(to_numpy(values["seq_idx"])) == 2
            values.update(cu_seqlens=np.append(starts, ids.size), format="thd")
            self._theirs["cu_seqlens"] = "seq_idx"
        del values["seq_idx"]

    def _read_used_lengths(self) -> None:
        """FlashAttention's `seqused_q` and `seqused_k` make padding of a sequence's other rows."""
        values = self.values
        if "window_left" not in self._signature.options or not values.keys() & set(_LENGTHS[1:]):
            return
        if self._format == "thd":
            if "cu_seqlens" not in values:
                return
            values.setdefault("cu_seqlens_k", values["cu_seqlens"])
            for used, offsets in [("seqused_q", "cu_seqlens"), ("seqused_k", "cu_seqlens_k")]:
                if used in values:
                    values.setdefault(f"{offsets}_padded", values[offsets])
                    values[offsets] = np.cumsum([0, *to_numpy(values.pop(used))])
        elif self._format == "bshd" and "k" in values:
            shape = values["k"].shape
            whole = [shape[2 if self.conventions.heads_first else 1]] * shape[0]
            values["seqlens_k"] = values.pop("seqused_k", whole)
            if "seqused_q" in values:
                values["seqlens"] = values.pop("seqused_q")

    def _drop_repeated_key_offsets(self) -> None:
        values = self.values
        pairs = [pair for pair in zip(OFFSETS, KEY_OFFSETS, strict=True) if pair[1] in values]
        same_rows = len({self._rows(name) for name in ("q", "k") if name in values}) < 2
        if same_rows and all(
            own in values and _are_same(values[own], values[k]) for own, k in pairs
        ):
            for _, name in pairs:
                del values[name]

    def _rows(self, name: str) -> int:
        shape: Array = np.array(np.shape(self.values[name]))
        heads = -3 if self.conventions.heads_first or self.conventions.tokens_last else -2
        channels = -2 if self.conventions.tokens_last else -1
        return int(np.delete(shape, [heads, channels]).prod()) if len(shape) > 2 else 0

    def require_global_offsets(self, ranks: int) -> None:
        if ranks > 1 and self._theirs.get("cu_seqlens") == "seq_idx":
            self.refusals.append("`seq_idx` tells only of this rank's tokens; give cu_seqlens")

    def _refuse_the_rest(self) -> None:
        values, known = self.values, value_names(self._signature)
        unread = [name for name in values if name not in known]
        unread += [
            name
            for name in self._signature.options
            if name in values
            and not (isinstance(values[name], str | numbers.Number | np.generic))
            and not (is_tensor(values[name]) and np.prod(values[name].shape) == 1)
        ]
        given = [self._theirs.get(name, name) for name in unread if not _is_off(values[name])]
        for name in unread:
            del values[name]
        if given:
            keys = {int(name) if name.isdigit() else name: None for name in given}
            listed = [f"argument {name}" if name.isdigit() else f"`{name}`" for name in given]
            self.refusals.append(
                f"the call had {', '.join(listed)}, which Seamcheck does not know or does not "
                "model. Give `capture` our name for each, or None where it does not change the "
                f"result: names={keys}"
            )
        has_key_lengths = values.keys() & set(KEY_OFFSETS) or (
            values.keys() >= {"q", "k"} and self._rows("q") != self._rows("k")
        )
        is_ambiguous = self._theirs.get("causal") == "is_causal" and "is_causal" not in self._names
        if is_ambiguous and values.get("causal") and has_key_lengths and "align" not in values:
            self.refusals.append(
                "with unequal lengths, `is_causal` is top-left in PyTorch and bottom-right "
                "elsewhere; give `capture` align='top_left' or align='bottom_right'"
            )
