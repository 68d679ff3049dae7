"""Finds the layers of a model that mix tokens, and hands each call's pack to them.

Every change is an attribute or a hook of this one model, so it survives copying and pickling.
"""

import functools
import inspect
import re
from typing import Any

import torch

from ...core.errors import InvalidInput, Unsupported
from . import qwen
from .attention import IMPLEMENTATIONS
from .pack import is_packed, pack_of

_SPARSE_KINDS = ("qwen_sparse_attention", "indexed_attention")
_KINDS = ("full_attention", "sliding_attention", "linear_attention", *_SPARSE_KINDS)
_OWN_KEYWORDS = ("group", "partition", "cu_seq_lens_q_padded")


def _with_pack(
    parameters: tuple[str, ...], by_kind: bool, decoder: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    """A hook on the decoder. Its keywords reach every layer, also in a checkpoint's second run."""
    given = {**dict(zip(parameters, args, strict=False)), **keywords}
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if inputs is None:
        return None
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    use_cache = given.get("use_cache")
    is_default = use_cache is None and cache is None
    if is_default:  # Decoding by hand relies on getting a cache.
        use_cache = getattr(decoder.config, "use_cache", False) and not decoder.training
    if cache is not None or use_cache:
        # A mask that has been built already does not show that the sequences are kept apart.
        is_built = getattr(given.get("attention_mask"), "ndim", None) != 2
        if not is_packed(
            {**given, "attention_mask": None} if is_default and is_built else given, inputs
        ):
            return None
        if not is_default:
            raise Unsupported("packed sequences cannot share a cache; pass use_cache=False")
    if given.get("output_attentions"):
        raise Unsupported("the kernels keep no attention weights for output_attentions")
    pack = pack_of(given, inputs)
    # With these in place of a mask, transformers builds none of its own, which has T x T entries.
    no_mask = dict.fromkeys(_KINDS) if by_kind else inputs.new_empty(0, 0, 0, 0)
    kept = {name: value for name, value in given.items() if name not in _OWN_KEYWORDS}
    return (), {**kept, "attention_mask": no_mask, "use_cache": False, "seamcheck_pack": pack}


def _check_labels(model: Any, args: Any, keywords: dict[str, Any]) -> None:
    given = {name for name in ("group", "labels", "shift_labels") if keywords.get(name) is not None}
    if given == {"group", "labels"}:
        raise InvalidInput(
            "the model would shift the labels within each shard; pass shift_labels too, "
            "from seamcheck.kernels.roll(labels, ..., fill=-100)"
        )


def _is_delta_net(module: Any) -> bool:
    return re.fullmatch(r"Qwen\w+GatedDeltaNet", type(module).__name__) is not None


def _replacements(module: Any) -> list[tuple[Any, str, Any]]:
    """For a layer of a Qwen hybrid: each module, its method, and what stands in for that."""
    name = type(module).__name__
    if _is_delta_net(module):
        return [(module, "forward", functools.partial(qwen.gated_delta_net, module))]
    if re.fullmatch(r"Qwen\w+Attention", name) and hasattr(module, "indexer"):
        forward = functools.partial(qwen.sparse_attention, module, qwen.rotation_of(module))
        return [(module, "forward", forward)]
    if re.fullmatch(r"Qwen\w+PLELayer", name):
        ngrams = module.ple_embedding
        return [
            (module, "forward", functools.partial(qwen.layer_embedding, module)),
            (module, "_short_conv", functools.partial(qwen.dilated_convolution, module)),
            (ngrams, "forward", functools.partial(qwen.ngram_embedding, ngrams)),
        ]
    return []


def _check(decoder: Any, layers: dict[str, Any]) -> None:
    config, name = decoder.config, type(decoder).__name__
    if getattr(config, "is_encoder_decoder", False):
        raise Unsupported(f"{name} is part of an encoder-decoder, and patch serves decoders alone")
    has_delta_rule = any(map(_is_delta_net, layers.values()))
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _KINDS or (kind == "linear_attention" and not has_delta_rule):
            raise Unsupported(f"{name} has layers of the kind {kind}, which patch does not serve")
    served = {part for layer in layers.values() if _replacements(layer) for part in layer.modules()}
    for path, module in decoder.named_modules():
        has_state = isinstance(module, torch.nn.Conv1d | torch.nn.RNNBase) or any(
            hasattr(module, part) for part in ("A_log", "indexer")
        )
        if has_state and module not in served:
            raise Unsupported(f"{name}'s {path} mixes tokens in a way that patch does not serve")
        is_table = isinstance(module, torch.nn.Embedding)
        if is_table and "attention_mask" in inspect.signature(module.forward).parameters:
            raise Unsupported(f"{name}'s {path} reads the attention_mask, which patch replaces")
        if "forward" in vars(module) and module in layers.values() and _replacements(module):
            raise Unsupported(f"{name}'s {path} has had its forward replaced; call patch first")
    is_plain = decoder._supports_attention_backend and decoder._supports_flash_attn
    if not layers or not (served or is_plain):
        raise Unsupported(f"{name} does not leave its masks to transformers' AttentionInterface")


def patch_model(model: Any) -> list[str]:
    if not hasattr(model, "get_decoder"):
        raise InvalidInput(f"patch takes a transformers model, not {type(model).__name__}")
    decoder = model.get_decoder()
    if not hasattr(decoder, "config"):  # Some models give that name to their output projection.
        decoder = model.base_model
    inside = set(decoder.modules())
    layers = {
        name: module
        for name, module in model.named_modules()
        if module in inside and (_replacements(module) or hasattr(module, "is_causal"))
    }
    if getattr(decoder, "_seamcheck_hooks", None):
        return list(layers)
    _check(decoder, layers)

    for layer in layers.values():
        for module, method, replacement in _replacements(layer):
            setattr(module, method, replacement)
    hooks: dict[Any, Any] = {
        module: qwen.hand_pack_to_embedding
        for module in inside
        if getattr(module, "ple", None) in layers.values()
    }
    config = decoder.config
    is_eager = "eager" in str(config._attn_implementation) or not decoder._supports_sdpa
    config._attn_implementation = IMPLEMENTATIONS["eager" if is_eager else "sdpa"]
    by_kind = any(kind in _SPARSE_KINDS for kind in getattr(config, "layer_types", None) or ())
    hooks[decoder] = functools.partial(
        _with_pack, tuple(inspect.signature(decoder.forward).parameters), by_kind
    )
    hooks.setdefault(model, _check_labels)
    # Unpickling a handle reserves its number. Without that, a later hook could replace ours.
    decoder._seamcheck_hooks = [
        module.register_forward_pre_hook(hook, with_kwargs=True) for module, hook in hooks.items()
    ]
    return list(layers)
