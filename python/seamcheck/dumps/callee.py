"""All that a captured function is told, under its own names: arguments, defaults and state."""

import contextlib
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..core.signature import Signature
from ..declaring.parameters import parameters_of

_SDPA = "scaled_dot_product_attention"
_SDPA_PARAMETERS = ["query", "key", "value", "attn_mask", "dropout_p", "is_causal"]

# How PyTorch's own functions differ from ours, which nothing in their arguments tells.
_TORCH_FUNCTIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    _SDPA: ({"heads_first": True}, {"align": "top_left"}),
    "flex_attention": ({"heads_first": True}, {}),
    "varlen_attn": ({"lse_heads_first": True}, {}),
}

# Most attributes of a module say nothing about one call. Those with these words are likely to.
_TELLING = re.compile("alibi|causal|dropout|mask|scale|sink|softcap|soft_cap|softmax|window")


def _is_packing(value: Any) -> bool:
    """Such as Megatron's PackedSeqParams."""
    return hasattr(value, "cu_seqlens_q")


def _fields_of(value: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "_asdict"):
        return value._asdict()
    return {name: getattr(value, name) for name in dir(value) if _is_field(value, name)}


def _is_field(value: Any, name: str) -> bool:
    return not name.startswith("_") and not inspect.isroutine(getattr(value, name))


class Callee:
    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        self._bound: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        while isinstance(function, functools.partial):
            self._bound, keywords = function.args + self._bound, {**function.keywords, **keywords}
            function = function.func
        plain = inspect.unwrap(function)
        is_of_torch = str(getattr(plain, "__module__", "")).startswith("torch.")
        name = getattr(plain, "__name__", "") if is_of_torch else ""
        self.conventions, self.options = _TORCH_FUNCTIONS.get(name, ({}, {}))
        owner = next((f.__self__ for f in (function, plain) if inspect.ismethod(f)), function)
        self._owner = None if inspect.isroutine(owner) or inspect.isclass(owner) else owner

        parameters = self._parameters(function)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._defaults.update(keywords)
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if name == _SDPA:
            self._positional = _SDPA_PARAMETERS
        elif not self._positional:
            # Libraries agree on no more than this: a convolution's second argument may be a cache.
            inputs = list(signature.inputs)
            self._positional = inputs[: 3 if inputs[:3] == ["q", "k", "v"] else 1]

    @staticmethod
    def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
        owner: Any = getattr(function, "__self__", None)
        torch = sys.modules.get("torch")
        if torch and torch.autograd.Function in getattr(owner, "__mro__", ()):
            takes_context = owner.setup_context is torch.autograd.Function.setup_context
            return list(parameters_of(owner).values())[takes_context:]
        with contextlib.suppress(ValueError):  # Built-in functions may not tell.
            return list(parameters_of(function).values())
        return []

    def positional_names(self, count: int) -> list[str]:
        """Of a call's first `count` arguments. One without a name has its number."""
        return self._names(len(self._bound) + count)[len(self._bound) :]

    def _names(self, count: int) -> list[str]:
        return [*self._positional, *map(str, range(len(self._positional), count))][:count]

    def told(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        of_interest: Collection[str],
        ignored: Collection[str],
    ) -> list[dict[str, Any]]:
        """Its state, its defaults and what it was passed. Each overrides those before it."""
        args = self._bound + args
        passed = {**dict(zip(self._names(len(args)), args, strict=True)), **kwargs}
        defaults = {name: value for name, value in self._defaults.items() if name not in passed}
        layers = [self._state(of_interest), defaults, passed]
        for layer in layers:
            for name, value in list(layer.items()):
                if name not in ignored and _is_packing(value):
                    del layer[name]
                    layer.update({k: v for k, v in _fields_of(value).items() if v is not None})
        return layers

    @property
    def weights(self) -> dict[str, Any]:
        """A module's own table of parameters. Its method uses whatever is put there."""
        return getattr(self._owner, "_parameters", {})

    @property
    def is_transformer_engine(self) -> bool:
        return hasattr(self._owner, "qkv_format") and hasattr(self._owner, "attn_mask_type")

    def _state(self, of_interest: Collection[str]) -> dict[str, Any]:
        owner, state = self._owner, {}
        if owner is None:
            return {}
        for name in dir(owner):
            if name.startswith("_") or not (name in of_interest or _TELLING.search(name)):
                continue
            value = getattr(owner, name, None)
            if "dropout" in name:
                value = getattr(value, "p", value) if getattr(owner, "training", True) else 0
            if name in of_interest or not callable(value):
                state[name] = value
        if self.is_transformer_engine and hasattr(owner, "unfused_attention"):
            state["softmax_scale"] = owner.unfused_attention.softmax_scale  # It keeps none itself.
        return state
