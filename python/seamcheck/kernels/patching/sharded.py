"""What a model takes over all tokens of a call, and so over all ranks of a group."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from ...core.errors import Unsupported
from .._arguments import Tensor
from ..rows import roll


def scales_with_length(module: Any) -> bool:
    """Whether it is a rotary embedding that chooses its tables by the largest position."""
    if "Rotary" not in type(module).__name__ or not hasattr(module, "rope_type"):
        return False
    settings = f"{module.rope_type} {getattr(module.config, 'rope_parameters', '')}"
    return any(word in settings for word in ("dynamic", "longrope", "long_mscale"))


def rotary_tables(rotary: Any, own: Any, /, *args: Any, **keywords: Any) -> Any:
    if rotary._seamcheck_group is None:
        return own(*args, **keywords)
    return _tables_over(rotary._seamcheck_group, own, *args, **keywords)


def _tables_over(
    group: Any, own: Any, x: Tensor, position_ids: Tensor, *rest: Any, **others: Any
) -> Any:
    """The largest position of all ranks goes along as one more token."""
    largest = position_ids.max()
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    longer = torch.cat([position_ids, largest.expand(*position_ids.shape[:-1], 1)], dim=-1)
    return tree_map(lambda table: table[..., :-1, :], own(x, longer, *rest, **others))


def call_decoder(decoder: Any, call: Callable[[], Any], group: Any) -> Any:
    """A rotary embedding gets no keywords, so it holds the group during the call."""
    for path in decoder._seamcheck_rotaries:
        if "." in path:  # A checkpoint would run it again after the call.
            raise Unsupported(f"{path} scales with the length inside a layer, so it takes no group")
    rotaries = [getattr(decoder, path) for path in decoder._seamcheck_rotaries]
    for rotary in rotaries:
        rotary._seamcheck_group = group
    try:
        return call()
    finally:
        for rotary in rotaries:
            rotary._seamcheck_group = None


def with_loss(model: Any, own: Any, given: Mapping[str, Any]) -> Any:
    """The loss is this rank's share of the whole pack's.

    It is taken here, since some models pass neither shift_labels nor a count on to their loss.
    """
    if not model.can_generate():
        raise Unsupported(f"with a group, {type(model).__name__} takes no labels")
    config = model.config.get_text_config()
    has_router_loss = given.get("output_router_logits")
    if has_router_loss is None:
        has_router_loss = getattr(config, "output_router_logits", False)
    if has_router_loss:
        raise Unsupported(
            "with a group, labels cannot go with output_router_logits, as each rank would add "
            "a balancing loss of its own"
        )
    kept = {name: given[name] for name in given if name not in ("labels", "shift_labels")}
    outputs = own(**{**kept, "return_dict": True})
    labels, ignored = given.get("shift_labels"), given.get("ignore_index", -100)
    if labels is None:
        labels = roll(
            given["labels"].flatten(),
            given["cu_seq_lens_q"],
            fill=ignored,
            cu_seqlens_padded=given.get("cu_seq_lens_q_padded"),
            group=given["group"],
            partition=given.get("partition", "zigzag"),
        )[None]
    if (count := given.get("num_items_in_batch")) is None:
        count = (labels != ignored).sum().to(outputs.logits.device)
        dist.all_reduce(count, group=given["group"])
    loss = model.loss_function(
        logits=outputs.logits,
        labels=given["labels"],
        vocab_size=outputs.logits.shape[-1],
        num_items_in_batch=count,
        ignore_index=ignored,
        shift_labels=labels,
    )
    outputs = type(outputs)(loss=loss, **outputs)
    as_dict = given.get("return_dict")
    return outputs if (config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()
