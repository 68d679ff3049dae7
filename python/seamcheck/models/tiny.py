"""The same architecture in small, with every kind of layer and weights that hide no leak."""

import copy
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import transformers

from ..core.errors import InvalidInput

_LAYERS = 4
_MOST_WEIGHTS = 30_000_000
_DEPTH = re.compile(r"num_hidden_layers|n_layers?|num_layers|(num_)?decoder_layers|num_blocks")
_LAYER_LIST = re.compile(r"_layer_(indices|ids)|_layers$|_idxs$")

# The first pattern that matches a setting's whole name gives its size.
_SIZES = {
    r".*vocab_size(_per_layer_input)?": 257,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim": 64,
    r"attention_hidden_size|lru_width|embedding_dim|(in|out)put_embedding_size": 64,
    r"hidden_size_per_layer_input|.*_low_rank_dim|hc_lowrank": 8,
    r"(laurel|adapter|mamba_dt|time_step)_rank": 8,
    r"(moe|expert|shared).*_(intermediate|ffn_hidden)_size": 32,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|n_inner|d_inner|dff|dim_ff|d_ff": 96,
    r"index(er)?_(n|num)_heads": 64,  # With few, many scores are exactly 0, and tie.
    r"index(er)?_head_dim": 16,
    r"index(er)?_topk|heavily_compressed_attention|index_num_local_tokens": 8,
    r"indexer_budget|index_pool_size": 16,
    r"index_block_size|index_compression": 4,
    r"index_topk_blocks|index_num_sink_tokens": 2,
    r"linear_num_key_heads": 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r".*(key_value|kv)_heads|num_query_groups": 2,
    r".*attention_heads|n_heads?|num_heads|linear_num_(value_)?heads": 4,
    r"qk_rope_head_dim|rotary_dim": 8,
    r".*head_dim|d_head|dim_head|kv_channels|mamba_d_head|mamba_headdim": 16,
    r"(mamba_)?d_state|(ssm_)?state_size|kv_lora_rank": 16,
    r"q_lora_rank|o_lora_rank": 32,
    r"mamba_d_ssm": 128,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|experts_per_token": 2,
    r"n_groups?|topk_group|num_expert_group|mamba_n_?groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"o_groups|hc_sinkhorn_iters": 2,
    r".*sliding_window(_size)?|(attention_)?window_size|.*chunk_size": 16,
    r"attn_layer_period": 4,
    r"attn_layer_offset|expert_layer_period": 2,
    r"expert_layer_offset": 1,
    r"num_nextn_predict_layers": 0,
}


_HYBRID = ["linear_attention", "full_attention"] * 2
_QSA = {
    "indexer_n_heads": 64,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}

# The defaults of these types cannot be built, or lack a kind of layer that their models have.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp": {"text_config": _QSA},
    "qwen4_exp_text": _QSA,
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}

# Sizes that these types tie to each other in ways of their own.
_TIED: dict[str, dict[str, Any]] = {
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 2},
    "dots3_note_text": {"num_key_value_heads": 4, "head_dim": 24, "per_layer_config": None},
    "falcon_h1": {"mamba_d_head": 16},
    "hrm_text": {"num_hidden_layers": 1, "num_layers_per_stack": None},
    "kolibri1_1": {"index_num_heads": 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": [16, 48]},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def default_config(model_type: str) -> Any:
    completion = copy.deepcopy(_COMPLETIONS.get(model_type, {}))
    return transformers.AutoConfig.for_model(model_type, **completion)


def _size_for(name: str) -> int | None:
    return next((size for names, size in _SIZES.items() if re.fullmatch(names, name)), None)


def _kept_layers(lists: Iterable[Sequence[Any]], depth: int) -> list[int]:
    """The first layer of each kind, and others from the start until there are enough."""
    # A list with many values, such as sizes that grow from layer to layer, names no kinds.
    lists = [each for each in lists if len({*map(repr, each)}) <= _LAYERS]
    kinds = [repr([each[i] for each in lists]) for i in range(depth)]
    kept = {kinds.index(kind) for kind in kinds}
    others = [i for i in range(depth) if i not in kept]
    return sorted([*kept, *others[: max(_LAYERS - len(kept), 0)]])


def _shrunk(usual: dict[str, Any]) -> dict[str, Any]:
    small, settings = dict(usual), {k: v for k, v in usual.items() if isinstance(k, str)}
    for key in ("_name_or_path", "output_attentions"):  # Some nested configurations refuse these.
        small.pop(key, None)
    depth = next((n for k, n in settings.items() if _DEPTH.fullmatch(k) and type(n) is int), 0)
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple)}
    by_layer = {key: value for key, value in lists.items() if len(value) == depth > _LAYERS}
    chosen = {k: v for k, v in lists.items() if k not in by_layer and _LAYER_LIST.search(k)}
    is_chosen = ([i in numbers for i in range(depth)] for numbers in chosen.values())
    shares_keys = [i >= depth - (settings.get("num_kv_shared_layers") or 0) for i in range(depth)]
    kept = _kept_layers([*by_layer.values(), *is_chosen, shares_keys], depth)
    for key, value in settings.items():
        size = _size_for(key)
        if key == "per_layer_config" and value:
            own = {int(layer): _shrunk(changes) for layer, changes in value.items()}
            small[key] = {new: own[old] for new, old in enumerate(kept) if old in own}
        elif isinstance(value, dict):
            small[key] = _shrunk(value)
        elif key.endswith("source_layers") and key in by_layer:
            small[key] = [kept.index(value[i] if value[i] in kept else i) for i in kept]
        elif key == "num_kv_shared_layers":
            small[key] = sum(shares_keys[i] for i in kept)
        elif key in by_layer:
            small[key] = [value[i] if size is None else min(value[i], size) for i in kept]
        elif key in chosen:
            small[key] = [kept.index(i) for i in value if i in kept] if depth else value
        elif type(value) is int and _DEPTH.fullmatch(key):
            small[key] = len(kept)
        elif type(value) is int and size is not None and value > 0:
            small[key] = size if size == 64 else min(value, size)
        elif type(value) is int and re.search(r"token_id|_index$", key):
            small[key] = value if value < 257 else 3 + value % 250
    _cut_rope_factors(settings, small)
    return {**small, **_latent_sizes(settings, small), **_TIED.get(usual.get("model_type", ""), {})}


