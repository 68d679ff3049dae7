"""Where the sequences of one call of a model lie. It is worked out once, for all layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers.utils.import_utils import is_tracing

from ...core.errors import InvalidInput, Unsupported
from .._arguments import Tensor


@dataclass(frozen=True)
class Pack:
    """The batch as one row of tokens. Under a mask, the real ones are moved to the front."""

    shape: tuple[int, int]
    cu_seqlens: Tensor
    longest: int | None
    from_caller: tuple[str, ...]  # The names of the arguments that the model got.
    order: Tensor | None = None
    cu_seqlens_padded: Tensor | None = None
    group: Any = None
    partition: str = "zigzag"

    @property
    def sharding(self) -> dict[str, Any]:
        return {"group": self.group, "partition": self.partition}

    @property
    def layout(self) -> dict[str, Any]:
        """The keywords that place the sequences, for any function but attention."""
        offsets = {"cu_seqlens": self.cu_seqlens, "cu_seqlens_padded": self.cu_seqlens_padded}
        return {**offsets, **self.sharding}

    def rows(self, batch: Tensor) -> Tensor:
        """From `[B, S, ...]` to `[T, ...]`."""
        rows = batch.flatten(0, 1)
        return rows if self.order is None else rows.index_select(0, self.order)

    def batch(self, rows: Tensor) -> Tensor:
        if self.order is not None:
            rows = torch.empty_like(rows).index_copy(0, self.order, rows)
        return rows.unflatten(0, self.shape)


def _restarts(positions: Tensor, shape: tuple[int, int], order: Tensor | None) -> Tensor:
    """For each token but the first, whether it starts a sequence."""
    axes = positions if positions.dim() == 3 else positions[None]
    axes = axes.expand(-1, *shape).flatten(1)
    places = torch.arange(axes.shape[1], device=axes.device) if order is None else order
    axes, row = axes[:, places], places // shape[1]
    # Three axes are those of images, within which a position need not rise. A fourth comes first.
    falls = (axes[:, 1:] == 0).all(0) if len(axes) == 3 else axes[0, 1:] <= axes[0, :-1]
    return falls | (row[1:] != row[:-1])


def _padding_mask(mask: Any, shape: tuple[int, int]) -> Tensor | None:
    if mask is None:
        return None
    if not torch.is_tensor(mask) or tuple(mask.shape) != shape:
        raise Unsupported(
            f"a patched model takes only an attention_mask of the shape {list(shape)}"
        )
    return mask.bool() if is_tracing(mask) or not mask.all() else None


def is_packed(arguments: Mapping[str, Any], inputs: Tensor) -> bool:
    """For a call that may have a cache, whose mask then covers earlier tokens too."""
    if any(arguments.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx", "group")):
        return True
    mask, (batch, tokens) = arguments.get("attention_mask"), inputs.shape[:2]
    if tokens == 1 or not (mask is None or (torch.is_tensor(mask) and mask.dim() == 2)):
        return False
    own = {**arguments, "attention_mask": None if mask is None else mask[:, -tokens:]}
    return len(pack_of(own, inputs).cu_seqlens) - 1 > batch


def pack_of(arguments: Mapping[str, Any], inputs: Tensor) -> Pack:
    shape = (inputs.shape[0], inputs.shape[1])
    names, device = tuple(arguments), inputs.device
    positions, offsets = arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
    group, padded = arguments.get("group"), arguments.get("cu_seq_lens_q_padded")
    mask = _padding_mask(arguments.get("attention_mask"), shape)
    if group is not None and (offsets is None or positions is None or shape[0] != 1):
        raise InvalidInput(
            "with a group, pass one row, its position_ids, and the cu_seq_lens_q of the whole pack"
        )
    if offsets is not None:
        if mask is not None:
            raise Unsupported("cu_seq_lens_q cannot go with an attention_mask that hides tokens")
        # Several ranks read the offsets on the host, so the device is waited for once, here.
        place = device if group is None else "cpu"
        return Pack(
            shape,
            offsets.to(place, torch.int32),
            arguments.get("max_length_q"),
            names,
            cu_seqlens_padded=None if padded is None else padded.to(place, torch.int32),
            group=group,
            partition=arguments.get("partition", "zigzag"),
        )
    if padded is not None:
        raise InvalidInput("cu_seq_lens_q_padded needs cu_seq_lens_q")

    order = None if mask is None else (~mask).flatten().to(torch.uint8).argsort(stable=True)
    lengths = torch.full(shape[:1], shape[1], device=device) if mask is None else mask.sum(1)
    ends = lengths.cumsum(0)
    if (ids := arguments.get("seq_idx")) is not None or positions is not None:
        places = torch.arange(1, shape[0] * shape[1], device=device)
        if ids is None:
            starts = _restarts(positions, shape, order)
        else:
            ids = ids + (ids.max() + 1) * torch.arange(shape[0], device=device)[:, None]
            starts = (ids.flatten() if order is None else ids.flatten()[order]).diff() != 0
        ends = torch.cat([places[starts & (places < ends[-1])], ends[-1:]])
    return Pack(shape, F.pad(ends, (1, 0)).int(), shape[1], names, order)
