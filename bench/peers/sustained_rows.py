"""The rows of sustained.py: causal shapes in bf16 on normal data, and who computes each."""

from __future__ import annotations

import functools
import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import through_pytorch
import torch
from peer_kernels import Kernel, attention_peers, dense_in_place_of_sparse, offsets_of
from torch import Tensor
from torch.nn import functional

OURS = "ours"
TOKENS = 32768
BLOCK_SIZE = 4
KEPT_BLOCKS = 512
GDN_SIZES = {"hk": 16, "hv": 48, "k": 128}
GDN_MODULES = {"fla": "fla.ops.gated_delta_rule", "flash_qla": "flash_qla"}

Contenders = dict[str, Callable[[], Kernel]]


@dataclass
class Row:
    title: str  # Its group comes before the colon.
    contenders: Callable[[str], Contenders]  # On this device. Ours come first.
    passes: tuple[str, ...] = ("forward", "step")


@dataclass
class Drawn:
    """Has what a peer asks of an exported configuration."""

    lengths: list[int]
    sizes: dict[str, int]
    device: str
    deterministic: bool = False
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def draw(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.tensors[name] = torch.randn(
                sum(self.lengths), *shape, dtype=torch.bfloat16, device=self.device
            )

    def integer(self, name: str) -> int:
        return self.sizes[name]

    def input(self, name: str) -> Tensor:
        return self.tensors[name].detach()

    def bind(self, prepares: dict[str, Callable[[Any], Kernel]]) -> Contenders:
        return {name: functools.partial(prepare, self) for name, prepare in prepares.items()}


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
    def contenders(device: str) -> Contenders:
        sizes = {"d": d, "dv": dv or d, "window_left": window_left}
        case: Any = Drawn(lengths, sizes, device, deterministic)
        hq, hkv = heads
        case.draw(q=(hq, d), k=(hkv, d), v=(hkv, dv or d), do=(hq, dv or d))
        case.tensors["q"] *= deviation
        return dict(case.bind({OURS: through_pytorch.attention, **attention_peers(case)}))

    row = Row(f"Dense: {heads[0]}/{heads[1]}, D {d}, {title}", contenders)
    row.passes = row.passes[deterministic:]
    return row


def sparse_case(device: str, deterministic: bool = False) -> Drawn:
    case = Drawn([TOKENS], {"block_size": BLOCK_SIZE}, device, deterministic)
    case.draw(q=(24, 256), k=(2, 256), v=(2, 256), do=(24, 256))
    return case


def selection(noise: float, device: str) -> Tensor:
    """Each 64 queries share their scores, but for the noise."""
    blocks = TOKENS // BLOCK_SIZE
    scores = torch.randn(TOKENS // 64, blocks, device=device).repeat_interleave(64, 0)
    scores += noise * torch.randn_like(scores)
    complete = torch.arange(1, TOKENS + 1, device=device)[:, None] // BLOCK_SIZE
    scores.masked_fill_(torch.arange(blocks, device=device) >= complete, -torch.inf)
    best, ids = scores.topk(KEPT_BLOCKS)
    return ids.masked_fill(best == -torch.inf, -1).int()


def sparse(overlap: float, noise: float, deterministic: bool = False) -> Row:
    def contenders(device: str) -> Contenders:
        case = sparse_case(device, deterministic)
        case.tensors["blocks"] = selection(noise, device)
        peers = {} if deterministic else {"cudnn_dense": dense_in_place_of_sparse}
        return case.bind({OURS: through_pytorch.qsa_attention, **peers})

    row = Row(f"Sparse: overlap {overlap}{', deterministic' * deterministic}", contenders)
    row.passes = row.passes[deterministic:]
    return row


def indexer(hi: int, di: int, whole_layer: bool) -> Row:
    def ours(case: Any) -> Kernel:
        kernels = importlib.import_module(through_pytorch.PACKAGE)
        case.draw(index_q=(hi, di), index_k=(di,))
        q, k = case.input("index_q"), case.input("index_k")
        offsets = offsets_of(case, torch.int32)
        if not whole_layer:
            keys = k[: TOKENS // BLOCK_SIZE]
            return Kernel(lambda: (kernels.qsa_select(q, keys, offsets),), "blocks")
        leaves = {name: case.input(name).requires_grad_() for name in "qkv"}
        weight = torch.zeros(di, device=case.device)
        arguments = (*leaves.values(), q, k, weight, weight, offsets)
        return Kernel(lambda: kernels.qsa(*arguments)[1:2], "o", leaves, (case.input("do"),))

    title = f"{'Sparse layer' if whole_layer else 'Selection'}: {hi} heads, Di {di}"
    row = Row(title, lambda device: sparse_case(device).bind({OURS: ours}))
    row.passes = row.passes[: 1 + whole_layer]
    return row


def gdn_case(lengths: list[int], device: str) -> Drawn:
    case = Drawn(lengths, GDN_SIZES, device)
    keys, values = ((GDN_SIZES[heads], GDN_SIZES["k"]) for heads in ("hk", "hv"))
    case.draw(q=keys, k=keys, v=values, do=values)
    g, beta = torch.rand(2, sum(case.lengths), GDN_SIZES["hv"], device=device)
    case.tensors.update(g=-0.1 * g, beta=beta)
    return case


def chunked_gdn(case: Any, module: str, **options: bool) -> Kernel:
    chunked = importlib.import_module(module).chunk_gated_delta_rule
    names = ("q", "k", "v", "g", "beta")
    leaves = {name: case.input(name)[None].requires_grad_() for name in names}
    offsets = offsets_of(case, torch.int32 if module == through_pytorch.PACKAGE else torch.int64)
    return Kernel(
        lambda: chunked(**leaves, cu_seqlens=offsets, **options)[:1],
        "o",
        leaves,
        (case.input("do")[None],),
    )


def training_gdn(title: str, lengths: list[int]) -> Row:
    prepares: dict[str, Callable[[Any], Kernel]] = {
        name: functools.partial(chunked_gdn, module=module, use_qk_l2norm_in_kernel=True)
        for name, module in {OURS: through_pytorch.PACKAGE, **GDN_MODULES}.items()
    }
    return Row(f"GDN: {title}", lambda device: gdn_case(lengths, device).bind(prepares))


def flashinfer(case: Any) -> Kernel:
    prefill = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    inputs = {name: case.input(name) for name in ("q", "k", "v", "g", "beta")}
    options = {"cu_seqlens": offsets_of(case, torch.int64), "gate_domain": "log"}
    return Kernel(lambda: prefill(**inputs, output_final_state=True, **options)[:1], "o")


def prefill_gdn(title: str, lengths: list[int]) -> Row:
    """FlashInfer takes unit q and k, and gives the final states."""

    def contenders(device: str) -> Contenders:
        case = gdn_case(lengths, device)
        for name in "qk":
            case.tensors[name] = functional.normalize(case.tensors[name], dim=-1)
        ours = functools.partial(
            chunked_gdn, module=through_pytorch.PACKAGE, output_final_state=True
        )
        return case.bind({OURS: ours, "flashinfer": flashinfer})

    return Row(f"GDN prefill: {title}", contenders, ("forward",))


GDN_PACKS = {
    "1 x 32768": [TOKENS],
    "8 x 4096": [4096] * 8,
    "pack of mean 600": pack(600),
    "pack of mean 100": pack(100),
}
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
    # The overlaps are those that the noises give, at the sequence's end.
    sparse(0.91, noise=0.03),
    sparse(0.91, noise=0.03, deterministic=True),
    sparse(0.43, noise=0.4),
    sparse(0.03, noise=100),
    *(indexer(hi, di, False) for hi, di in ((4, 128), (4, 256), (16, 256))),
    *(indexer(hi, 256, True) for hi in (4, 16)),
    *(training_gdn(*item) for item in GDN_PACKS.items()),
    *(prefill_gdn(*item) for item in GDN_PACKS.items()),
]
