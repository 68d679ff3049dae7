"""The QSA indexer of transformers. It gives the selection alone, as a mask over tokens."""

from types import SimpleNamespace

import torch
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextQSAIndexer

import seamcheck


@seamcheck.implements(
    "qsa",
    gradients=False,
    where=lambda case: case.rope_dim > 0 and sum(case.layout.padded) > 0,
    conventions=seamcheck.Conventions(blocks="tokens", padding_as_tokens=True),
    formats="bshd",
)
def indexer(q, k, v, index_q, index_k, index_q_weight, index_k_weight, case):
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
    layer = Qwen4ExpTextQSAIndexer(config, layer_idx=0)
    layer.index_qk_proj = torch.nn.Identity()  # The case's inputs are already projected.
    layer.q_layernorm.weight.data = index_q_weight
    layer.k_layernorm.weight.data = index_k_weight

    positions = torch.arange(length)
    angles = positions[:, None] * case.rope_theta ** -(
        torch.arange(0, case.rope_dim, 2, dtype=torch.float64) / case.rope_dim
    )
    angles = angles.repeat(batch, 1, 2)
    rotation = angles.cos().to(index_q.dtype), angles.sin().to(index_q.dtype)
    causal = (positions[:, None] >= positions).expand(batch, 1, length, length)
    mask = layer(torch.cat([index_q.flatten(2), index_k], dim=-1), rotation, causal, None)
    return {"blocks": torch.where(mask[:, 0], positions, -1)}
