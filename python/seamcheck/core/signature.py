"""Each op's tensors and options, as the C++ library states them."""

import functools
from dataclasses import dataclass
from typing import Any

from .library import call, require_known

OFFSETS = ("cu_seqlens", "cu_seqlens_padded", "seqlens")
KEY_OFFSETS = ("cu_seqlens_k", "cu_seqlens_k_padded", "seqlens_k")


@dataclass(frozen=True)
class TensorSpec:
    name: str
    axis: str  # What the leading axes run over: query, key, sequence, block, shared or rank.
    role: str  # Such as log_decay, where implementations differ in how they encode it.
    dims: list[str]
    has_heads: bool
    gradient_of: str
    optional: bool
    sharded: bool
    has_case_dtype: bool
    holds_block_ids: bool
    is_index: bool
    optional_dim: dict[str, str]  # A last axis that only some cases have: its `name`, and `when`.

    @property
    def has_tokens(self) -> bool:
        return self.axis in ("query", "key")

    @property
    def primal(self) -> str:
        """Its own name, or for a gradient that of its tensor."""
        return self.gradient_of or self.name


def member_of(feature: str) -> str:
    """The option or tensor that a feature such as conv1d.activation=silu is about."""
    return feature.partition(".")[2].partition("=")[0]


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    sizes: list[str]
    options: list[str]
    flags: list[str]  # The options that are on or off.
    features: list[str]
    moves_rows: bool

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {**self.inputs, **self.outputs}

    @property
    def incoming_gradients(self) -> dict[str, TensorSpec]:
        return {name: spec for name, spec in self.inputs.items() if spec.gradient_of}

    def meaning_of(self, theirs: str) -> str:
        """Our name for another library's argument."""
        ours = vocabulary().aliases.get(theirs, theirs)
        return "x0" if ours == "h0" and "x0" in self.inputs else ours

    @property
    def harmless(self) -> set[str]:
        """Other libraries' arguments that do not change this op's result."""
        is_recurrent = any(spec.axis == "sequence" for spec in self.inputs.values())
        # Elsewhere it may be a mask, as in chunked attention.
        return set(vocabulary().harmless) - (set() if is_recurrent else {"chunk_size"})

    @property
    def additions(self) -> set[str]:
        """The options and optional tensors that an op of the first release has gained since."""
        first = set(vocabulary().first_features)
        members = [feature for feature in self.features if "." in feature]
        is_of_first_release = any(feature.partition(".")[0] in first for feature in members)
        return {member_of(each) for each in members if is_of_first_release and each not in first}

    def gradient_name(self, name: str) -> str | None:
        return next((key for key, spec in self.tensors.items() if spec.gradient_of == name), None)

    def name_results(self, returned: Any) -> dict[str, Any]:
        """Names what a function returned: one output, several in order, or a dict of them."""
        if not isinstance(returned, dict):
            forward = [name for name, spec in self.outputs.items() if not spec.gradient_of]
            values = returned if isinstance(returned, tuple | list) else [returned]
            returned = dict(zip(forward, values, strict=False))
        return {
            require_known("output", name, self.outputs): value
            for name, value in returned.items()
            if value is not None
        }


@dataclass(frozen=True)
class Vocabulary:
    formats: list[str]
    partitions: list[str]
    flags: dict[str, int]  # Of a backend.
    aliases: dict[str, str]  # From other libraries' names of arguments to ours.
    harmless: list[str]  # Their arguments that do not change the result.
    first_features: list[str]  # Those of the first release.


@functools.cache
def vocabulary() -> Vocabulary:
    return Vocabulary(**call("vocabulary"))


@functools.cache
def signatures() -> dict[str, Signature]:
    all_ops = call("signatures")
    for fields in all_ops.values():
        for side in ("inputs", "outputs"):
            fields[side] = {spec["name"]: TensorSpec(**spec) for spec in fields[side]}
    return {op: Signature(**fields) for op, fields in all_ops.items()}


def signature_of(op: str) -> Signature:
    return signatures()[require_known("op", op, signatures())]
