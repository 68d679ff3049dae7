"""Our own kernels as a peer, called through seamcheck.kernels, to show what that costs them."""

from __future__ import annotations

import importlib

import torch
from exported import Exported
from peer_kernels import Kernel, Prepare, leaves_of, offsets_of

PACKAGE = "seamcheck.kernels"


def attention(case: Exported) -> Kernel:
    attend = importlib.import_module(PACKAGE).flash_attn_varlen_func
    leaves = leaves_of(case, "q k v")
    offsets, longest = offsets_of(case, torch.int32), max(case.lengths)
    arguments = (*leaves.values(), offsets, offsets, longest, longest)
    options = {
        "window_size": (case.integer("window_left"), -1),
        "deterministic": case.deterministic,
    }
    return Kernel(
        lambda: (attend(*arguments, causal=True, **options),), "o", leaves, (case.input("do"),)
    )


def qsa_select(case: Exported) -> Kernel:
    select = importlib.import_module(PACKAGE).qsa_select
    arguments = case.input("q"), case.input("k_blocks"), offsets_of(case, torch.int32)
    options = {name: case.integer(name) for name in ("block_size", "topk")}
    options["max_seqlen"] = max(case.lengths)
    return Kernel(lambda: (select(*arguments, **options),), "blocks")


def qsa_attention(case: Exported) -> Kernel:
    attend = importlib.import_module(PACKAGE).qsa_attention
    leaves = leaves_of(case, "q k v")
    arguments = (*leaves.values(), case.input("blocks"), offsets_of(case, torch.int32))
    options = {"block_size": case.integer("block_size"), "deterministic": case.deterministic}
    options["max_seqlen"] = max(case.lengths)
    return Kernel(lambda: attend(*arguments, **options)[:1], "o", leaves, (case.input("do"),))


def gdn(case: Exported) -> Kernel:
    chunked = importlib.import_module(PACKAGE).chunk_gated_delta_rule
    leaves = leaves_of(case, "q k v g beta", lambda tensor: tensor[None])
    h0 = case.input("h0").requires_grad_()
    pack = {"cu_seqlens": offsets_of(case, torch.int32), "max_seqlen": max(case.lengths)}
    return Kernel(
        lambda: chunked(*leaves.values(), None, h0, True, **pack),
        "o",
        {**leaves, "h0": h0},
        (case.input("do")[None], case.input("dht")),
    )


# The ops below are bound by memory. Their inputs are not exported, and their values do not matter.


def _rows(case: Exported, *sizes: str) -> torch.Tensor:
    shape = (sum(case.lengths), *map(case.integer, sizes))
    return torch.randn(shape, dtype=torch.bfloat16, device=case.device)


def conv1d(case: Exported) -> Kernel:
    convolve = importlib.import_module(PACKAGE).causal_conv1d
    weight = torch.randn(case.integer("c"), case.integer("w"), device=case.device)
    inputs = {"x": _rows(case, "c")[None], "weight": weight, "bias": weight[:, 0].clone()}
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    options = {"activation": case.word("activation"), "cu_seqlens": offsets_of(case, torch.int32)}
    upstream = (_rows(case, "c")[None],)
    return Kernel(lambda: convolve(*leaves.values(), **options)[:1], "y", leaves, upstream)


def roll(case: Exported) -> Kernel:
    shift = importlib.import_module(PACKAGE).roll
    x, offsets = _rows(case, "c").requires_grad_(), offsets_of(case, torch.int32)
    return Kernel(lambda: (shift(x, offsets),), "y", {"x": x}, (_rows(case, "c"),))


def rope(case: Exported) -> Kernel:
    turn = importlib.import_module(PACKAGE).rope
    x, offsets = _rows(case, "h", "d").requires_grad_(), offsets_of(case, torch.int32)
    inv_freq = torch.logspace(0, -4, case.integer("r") // 2, device=case.device)
    options = {name: case.word(name) for name in ("pairs", "channels")}
    upstream = (_rows(case, "h", "d"),)
    return Kernel(lambda: (turn(x, inv_freq, offsets, **options),), "y", {"x": x}, upstream)


def through_pytorch(case: Exported) -> dict[str, Prepare]:
    """Empty for a configuration of several ranks, which one process cannot run."""
    calls = (attention, qsa_select, qsa_attention, gdn, conv1d, roll, rope)
    call = {each.__name__: each for each in calls}.get(case.op)
    return {"in_pytorch": call} if call and case.cp == 1 else {}
