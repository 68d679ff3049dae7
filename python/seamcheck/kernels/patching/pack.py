"""Where the sequences of one call of a model lie. It is worked out once, for all layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers.utils.import_utils import is_tracing

from ...core.errors import InvalidInput, Unsupported
from .._arguments import Tensor, index
from ..rows import partition

# In place of a pack, for a call that is left to transformers.
CACHED = "cached"
PACK_KEYWORDS = (
    *("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens_q_padded", "seq_idx", "group"),
    "cu_seqlens",  # It is refused, whereas transformers would ignore it.
)


def _refuse_if(condition: Tensor | bool, message: str, error: type = Unsupported) -> None:
    """A tensor is tested on its device, so that nothing waits for it."""
    if not isinstance(condition, bool) and (is_tracing(condition) or not condition.is_cpu):
        torch._assert_async(~condition, message)
    elif condition:
        raise error(message)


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
    has_holes: Tensor | bool = False  # Whether the mask hides tokens inside a sequence.

    def refuse_holes(self, layer: Any) -> None:
        """For a layer to which a hidden token still counts, as it does for a window or a state."""
        _refuse_if(
            self.has_holes,
            f"a patched {type(layer).__name__} cannot take an attention_mask that hides tokens "
            "inside a sequence",
        )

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
        return rows if self.order is None else rows.index_select(0, self.order.to(rows.device))

    def batch(self, rows: Tensor) -> Tensor:
        if self.order is not None:
            rows = torch.empty_like(rows).index_copy(0, self.order.to(rows.device), rows)
        return rows.unflatten(0, self.shape)

    def positions(self, device: torch.device) -> Tensor:
        """They count from 0 in each sequence, and are 0 in padding."""
        offsets = self.cu_seqlens.to(device, non_blocking=True)
        padded = self.cu_seqlens_padded
        starts = offsets if padded is None else padded.to(device, non_blocking=True)
        rows = torch.arange(_tokens(self.shape, self.group), device=device)
        sequences = torch.searchsorted(starts.long(), rows, right=True) - 1
        positions = rows - starts[sequences]
        positions = positions * (positions < F.pad(offsets.diff(), (0, 1))[sequences])
        if self.group is not None:
            positions = partition(positions, **self.layout)
        return self.batch(positions)


def _tokens(shape: tuple[int, int], group: Any) -> int:
    return shape[0] * shape[1] * (1 if group is None else group.size())


def require_pack(layer: Any, given: Any) -> Pack | None:
    """None if transformers' own code is to run. An unpatched model may share a patched config."""
    if given is None and getattr(layer, "_seamcheck_needs_pack", False):
        raise Unsupported(
            f"a patched {type(layer).__name__} did not get the keywords of its decoder, and so "
            "cannot know where the sequences lie; call the model or its decoder"
        )
    return given if isinstance(given, Pack) else None


def _restarts(axes: Tensor, follows: Tensor, has_mask: bool) -> Tensor:
    """For each token that `follows` another in its row, whether it starts a sequence."""
    positions = axes[0]  # Of four axes, the first is that of the text.
    places = torch.arange(len(positions), device=axes.device)
    row_starts = F.pad(places[1:] * ~follows, (1, 0)).cummax(0).values
    is_first = ((positions == 0) | (positions == positions[row_starts]))[1:]
    steps = positions.diff()
    if len(axes) == 3:  # Within an image the axes differ, and positions may fall and jump.
        is_text = (axes == positions).all(0)
        steps = (positions[1:] - axes.amin(0)[:-1]).clamp(max=1)
        steps = steps.where(is_text[1:] & (is_text[:-1] | is_first), 1)
    if not has_mask:  # This is transformers' rule.
        return steps != 1
    # Under a mask transformers sees one sequence, though collators give packs a mask of ones.
    restarts = follows & is_first & (steps < 1)
    if not (follows & ~restarts & (steps != 1)).any():
        return restarts
    if ((follows & (steps < 0)) | (restarts & (positions[1:] == 0))).any():
        raise Unsupported(
            "under an attention_mask, the position_ids of a pack must rise by 1 from the same "
            "start in each sequence; pass seq_idx or cu_seq_lens_q to say where the sequences start"
        )
    return torch.zeros_like(restarts)


def is_packed(arguments: Mapping[str, Any], inputs: Tensor) -> bool:
    """For a call that may have a cache, whose mask then covers earlier tokens too."""
    if any(arguments.get(name) is not None for name in PACK_KEYWORDS):
        return True
    mask, (batch, tokens) = arguments.get("attention_mask"), inputs.shape[:2]
    if tokens == 1 or arguments.get("position_ids") is None:
        return False
    if not (mask is None or (torch.is_tensor(mask) and mask.dim() == 2)):
        return False
    # With a cache as with a mask, transformers takes a jump in the positions for no boundary.
    own = inputs.new_ones(batch, tokens) if mask is None else mask[:, -tokens:]
    try:
        sequences = len(pack_of({**arguments, "attention_mask": own}, inputs).cu_seqlens) - 1
    except Unsupported:  # The positions fall, and the call's own mask decides what that means.
        return True
    return sequences > 1 and sequences > int(own.any(1).sum())


