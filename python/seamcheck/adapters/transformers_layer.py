"""Eager attention, rotary embeddings and the loss in transformers. Ran with 5.17.0 and 5.27.1."""

import functools
import sys
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ..core.errors import Unsupported
from ..declaring.case import Case
from ..declaring.conventions import Conventions
from .catalogue import has_tokens
from .transformers import TRANSFORMERS, in_model

_HEADS_FIRST = Conventions(heads_first=True, padding_as_tokens=True)
_IGNORED_LABEL = -100


def _eager(
    kernel: Any, q: Any, k: Any, v: Any, window: int | None, sinks: Any = None, **more: Any
) -> Any:
    import torch

    module = SimpleNamespace(
        num_key_value_groups=q.shape[1] // k.shape[1], training=False, sinks=sinks
    )
    positions = torch.arange(q.shape[2], device=q.device)
    distance = positions[:, None] - positions
    is_hidden = (distance < 0) | (distance >= (window or len(positions)))
    mask = (is_hidden.to(q.dtype) * torch.finfo(q.dtype).min)[None, None]
    return kernel(module, q, k, v, mask, **more)[0].transpose(1, 2)


@TRANSFORMERS.adapter(
    "transformers:softcap",
    in_model("gemma2", "eager_attention_forward"),
    "attention",
    causal=True,
    conventions=_HEADS_FIRST,
)
def gemma(
    kernel: Any, q: Any, k: Any, v: Any, sliding_window: int | None, scale: float, softcap: float
) -> Any:
    return _eager(kernel, q, k, v, sliding_window, scaling=scale, softcap=softcap or None)


@TRANSFORMERS.adapter(
    "transformers:sinks",
    in_model("gpt_oss", "eager_attention_forward"),
    "attention",
    causal=True,
    conventions=_HEADS_FIRST,
)
def gpt_oss(
    kernel: Any, q: Any, k: Any, v: Any, sinks: Any, sliding_window: int | None, scale: float
) -> Any:
    sinks = q.new_full([q.shape[1]], float("-inf")) if sinks is None else sinks
    return _eager(kernel, q, k, v, sliding_window, sinks, scaling=scale)


@functools.cache
def _embedding(kernel: Any, model_type: str) -> Any:
    from transformers import AutoConfig

    return kernel(AutoConfig.for_model(model_type).get_text_config())


def _rotate(embedding: Any, x: Any, inv_freq: Any, positions: Any, factor: float) -> Any:
    """YaRN and the other scalings differ from plain RoPE in the table and the factor alone."""
    embedding.inv_freq, embedding.attention_scaling = inv_freq, factor
    apply = sys.modules[type(embedding).__module__].apply_rotary_pos_emb
    return apply(x, x, *embedding(x, positions))[0]


def _turns_every_channel(case: Case) -> bool | str:
    return has_tokens(case) if case.r == case.d else "it turns every channel"


_ROPE: dict[str, Any] = {"op": "rope", "where": _turns_every_channel, "conventions": _HEADS_FIRST}


@TRANSFORMERS.adapter("transformers:rope", in_model("llama", "LlamaRotaryEmbedding"), **_ROPE)
def llama(kernel: Any, x: Any, inv_freq: Any, position_ids: Any, factor: float) -> Any:
    return _rotate(_embedding(kernel, "llama"), x, inv_freq, position_ids, factor)


@TRANSFORMERS.adapter(
    "transformers:rope-adjacent",
    in_model("cohere", "CohereRotaryEmbedding"),
    pairs="adjacent",
    **_ROPE,
)
def cohere(kernel: Any, x: Any, inv_freq: Any, position_ids: Any, factor: float) -> Any:
    return _rotate(_embedding(kernel, "cohere"), x, inv_freq, position_ids, factor)


@TRANSFORMERS.adapter(
    "transformers:mrope", in_model("qwen2_vl", "Qwen2VLRotaryEmbedding"), axes=[1, 3], **_ROPE
)
def qwen_vl(kernel: Any, x: Any, inv_freq: Any, position_ids: Any, axis: Any, factor: float) -> Any:
    embedding = _embedding(kernel, "qwen2_vl")
    columns = position_ids.reshape(len(x), x.shape[2], -1).expand(-1, -1, 3).permute(2, 0, 1)
    # Sections take the three columns in turn, so some of size 0 let them follow any order.
    chosen = [0] * len(inv_freq) if axis is None else axis.tolist()
    embedding.mrope_section = [int(own == column) for own in chosen for column in range(3)]
    return _rotate(embedding, x, inv_freq, columns, factor)


@TRANSFORMERS.adapter(
    "transformers:loss",
    "transformers.loss.loss_utils.ForCausalLMLoss",
    "loss",
    note="Its cross-entropy is made to return the case's loss for each token.",
    shift=[-1, 0],
)
def loss(kernel: Any, x: Any, mask: Any, is_real: Any, shift: int) -> Any:
    import torch

    labels = torch.where(is_real if mask is None else is_real & (mask != 0), 0, _IGNORED_LABEL)
    if (labels[:, -shift:] == _IGNORED_LABEL).all():
        raise Unsupported("when no token counts, its mean is NaN, as PyTorch's is")
    with mock.patch("torch.nn.functional.cross_entropy", torch.nn.functional.nll_loss):
        return kernel(-x[..., None], labels, vocab_size=1, shift_labels=None if shift else labels)
