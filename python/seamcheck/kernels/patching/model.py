"""Finds the layers of a model that mix tokens, and hands each call's pack to them.

Every change is an attribute or a hook of this one model, so it survives copying and pickling.
"""

import functools
import inspect
from typing import Any

from ...core.errors import InvalidInput, Unsupported
from .._arguments import refuse
from . import qwen
from .attention import IMPLEMENTATIONS
from .pack import CACHED, is_packed, pack_of
from .support import KINDS, SPARSE_KINDS, check

_OWN_KEYWORDS = ("group", "partition", "cu_seq_lens_q_padded")


def _with_pack(
    parameters: tuple[str, ...], decoder: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    """The decoder's keywords reach every layer, also in a checkpoint's second run."""
    given = {**dict(zip(parameters, args, strict=False)), **keywords}
    config, left_to_transformers = decoder.config, (args, {**keywords, "seamcheck_pack": CACHED})
    inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if inputs is None:
        return left_to_transformers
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
            return left_to_transformers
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
    pack = pack_of(given, inputs)
    by_kind = any(kind in SPARSE_KINDS for kind in getattr(config, "layer_types", None) or ())
    # With these in place of a mask, transformers builds none of its own, which has T x T entries.
    no_mask = dict.fromkeys(KINDS) if by_kind else inputs.new_empty(0, 0, 0, 0)
    kept = {name: value for name, value in given.items() if name not in _OWN_KEYWORDS}
    return (), {**kept, "attention_mask": no_mask, "use_cache": False, "seamcheck_pack": pack}


def _check_labels(
    parameters: tuple[str, ...], model: Any, args: Any, keywords: dict[str, Any]
) -> Any:
    values = {**dict(zip(parameters, args, strict=False)), **keywords}
    given = {name for name in ("group", "labels", "shift_labels") if values.get(name) is not None}
    if given == {"group", "labels"}:
        raise InvalidInput(
            "the model would shift the labels within each shard; pass shift_labels too, "
            "from seamcheck.kernels.roll(labels, ..., fill=-100)"
        )
    return args, keywords


def _forward(prepare: Any, module: Any, replaced: Any, /, *args: Any, **keywords: Any) -> Any:
    args, keywords = prepare(module, args, keywords)
    if replaced is not None:
        return replaced(*args, **keywords)
    return type(module).forward(module, *args, **keywords)


def _prepare_calls(module: Any, prepare: Any) -> None:
    """A hook would not do, since PEFT and others call `forward` itself."""
    own = inspect.signature(module.forward).parameters
    forward: Any = functools.partial(
        _forward, functools.partial(prepare, tuple(own)), module, vars(module).get("forward")
    )
    # generate and Trainer read it. Not every annotation can be pickled.
    forward.__signature__ = inspect.Signature(
        [each.replace(annotation=each.empty) for each in own.values()]
    )
    module.forward = forward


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
    if not hasattr(decoder, "_seamcheck_hooks"):
        check(decoder, layers)
        for layer in layers.values():
            layer._seamcheck_needs_pack = True
            for module, method, replacement in qwen.replacements(layer):
                setattr(module, method, replacement)
        _prepare_calls(decoder, _with_pack)
        # Unpickling a handle reserves its number. Without that, a later hook could replace ours.
        decoder._seamcheck_hooks = [
            module.register_forward_pre_hook(qwen.hand_pack_to_embedding, with_kwargs=True)
            for module in inside
            if getattr(module, "ple", None) in layers.values()
        ]
    if model is not decoder and "_seamcheck_checks_labels" not in vars(model):
        model._seamcheck_checks_labels = True
        _prepare_calls(model, _check_labels)
    config = decoder.config
    is_eager = "eager" in str(config._attn_implementation) or not decoder._supports_sdpa
    config._attn_implementation = IMPLEMENTATIONS["eager" if is_eager else "sdpa"]
    return list(layers)
