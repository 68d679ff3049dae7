"""One call, given as named values, as the attributes and arrays of a case file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.arrays import Array, dtype_of, to_compact, to_numpy
from ..core.errors import InvalidInput
from ..core.library import dtype_named, require_known
from ..core.signature import KEY_OFFSETS, OFFSETS, Signature, signature_of, vocabulary
from ..declaring.conventions import GATE_PARAMETERS, Conventions
from ..declaring.translator import Translator
from ..layout import Layout

_ATTRIBUTES = ("format", "dtype", "cp", "sp", "partition", "rank", "padding_rows")
_LABELS = ("dump_id", "origin", "call", "group")


@dataclass(frozen=True)
class Contents:
    attributes: dict[str, Any]
    arrays: Iterator[tuple[str, Array]]
    """By path. Each is translated when its turn comes, and is yet to be `widened`."""


def require_name(what: str, name: str, known: list[str]) -> str:
    if name == "sliding_window" and name not in known and "window_left" in known:
        raise InvalidInput(
            "sliding_window=W counts the query itself, and window_left does not; "
            "in its place, give window_left = W - 1"
        )
    if name not in known and (ours := vocabulary().aliases.get(name)) in known:
        raise InvalidInput(f"unknown {what} '{name}'. Did you mean '{ours}'?")
    return require_known(what, name, known)


def _converted(name: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    try:
        return convert(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"{name} is no tensor or number that can be stored: {error}") from error


def value_names(signature: Signature) -> list[str]:
    """All that a call may be described by."""
    return [
        *signature.tensors,
        *signature.options,
        *signature.sizes,
        *(*OFFSETS, *KEY_OFFSETS, *GATE_PARAMETERS, *_ATTRIBUTES, *_LABELS),
    ]


def as_attribute(value: Any) -> str | Array:
    if isinstance(value, str):
        return value
    number = to_numpy(value)
    return number.astype(np.float64) if number.dtype.kind == "f" else number


def infer_dtype(signature: Signature, values: Mapping[str, Any]) -> str:
    for name, spec in signature.tensors.items():
        if spec.has_case_dtype and values.get(name) is not None:
            return dtype_of(values[name])
    raise InvalidInput(f"no tensor is given, such as {next(iter(signature.inputs))}")


def _layout(settings: Mapping[str, Any], token_axes: tuple[int, ...]) -> Layout:
    format, rank = settings["format"], settings.get("rank")
    sharding = {key: settings[key] for key in ("cp", "sp", "partition") if key in settings}
    sharding = {} if rank is None else sharding
    length = token_axes[format == "bshd"] * sharding.get("cp", 1) * sharding.get("sp", 1)
    if format == "thd":
        lengths = np.diff(settings["cu_seqlens"]).tolist()
        padded = np.diff(settings.get("cu_seqlens_padded", settings["cu_seqlens"])).tolist()
        return Layout(lengths, padded, format, tail=length - sum(padded), **sharding)
    padded = [length] * token_axes[format != "bshd"]
    return Layout(settings.get("seqlens", padded), padded, format, **sharding)


def _settings_of(
    signature: Signature, values: Mapping[str, Any], conventions: Conventions
) -> dict[str, Any]:
    settings = {name: value for name, value in values.items() if name not in signature.tensors}
    settings.setdefault("format", "thd" if "cu_seqlens" in values else "bshd")
    require_known("format", settings["format"], vocabulary().formats)
    settings["dtype"] = dtype_named(settings.get("dtype") or infer_dtype(signature, values))
    for name in settings.keys() & GATE_PARAMETERS:
        settings[name] = to_numpy(settings[name])
    for name in settings.keys() & {*OFFSETS, *KEY_OFFSETS}:
        factor = settings.get("cp", 1) if conventions.local_offsets else 1
        settings[name] = to_numpy(settings[name]) * factor
    return settings


def contents_of(
    op: str, given: Mapping[str, Any], conventions: Conventions, *, joins_rows: bool = False
) -> Contents:
    """With `rank` among the values, the tensors are that rank's.

    With `joins_rows` they are a batch, whose rows are put end to end to make the pack.
    """
    signature = signature_of(op)
    known = value_names(signature)
    values = {
        require_name(f"name for {op}:", name, known): value
        for name, value in given.items()
        if value is not None
    }
    given_tensors = [name for name in signature.tensors if name in values]
    theirs = {name: _converted(name, values[name], to_compact) for name in given_tensors}
    settings = _settings_of(signature, values, conventions)
    offsets = {name: settings[name] for name in (*OFFSETS, *KEY_OFFSETS) if name in settings}
    attributes = {
        name: _converted(name, value, as_attribute)
        for name, value in settings.items()
        if name not in offsets and name not in GATE_PARAMETERS
    }
    attributes.update(op=op, accumulate=conventions.accumulate, **conventions.roundings())
    attributes["zero_padding"] = as_attribute(conventions.zero_padding)
    if "loss" in signature.outputs:
        loss = "total" if conventions.loss == "total" else "share"
        attributes.update(loss=loss, gradients=conventions.gradients)
    caches = [theirs[name].shape[-1:] for name in ("x0", "xt") if name in theirs]
    if "weight" in theirs and theirs["weight"].shape[-1:] in caches:
        conventions = replace(conventions, wide_cache=True)

    shapes: list[tuple[int, ...]] = []
    translator = Translator(
        conventions,
        signature,
        "bshd" if joins_rows else settings["format"],
        settings,
        lambda: _layout(settings, shapes[0]),
        settings.get("rank", 0),
    )
    group = f"rank{settings['rank']}/" if "rank" in settings else ""

    def arrays() -> Iterator[tuple[str, Array]]:
        yield from offsets.items()
        for name in theirs:
            ours = translator.to_ours(name, theirs)
            if joins_rows and signature.tensors[name].has_tokens:
                ours = ours.reshape(-1, *ours.shape[2:])
            shapes.append(ours.shape)
            yield f"{group}{'inputs' if name in signature.inputs else 'outputs'}/{name}", ours

    return Contents(attributes, arrays())
