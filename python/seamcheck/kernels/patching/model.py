"""Finds the layers of a model that mix tokens, and hands each call's pack to them.

Every change is to this one model, and survives copying and pickling.
"""

import functools
import inspect
from typing import Any

import torch

from ...core.errors import InvalidInput, Unsupported
from .._arguments import refuse
from . import qwen, sharded
from .attention import IMPLEMENTATIONS, needs_eager
from .methods import is_overridden, override
from .pack import CACHED, PACK_KEYWORDS, is_packed, pack_of
from .support import KINDS, SPARSE_KINDS, check

_OWN_KEYWORDS = ("group", "partition", "cu_seq_lens_q_padded")
# These tensors pass through a decoder, and mean nothing to its layers.
_IDLE_KEYWORDS = (
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
    *("max_length_q", "max_length_k", "cache_position", "token_type_ids", "mm_token_type_ids"),
)
_ENCODER_PREFIXES = ("image_", "video_", "audio_")


def _by_name(module: Any, args: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(module._seamcheck_parameters, args, strict=False)), **keywords}


def _refuse_unknown_tensors(decoder: Any, given: dict[str, Any]) -> None:
    """One may be a bias, or the offsets under another name."""
    if given.get("cu_seqlens") is not None:
        raise Unsupported("a patched model takes its offsets as cu_seq_lens_q, not as cu_seqlens")
    for name, value in given.items():
        is_known = name in decoder._seamcheck_keywords or name.startswith(_ENCODER_PREFIXES)
        if torch.is_tensor(value) and not is_known:
            refuse(**{name: True})


def _decoder_forward(decoder: Any, own: Any, /, *args: Any, **keywords: Any) -> Any:
    """The decoder's keywords reach every layer, also in a checkpoint's second run."""
    given, config = _by_name(decoder, args, keywords), decoder.config
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if inputs is None:
        return own(*args, **keywords, seamcheck_pack=CACHED)
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    use_cache = given.get("use_cache")
    is_default = use_cache is None and cache is None
    if is_default:  # Decoding by hand relies on getting a cache.
        use_cache = getattr(config, "use_cache", False) and not decoder.training
    if cache is not None or use_cache:
        # A mask that has been built already does not show that the sequences are kept apart.
        is_built = getattr(given.get("attention_mask"), "ndim", None) != 2
        if not is_packed(
            {**given, "attention_mask": None} if is_default and is_built else given, inputs
        ):
            return own(*args, **keywords, seamcheck_pack=CACHED)
        if not is_default:
            raise Unsupported("packed sequences cannot share a cache; pass use_cache=False")
    if given.get("output_attentions"):
        raise Unsupported("the kernels keep no attention weights for output_attentions")
    if config._attn_implementation not in IMPLEMENTATIONS.values():
        raise Unsupported(
            f"this patched model's attention was set to {config._attn_implementation}, which "
            "would not keep sequences apart; call patch again"
        )
    is_causal = given.get("is_causal", getattr(config, "is_causal", None))
    refuse(is_causal=is_causal is not None and not is_causal)
    _refuse_unknown_tensors(decoder, given)
    pack = pack_of(given, inputs)
    by_kind = any(kind in SPARSE_KINDS for kind in getattr(config, "layer_types", None) or ())
    # With these in place of a mask, transformers builds none of its own, which has T x T entries.
    no_mask = dict.fromkeys(KINDS) if by_kind else inputs.new_empty(0, 0, 0, 0)
    kept = {name: value for name, value in given.items() if name not in _OWN_KEYWORDS}
    kept = {**kept, "attention_mask": no_mask, "use_cache": False, "seamcheck_pack": pack}
    is_marked = given.get("cu_seq_lens_q") is not None or given.get("seq_idx") is not None
    if is_marked and given.get("position_ids") is None:
        kept["position_ids"] = pack.positions(inputs.device) + decoder._seamcheck_first_position
    if pack.group is None:
        return own(**kept)
    return sharded.call_decoder(decoder, functools.partial(own, **kept), pack.group)


def _model_forward(model: Any, own: Any, /, *args: Any, **keywords: Any) -> Any:
    given = _by_name(model, args, keywords)
    if given.get("group") is None or given.get("labels") is None:
        return own(*args, **keywords)
    return sharded.with_loss(model, own, given)


def _override_forward(module: Any, forward: Any) -> None:
    """A hook would not do, since PEFT and others call `forward` itself."""
    vars(module)["_seamcheck_parameters"] = tuple(inspect.signature(module.forward).parameters)
    override(module, forward=forward)


def _patch_decoder(decoder: Any, layers: list[Any]) -> None:
    for layer in layers:
        layer._seamcheck_needs_pack = True
        for module, stand_ins in qwen.replacements(layer):
            override(module, **stand_ins)
    _override_forward(decoder, _decoder_forward)
    decoder._seamcheck_keywords = PACK_KEYWORDS + _IDLE_KEYWORDS + decoder._seamcheck_parameters
    decoder._seamcheck_first_position = 0
    decoder._seamcheck_rotaries, decoder._seamcheck_hooks = [], []
    for path, module in decoder.named_modules():
        if hasattr(module, "create_position_ids_from_input_ids"):  # RoBERTa and its like.
            decoder._seamcheck_first_position = module.padding_idx + 1
        if sharded.scales_with_length(module):
            module._seamcheck_group = None
            override(module, forward=sharded.rotary_tables)
            decoder._seamcheck_rotaries.append(path)
        if getattr(module, "ple", None) in layers:
            # Unpickling a handle reserves its number. Otherwise a later hook could replace ours.
            decoder._seamcheck_hooks.append(
                module.register_forward_pre_hook(qwen.hand_pack_to_embedding, with_kwargs=True)
            )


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
        if module in inside and (qwen.replacements(module) or hasattr(module, "is_causal"))
    }
    if not is_overridden(decoder):
        check(decoder, layers)
        _patch_decoder(decoder, list(layers.values()))
    if not is_overridden(model):
        _override_forward(model, _model_forward)
        decoder._seamcheck_keywords += model._seamcheck_parameters
    config = decoder.config
    is_eager = "eager" in str(config._attn_implementation) or not decoder._supports_sdpa
    is_eager = is_eager or any(map(needs_eager, layers.values()))
    config._attn_implementation = IMPLEMENTATIONS["eager" if is_eager else "sdpa"]
    return list(layers)
