"""How our kernels are called through seamcheck.kernels, in the form that the peers have."""

from __future__ import annotations

from typing import Any

import torch
from case import Case
from peer_kernels import Kernel, Prepare, chunked_gdn, leaves_of

from seamcheck import kernels


def _options(case: Case, names: str) -> dict[str, Any]:
    options: dict[str, Any] = {name: case.integer(name) for name in names.split()}
    return {**options, "cu_seqlens": case.offsets(), "max_seqlen": max(case.lengths)}


def attention(case: Case) -> Kernel:
    leaves = leaves_of(case, "q k v")
    offsets, longest = case.offsets(), max(case.lengths)
    arguments: Any = (*leaves.values(), offsets, offsets, longest, longest)
    options: dict[str, Any] = {
        "causal": True,
        "window_size": (case.integer("window_left"), -1),
        "deterministic": case.deterministic,
    }
    attend = kernels.flash_attn_varlen_func
    return Kernel(lambda: (attend(*arguments, **options),), "o", leaves, (case.input("do"),))


def qsa_select(case: Case) -> Kernel:
    arguments = case.input("q"), case.input("k_blocks")
    options = _options(case, "block_size topk")
    return Kernel(lambda: (kernels.qsa_select(*arguments, **options),), "blocks")


def qsa_attention(case: Case) -> Kernel:
    leaves = leaves_of(case, "q k v")
    arguments = (*leaves.values(), case.input("blocks"))
    options = {**_options(case, "block_size"), "deterministic": case.deterministic}
    attend = kernels.qsa_attention
    return Kernel(lambda: attend(*arguments, **options)[:1], "o", leaves, (case.input("do"),))


def qsa(case: Case) -> Kernel:
    leaves = leaves_of(case, "q k v")
    indexer = (case.input(f"index_{name}") for name in ("q", "k", "q_weight", "k_weight"))
    arguments, options = (*leaves.values(), *indexer), _options(case, "block_size topk")
    return Kernel(lambda: kernels.qsa(*arguments, **options)[1:2], "o", leaves, (case.input("do"),))


def gdn(case: Case) -> Kernel:
    return chunked_gdn(case, "seamcheck.kernels", max_seqlen=max(case.lengths))


# The ops below are bound by memory. On a card their inputs are not exported, and any will do.


def _with_rows(case: Case, *sizes: str) -> tuple[torch.Tensor, tuple[torch.Tensor]]:
    row = tuple(map(case.integer, sizes))
    if "x" not in case.tensors:
        case.draw(x=row, dy=row)
    return case.input("x").requires_grad_(), (case.input("dy"),)


def qsa_compress(case: Case) -> Kernel:
    k, _ = _with_rows(case, "di")
    weight, offsets = k[0].float(), case.offsets()
    return Kernel(lambda: (kernels.qsa_compress(k, weight, offsets),), "k_blocks")


def conv1d(case: Case) -> Kernel:
    x, (dy,) = _with_rows(case, "c")
    weight = torch.randn(case.integer("c"), case.integer("w"), device=case.device)
    inputs = {"x": x[None], "weight": weight, "bias": weight[:, 0].clone()}
    inputs |= {name: case.input(name) for name in ("weight", "bias") if name in case.tensors}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    options = {**leaves, "activation": case.parameters["activation"], "cu_seqlens": case.offsets()}
    return Kernel(lambda: kernels.causal_conv1d(**options)[:1], "y", leaves, (dy[None],))


def move(case: Case) -> Kernel:
    x, upstream = _with_rows(case, "c")
    function, offsets = getattr(kernels, case.op), case.offsets()
    return Kernel(lambda: (function(x, offsets),), "y", {"x": x}, upstream)


def rope(case: Case) -> Kernel:
    x, upstream = _with_rows(case, "h", "d")
    inv_freq = torch.logspace(0, -4, case.integer("r") // 2, device=case.device)
    arguments = x, inv_freq, case.offsets()
    options = {name: case.parameters[name] for name in ("pairs", "channels")}
    return Kernel(lambda: (kernels.rope(*arguments, **options),), "y", {"x": x}, upstream)


OURS: dict[str, Prepare] = {"roll": move, "partition": move} | {
    call.__name__: call
    for call in (attention, qsa_compress, qsa_select, qsa_attention, qsa, gdn, conv1d, rope)
}
