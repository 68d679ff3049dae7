"""The recurrent layers and the indexers in transformers. Ran with 5.17.0 and 5.27.1.

`inspect.unwrap` drops the wrappers that would hand a call to a kernel library, if one is installed.
"""

import dataclasses
import inspect
from types import SimpleNamespace
from typing import Any

from ..declaring.case import Case
from ..declaring.conventions import Conventions
from .catalogue import Library, has_tokens

TRANSFORMERS = Library(("transformers", "torch"))

_BATCH = Conventions(padding_as_tokens=True)


def in_model(model: str, name: str) -> str:
    return f"transformers.models.{model}.modeling_{model}.{name}"


def _delta_rule(kernel: Any, q: Any, k: Any, v: Any, l2norm: int, **more: Any) -> Any:
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    return kernel(q, k, v, output_final_state=True, use_qk_l2norm_in_kernel=bool(l2norm), **more)


_GDN = in_model("qwen3_next", "torch_chunk_gated_delta_rule")


@TRANSFORMERS.adapter(
    "transformers:kda",
    in_model("kimi_linear", "chunk_kimi_delta_attention"),
    "gdn",
    g_per="channel",
    conventions=_BATCH,
)
@TRANSFORMERS.adapter("transformers:gdn", _GDN, "gdn", conventions=_BATCH)
def gdn(kernel: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, h0: Any, l2norm: int) -> Any:
    return _delta_rule(inspect.unwrap(kernel), q, k, v, l2norm, g=g, beta=beta, initial_state=h0)


@dataclasses.replace(TRANSFORMERS, optional=("fla-core",)).adapter(
    "transformers:gdn-packed",
    _GDN,
    "gdn",
    note="It is called as the model calls it, so a kernel library that is installed takes over.",
    refusal="can't keep packed sequences apart",
    conventions=Conventions(batch_axis=True, padding_as_tokens=True),
)
def gdn_packed(
    kernel: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, cu_seqlens: Any, l2norm: int
) -> Any:
    return _delta_rule(kernel, q, k, v, l2norm, g=g, beta=beta, cu_seqlens=cu_seqlens)[0]


@TRANSFORMERS.adapter(
    "transformers:conv",
    in_model("qwen3_next", "causal_conv1d_fn"),
    "conv1d",
    conventions=Conventions(tokens_last=True, padding_as_tokens=True),
)
def convolution(kernel: Any, x: Any, weight: Any, bias: Any, activation: str) -> Any:
    return inspect.unwrap(kernel)(x, weight, bias, None if activation == "none" else activation)


@TRANSFORMERS.adapter(
    "transformers:conv-cache",
    in_model("qwen3_next", "causal_conv1d_update"),
    "conv1d",
    gradients=False,
    w=range(2, 65),
    conventions=Conventions(tokens_last=True, wide_cache=True),
)
def cached_convolution(
    kernel: Any, x: Any, weight: Any, bias: Any, x0: Any, activation: str
) -> Any:
    cache = x.new_zeros(len(x), *weight.shape) if x0 is None else x0.clone()
    chosen = None if activation == "none" else activation
    return inspect.unwrap(kernel)(x, cache, weight, bias, chosen), cache


def _indexer_mask(states: Any) -> Any:
    """Later versions take counts of tokens, and earlier ones a causal mask."""
    import torch
    from transformers import masking_utils

    if hasattr(masking_utils, "create_compression_mask"):
        return masking_utils.create_compression_mask(None, states, None)
    batch, length, _ = states.shape
    return torch.ones(batch, length, length, dtype=torch.bool, device=states.device).tril()


@TRANSFORMERS.adapter(
    "transformers:dsa",
    in_model("deepseek_v32", "DeepseekV32Indexer"),
    "qsa_select",
    block_size=1,
)
def dsa(kernel: Any, q: Any, k_blocks: Any, weights: Any, positions: Any, topk: int) -> Any:
    import torch

    batch, length, heads, channels = q.shape
    sizes = {"index_n_heads": heads, "index_head_dim": channels, "index_topk": topk}
    indexer = kernel(SimpleNamespace(hidden_size=1, q_lora_rank=1, qk_rope_head_dim=0, **sizes), 0)
    indexer.wq_b = indexer.wk = indexer.k_norm = torch.nn.Identity()  # The case has their results.
    indexer.weights_proj.forward = lambda _: q.new_ones(q.shape[:3]) if weights is None else weights
    keys = k_blocks.view(batch, length, channels)
    ids = indexer(keys, q.flatten(2), (keys[..., :0],) * 2, _indexer_mask(keys), None)
    ids = torch.where(ids <= positions[..., None], ids, -1)  # Its attention masks those too.
    return torch.nn.functional.pad(ids, (0, topk - ids.shape[-1]), value=-1)


@TRANSFORMERS.adapter(
    "transformers:qsa",
    in_model("qwen4_exp", "Qwen4ExpTextQSAIndexer"),
    "qsa",
    note="Only the selection is judged.",
    formats="bshd",
    gradients=False,
    where=lambda case: has_tokens(case) if case.rope_dim > 0 else "it always rotates",
    conventions=Conventions(blocks="tokens", padding_as_tokens=True),
)
def qsa(
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    index_q: Any,
    index_k: Any,
    index_q_weight: Any,
    index_k_weight: Any,
    case: Case,
) -> Any:
    import torch

    batch, length, heads, channels = index_q.shape
    config = SimpleNamespace(
        hidden_size=1,
        indexer_n_heads=heads,
        indexer_kv_heads=1,
        indexer_head_dim=channels,
        indexer_budget=case.topk * case.block_size,
        indexer_compress_ratio=case.block_size,
        rms_norm_eps=case.eps,
    )
    indexer = kernel(config, layer_idx=0)
    indexer.index_qk_proj = torch.nn.Identity()  # The case's inputs are already projected.
    indexer.q_layernorm.weight.data = index_q_weight
    indexer.k_layernorm.weight.data = index_k_weight

    rates = case.rope_theta ** -(torch.arange(0, case.rope_dim, 2).double() / case.rope_dim)
    angles = (torch.arange(length)[:, None] * rates).repeat(batch, 1, 2)
    rotation = angles.cos().to(index_q), angles.sin().to(index_q)
    states = torch.cat([index_q.flatten(2), index_k], -1)
    if (mask := _indexer_mask(states)).dtype != torch.bool:
        return {"blocks": indexer(states, rotation, mask)}
    chosen = indexer(states, rotation, mask[:, None], None)[:, 0]
    return {"blocks": torch.where(chosen, torch.arange(length, device=q.device), -1)}