def _pack_by_offsets(arguments: Mapping[str, Any], inputs: Tensor) -> Pack:
    """It never waits for the device, unless there is a group."""
    shape, group = (inputs.shape[0], inputs.shape[1]), arguments.get("group")
    if (mask := arguments.get("attention_mask")) is not None:
        _refuse_if(
            ~mask.bool().all(), "cu_seq_lens_q cannot go with an attention_mask that hides tokens"
        )

    offsets, padded = arguments["cu_seq_lens_q"], arguments.get("cu_seq_lens_q_padded")
    if offsets.dim() != 1 or offsets.shape[0] < 2:
        raise InvalidInput("cu_seq_lens_q must have one axis, and two entries or more")
    if padded is not None and padded.shape != offsets.shape:
        raise InvalidInput("cu_seq_lens_q_padded must have the shape of cu_seq_lens_q")
    if group is not None:  # Several ranks read the offsets on the host, so they wait once, here.
        offsets = offsets.to("cpu", copy=True)
        padded = None if padded is None else padded.to("cpu", copy=True)
    _refuse_if(
        (offsets if padded is None else padded)[-1] != _tokens(shape, group),
        "cu_seq_lens_q must end at the number of tokens in all rows and ranks; "
        "if some are padding, give a cu_seq_lens_q_padded that ends there",
        InvalidInput,
    )
    place = inputs.device if group is None else "cpu"
    return Pack(
        shape,
        index("cu_seq_lens_q", offsets).to(place),
        arguments.get("max_length_q"),
        tuple(arguments),
        cu_seqlens_padded=None
        if padded is None
        else index("cu_seq_lens_q_padded", padded).to(place),
        group=group,
        partition=arguments.get("partition", "zigzag"),
    )


def pack_of(arguments: Mapping[str, Any], inputs: Tensor) -> Pack:
    shape = (inputs.shape[0], inputs.shape[1])
    names, device = tuple(arguments), inputs.device
    positions, offsets = arguments.get("position_ids"), arguments.get("cu_seq_lens_q")
    mask = arguments.get("attention_mask")
    if mask is not None and not (torch.is_tensor(mask) and tuple(mask.shape) == shape):
        raise Unsupported(
            f"a patched model takes only an attention_mask of the shape {list(shape)}"
        )
    if arguments.get("group") is not None and (offsets is None or shape[0] != 1):
        raise InvalidInput("with a group, pass one row, and the cu_seq_lens_q of the whole pack")
    if (keys := arguments.get("cu_seq_lens_k")) is not None and keys is not offsets:
        _refuse_if(
            offsets is None
            or offsets.shape != keys.shape
            or (keys.to(offsets.device) != offsets).any(),
            "a patched model takes only a cu_seq_lens_k that equals cu_seq_lens_q",
        )
    if offsets is not None:
        return _pack_by_offsets(arguments, inputs)
    if arguments.get("cu_seq_lens_q_padded") is not None:
        raise InvalidInput("cu_seq_lens_q_padded needs cu_seq_lens_q")

    if mask is not None:
        mask = mask.bool() if is_tracing(mask) or not mask.all() else None
    order = None if mask is None else (~mask).flatten().to(torch.uint8).argsort(stable=True)
    lengths = torch.full(shape[:1], shape[1], device=device) if mask is None else mask.sum(1)
    ends = lengths.cumsum(0)
    ids = arguments.get("seq_idx")
    if order is None and ids is None and positions is None:
        return Pack(shape, F.pad(ends, (1, 0)).int(), shape[1], names)

    places = torch.arange(shape[0] * shape[1], device=device)
    sources = places if order is None else order
    is_real = places[1:] < ends[-1]
    follows = is_real & ((sources // shape[1]).diff() == 0)
    if ids is not None:
        follows = follows & (ids.expand(shape).flatten()[sources].diff() == 0)
    elif positions is not None:
        axes = (positions if positions.dim() == 3 else positions[None]).expand(-1, *shape)
        has_mask = arguments.get("attention_mask") is not None
        follows = follows & ~_restarts(axes.flatten(1)[:, sources], follows, has_mask)
    if ids is not None or positions is not None:
        ends = torch.cat([places[1:][is_real & ~follows], ends[-1:]])
    holes: Tensor | bool = False
    if order is not None:
        holes = (follows & (order.diff() != 1)).any()
        holes = holes if is_tracing(holes) else bool(holes)
    return Pack(shape, F.pad(ends, (1, 0)).int(), shape[1], names, order, has_holes=holes)
