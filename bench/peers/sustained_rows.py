"""The rows of the sustained table: causal shapes in bf16, and the peers of each."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from case import Case
from our_kernels import qsa_attention
from peer_kernels import Prepare, dense_in_place_of_sparse, flashinfer, peers_of
from torch.nn import functional

TOKENS = 32768
SELECTION = {"block_size": 4, "topk": 512}
BOTH = ("forward", "forward_backward")
FORWARD, STEP = BOTH[:1], BOTH[1:]


@dataclass
class Row:
    group: str
    title: str
    case: Callable[[str], Case]  # On this device.
    directions: tuple[str, ...] = BOTH
    peers: dict[str, Prepare] | None = None  # In place of all that serve the case.

    def peers_of(self, case: Case) -> dict[str, Prepare]:
        return peers_of(case) if self.peers is None else self.peers


def pack(mean: int) -> list[int]:
    """Lengths that are spread log-normally."""
    deviation, generator = 0.8, random.Random(mean)
    lengths: list[int] = []
    while (left := TOKENS - sum(lengths)) > 0:
        drawn = mean * generator.lognormvariate(-(deviation**2) / 2, deviation)
        lengths.append(min(int(drawn) + 1, left))
    return lengths


def dense(
    title: str,
    lengths: list[int],
    heads: tuple[int, int],
    d: int,
    dv: int | None = None,
    *,
    window_left: int = -1,
    deviation: float = 1,
    deterministic: bool = False,
) -> Row:
    hq, hkv = heads

    def draw(device: str) -> Case:
        sizes = {"d": d, "dv": dv or d, "window_left": window_left}
        case = Case("attention", lengths, sizes, device, deterministic)
        case.draw(q=(hq, d), k=(hkv, d), v=(hkv, dv or d), do=(hq, dv or d))
        case.tensors["q"] *= deviation
        return case

    title = f"{hq}/{hkv}, D {d}, {title}"
    return Row("Dense attention", title, draw, STEP if deterministic else BOTH)


def on_activations(path: Path) -> list[Row]:
    """A small model's heads and its one sequence are repeated 4 times each, to fill the card."""
    saved = torch.load(path, weights_only=True, mmap=True)
    (tokens, hq, d), hkv = saved["q"].shape, saved["k"].shape[1]
    normal = dense(f"4 x {tokens}", [tokens] * 4, (4 * hq, 4 * hkv), d, saved["v"].shape[2])

    def load(device: str) -> Case:
        case = normal.case(device)
        case.tensors |= {name: saved[name].to(case.device).repeat(4, 4, 1) for name in "qkv"}
        return case

    group = "A real model's activations"
    return [
        Row(group, f"{normal.title}, {saved['source']}", load),
        Row(group, f"{normal.title}, normal data", normal.case),
    ]


def sparse_case(op: str, device: str) -> Case:
    case = Case(op, [TOKENS], SELECTION, device)
    return case.draw(q=(24, 256), k=(2, 256), v=(2, 256), do=(24, 256))


