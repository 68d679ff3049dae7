"""Which decoders `patch` serves. One that would give wrong numbers, or no numbers, is refused."""

import dis
import inspect
from typing import Any

import torch

from ...core.errors import Unsupported
from .qwen import is_delta_net, replacements

SPARSE_KINDS = ("qwen_sparse_attention", "indexed_attention")
KINDS = ("full_attention", "sliding_attention", "linear_attention", *SPARSE_KINDS)

# With these keywords a decoder adds to its causal mask, and these options turn that on.
_MASK_KEYWORDS = {"block_sequence_ids", "or_mask_function", "and_mask_function"}
_MASK_OPTIONS = ("prefix_lm", "use_bidirectional_attention")


def _words_in_forward(module: Any) -> set[str]:
    """The variables, strings and keywords that its code uses."""
    code = inspect.unwrap(type(module).forward).__code__
    values = [each.argval for each in dis.get_instructions(code)] + list(code.co_consts)
    parts = (value if isinstance(value, tuple) else (value,) for value in values)
    return {word for part in parts for word in part if isinstance(word, str)}


def _hands_on_keywords(module: Any) -> bool:
    rest = inspect.getfullargspec(inspect.unwrap(type(module).forward)).varkw
    return rest in _words_in_forward(module)


def _check_mask(decoder: Any) -> None:
    options = {
        name: getattr(decoder.config, name)
        for name in _MASK_OPTIONS
        if hasattr(decoder.config, name)
    }
    keywords = sorted(_MASK_KEYWORDS & _words_in_forward(decoder))
    if keywords and (not options or any(options.values())):
        cause = ", ".join([name for name, is_on in options.items() if is_on] or keywords)
        raise Unsupported(f"{type(decoder).__name__}'s mask is not just causal ({cause})")


def check(decoder: Any, layers: dict[str, Any]) -> None:
    config, name = decoder.config, type(decoder).__name__
    if getattr(config, "is_encoder_decoder", False):
        raise Unsupported(f"{name} is part of an encoder-decoder, and patch serves decoders alone")
    has_delta_rule = any(map(is_delta_net, layers.values()))
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in KINDS or (kind == "linear_attention" and not has_delta_rule):
            raise Unsupported(f"{name} has layers of the kind {kind}, which patch does not serve")
    served = {part for layer in layers.values() if replacements(layer) for part in layer.modules()}
    for path, module in decoder.named_modules():
        has_state = isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) or any(
            hasattr(module, part) for part in ("A_log", "indexer")
        )
        if has_state and module not in served:
            raise Unsupported(f"{name}'s {path} mixes tokens in a way that patch does not serve")
        is_table = isinstance(module, torch.nn.Embedding)
        if is_table and "attention_mask" in inspect.signature(module.forward).parameters:
            raise Unsupported(f"{name}'s {path} reads the attention_mask, which patch replaces")
        if "forward" in vars(module) and module in layers.values() and replacements(module):
            raise Unsupported(f"{name}'s {path} has had its forward replaced; call patch first")
    is_plain = decoder._supports_attention_backend and decoder._supports_flash_attn
    if not layers or not (served or is_plain):
        raise Unsupported(f"{name} does not leave its masks to transformers' AttentionInterface")
    _check_mask(decoder)
    if not any(getattr(layer, "is_causal", True) for layer in layers.values()):
        raise Unsupported(f"{name} has no causal attention, and patch serves decoders alone")
    mixers = set(layers.values())
    for module in decoder.modules():
        is_called = type(module).forward is not torch.nn.Module.forward and module not in served
        if is_called and not mixers.isdisjoint(module.modules()) and not _hands_on_keywords(module):
            raise Unsupported(f"{type(module).__name__} does not pass its keywords to attention")
