"""A selection as token ids, with -1 in unused slots, in place of block ids.

`positions` has each row's position, and -1 for padding.
"""

import numpy as np

from ..core.arrays import Array
from ..core.errors import InvalidInput

_IDS_AT_ONCE = 2**17


def _tail_start(positions: Array, block_size: int) -> Array:
    return (positions[..., None] + 1) // block_size * block_size


def from_blocks(blocks: Array, positions: Array, block_size: int) -> Array:
    """The tokens of each block, and then the incomplete block that ends at the position."""
    tokens = blocks[..., None].astype(np.int64) * block_size + np.arange(block_size)
    tokens = np.where((blocks[..., None] >= 0) & (positions[..., None, None] >= 0), tokens, -1)
    tokens = tokens.reshape(*blocks.shape[:-1], blocks.shape[-1] * block_size)
    tail = _tail_start(positions, block_size) + np.arange(block_size - 1)
    tail = np.where(tail <= positions[..., None], tail, -1)
    return np.concatenate([tokens, tail], axis=-1).astype(np.int32)


def to_blocks(tokens: Array, positions: Array, block_size: int, topk: int | None) -> Array:
    """Refuses a row that is not whole blocks, with all of the tail or none of it."""
    if tokens.shape[:-1] != positions.shape:
        raise InvalidInput(f"token ids of shape {tokens.shape} need axes {positions.shape} first")
    # In pieces, since the work takes many times the memory of the ids.
    pieces = tokens.size // _IDS_AT_ONCE + 1
    rows = np.array_split(tokens.reshape(positions.size, tokens.shape[-1]), pieces)
    pairs = zip(rows, np.array_split(positions.reshape(-1), pieces), strict=True)
    blocks = np.concatenate([_rows_to_blocks(*pair, block_size, topk) for pair in pairs])
    return blocks.reshape(*positions.shape, blocks.shape[-1])


def _rows_to_blocks(tokens: Array, positions: Array, block_size: int, topk: int | None) -> Array:
    tokens = tokens.astype(np.int64)
    tail_start = _tail_start(positions, block_size)
    in_tail = (tokens >= tail_start) & (tokens <= positions[..., None])
    in_block = (tokens >= 0) & ~in_tail & (positions[..., None] >= 0)

    slots = topk or max(tokens.shape[-1] // block_size, 1)
    unused = np.iinfo(np.int64).max
    room = [(0, 0)] * (tokens.ndim - 1) + [(0, max(slots * block_size - tokens.shape[-1], 0))]
    ordered = np.sort(np.pad(np.where(in_block, tokens, unused), room, constant_values=unused))
    runs = ordered[..., : slots * block_size].reshape(*tokens.shape[:-1], slots, block_size)
    blocks = np.where(runs[..., 0] == unused, -1, runs[..., 0] // block_size)

    whole = (runs == blocks[..., None] * block_size + np.arange(block_size)).all(-1) | (blocks < 0)
    tail_length = positions + 1 - tail_start[..., 0]
    tail_sum = np.where(in_tail, tokens - tail_start, 0).sum(-1)
    whole_tail = (in_tail.sum(-1) == tail_length) & (
        2 * tail_sum == tail_length * (tail_length - 1)
    )
    sound = whole.all(-1) & (in_block.sum(-1) <= slots * block_size)
    sound &= whole_tail | ~in_tail.any(-1)
    if not sound.all():
        row = tuple(np.argwhere(~sound)[0])
        listed = np.sort(tokens[row][tokens[row] >= 0])
        raise InvalidInput(
            f"position {positions[row]} lists the tokens {np.array2string(listed, threshold=24)}, "
            f"which are not at most {slots} whole blocks of {block_size} and the tail"
        )
    return blocks.astype(np.int32)