def selected(noise: float, device: str, deterministic: bool = False) -> Case:
    """Each 64 queries share their scores, but for the noise."""
    blocks = TOKENS // SELECTION["block_size"]
    scores = torch.randn(TOKENS // 64, blocks, device=device).repeat_interleave(64, 0)
    scores += noise * torch.randn_like(scores)
    complete = torch.arange(1, TOKENS + 1, device=device)[:, None] // SELECTION["block_size"]
    scores.masked_fill_(torch.arange(blocks, device=device) >= complete, -torch.inf)
    best, ids = scores.topk(SELECTION["topk"])
    case = replace(sparse_case("qsa_attention", device), deterministic=deterministic)
    case.tensors["blocks"] = ids.masked_fill(best == -torch.inf, -1).int()
    return case


def selection(hi: int, di: int) -> Row:
    def draw(device: str) -> Case:
        case = Case("qsa_select", [TOKENS], SELECTION, device).draw(q=(hi, di), k=(di,))
        case.tensors["k_blocks"] = case.tensors["k"][: TOKENS // SELECTION["block_size"]]
        return case

    sparse_forward: dict[str, Prepare] = {
        "our_sparse_forward": lambda case: replace(
            qsa_attention(selected(NOISES[0.94], case.device)), same_function=False
        )
    }
    return Row("Selection", f"{hi} heads, Di {di}", draw, FORWARD, sparse_forward)


def sparse_layer(hi: int, di: int) -> Row:
    def draw(device: str) -> Case:
        case = sparse_case("qsa", device).draw(index_q=(hi, di), index_k=(di,))
        for name in ("index_q_weight", "index_k_weight"):
            case.tensors[name] = torch.zeros(di, device=device)
        return case

    return Row("The whole sparse layer", f"{hi} heads, Di {di}", draw)


def gdn_case(lengths: list[int], l2norm: bool, device: str) -> Case:
    """Without `l2norm` it is a prefill, which has unit q and k and gives the final states."""
    case = Case("gdn", lengths, {"l2norm": l2norm, "final_state": not l2norm}, device)
    case.draw(q=(16, 128), k=(16, 128), v=(48, 128), do=(48, 128))
    g, beta = torch.rand(2, sum(case.lengths), 48, device=device)
    case.tensors.update(g=-0.1 * g, beta=beta)
    for name in () if l2norm else "qk":
        case.tensors[name] = functional.normalize(case.tensors[name], dim=-1)
    return case


def gdn(title: str, lengths: list[int]) -> list[Row]:
    training, prefill = (functools.partial(gdn_case, lengths, l2norm) for l2norm in (True, False))
    return [
        Row("Gated DeltaNet", title, training),
        Row("Gated DeltaNet", f"{title}, prefill", prefill, FORWARD, {"flashinfer": flashinfer}),
    ]


# By the overlap that it gives to neighbours among the last 64 queries.
NOISES = {0.94: 0.03, 0.43: 0.4, 0.03: 100.0}
ROWS = [
    dense("1 x 16384", [16384], (32, 8), 128),
    dense("1 x 16384, deterministic", [16384], (32, 8), 128, deterministic=True),
    dense("1 x 16384, scores of deviation 4", [16384], (32, 8), 128, deviation=4),
    dense("8 x 4093", [4093] * 8, (32, 8), 128),
    dense("64 x 512", [512] * 64, (32, 8), 128),
    dense("pack of mean 600", pack(600), (32, 8), 128),
    dense("pack of mean 50", pack(50), (32, 8), 128),
    dense("1 x 8192", [8192], (24, 2), 256),
    dense("1 x 16384", [16384], (32, 8), 64),
    dense("1 x 16384, window 128", [16384], (64, 8), 64, window_left=127),
    dense("Dv 128, 1 x 8192", [8192], (32, 32), 192, 128),
    dense("1 x 8192", [8192], (32, 32), 96),
    *gdn("1 x 32768", [TOKENS]),
    *gdn("8 x 4096", [4096] * 8),
    *gdn("pack of mean 600", pack(600)),
    *gdn("pack of mean 100", pack(100)),
    *(
        Row(
            "Sparse attention",
            f"overlap {overlap}",
            functools.partial(selected, noise),
            peers={"cudnn_dense": dense_in_place_of_sparse},
        )
        for overlap, noise in NOISES.items()
    ),
    Row(
        "Deterministic sparse attention",
        "overlap 0.94",
        functools.partial(selected, NOISES[0.94], deterministic=True),
        STEP,
        {"our_ordinary_step": lambda case: qsa_attention(replace(case, deterministic=False))},
    ),
    *(selection(hi, di) for hi, di in ((4, 128), (4, 256), (16, 256))),
    *(sparse_layer(hi, 256) for hi in (4, 16)),
]