def _latent_sizes(usual: dict[str, Any], small: dict[str, Any]) -> dict[str, Any]:
    """Latent attention has a key for each head, and a head has two parts."""
    if not (usual.get("qk_rope_head_dim") is not None and usual.get("qk_nope_head_dim")):
        return {}
    rope = small["qk_rope_head_dim"]
    sizes = {"qk_head_dim": rope + small["qk_nope_head_dim"]}
    if usual.get("head_dim") == usual["qk_rope_head_dim"]:
        sizes["head_dim"] = rope
    if usual.get("num_key_value_heads") == usual.get("num_attention_heads"):
        sizes["num_key_value_heads"] = small.get("num_attention_heads", 4)
    return {key: size for key, size in sizes.items() if key in usual}


def _head_size(settings: dict[str, Any]) -> int:
    size = settings.get("qk_rope_head_dim") or settings.get("head_dim")
    return int(size or settings["hidden_size"] // settings["num_attention_heads"])


def _cut_rope_factors(usual: dict[str, Any], small: dict[str, Any]) -> None:
    """LongRoPE has a factor for each pair of channels."""
    rope = small.get("rope_parameters") or {}
    for key in rope.keys() & {"short_factor", "long_factor"}:
        rope[key] = rope[key][: len(rope[key]) * _head_size(small) // _head_size(usual)]


def tiny_config(config: Any) -> Any:
    usual = config.to_dict()
    settings = _shrunk(usual)
    settings.pop("quantization_config", None)
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    return type(config).from_dict(settings)


def _initialise(name: str, weight: torch.Tensor) -> None:
    """Usual starting weights make attention uniform, gates shut and states short-lived."""
    sizes = [size for size in weight.shape if size > 1]
    if re.search(r"a_log", name, re.IGNORECASE):
        weight.uniform_(math.log(0.02), math.log(0.2))
    elif re.search(r"dt_(proj\.)?bias", name):
        weight.normal_(0, 0.5)
    elif len(sizes) > 1:
        weight.normal_(0, sizes[-1] ** -0.5)
    elif weight.min() == weight.max() and weight.abs().max() > 0.01:
        weight.mul_(1 + torch.randn_like(weight) / 10)
    elif weight.min() == weight.max():
        weight.add_(torch.randn_like(weight) / 10 + (0 if re.search("bias|norm", name) else 0.5))


def tiny_model(config: Any, dtype: torch.dtype, attention: str | None = None) -> Any:
    small = tiny_config(config)

    def build() -> Any:
        return transformers.AutoModelForCausalLM.from_config(
            small, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )

    with torch.device("meta"):
        count = sum(weight.numel() for weight in build().parameters())
    if count > _MOST_WEIGHTS:
        raise InvalidInput(f"{config.model_type} cannot be made tiny: {count:,} weights are left")
    model = build()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad and weight.numel():  # Others are tables, as of sines.
                _initialise(name, weight)
    return model.eval()
