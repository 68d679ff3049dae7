"""How each peer is called. Arranging its inputs is done beforehand, and is not timed."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

import torch
from case import Case
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Its time and its bitmap grow with the square of the length.
MCORE_BRIDGE_TOKENS = 32768

os.environ["FLA_FLASH_QLA"] = "0"  # Or flash-linear-attention hands its work to FlashQLA.


@dataclass
class Kernel:
    """`run` gives the outputs, the main one first; `upstream` holds their gradients."""

    run: Callable[[], tuple[Tensor, ...]]
    output: str  # Our name for the main output.
    leaves: dict[str, Tensor] = field(default_factory=dict)  # What gets gradients, by our names.
    upstream: tuple[Tensor, ...] = ()
    tokens_first: Callable[[Tensor], Tensor] = lambda tensor: tensor
    same_function: bool = True  # As ours, so that the results must agree.

    def first_result(self, direction: str) -> str:
        return self.output if direction == "forward" else "d" + next(iter(self.leaves))


def leaves_of(
    case: Case, names: str, arrange: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> dict[str, Tensor]:
    return {name: arrange(case.input(name)).requires_grad_() for name in names.split()}


def attention(case: Case, backend: SDPBackend, mask: Tensor | None = None) -> Kernel:
    def heads_first(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (len(case.lengths), -1)).transpose(1, 2)

    leaves = leaves_of(case, "q k v", heads_first)

    def run() -> tuple[Tensor, ...]:
        q, k, v = leaves.values()
        with sdpa_kernel(backend):
            o = functional.scaled_dot_product_attention(
                q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=True
            )
        return (o,)

    return Kernel(run, "o", leaves, (heads_first(case.input("do")),), lambda t: t.transpose(1, 2))


def variable_length_attention(case: Case) -> Kernel:
    """By its operator, since PyTorch's `varlen_attn` is free to choose another kernel."""
    leaves = leaves_of(case, "q k v")
    offsets, longest = case.offsets(), max(case.lengths)
    left = case.integer("window_left")
    window = {"window_size_left": left, "window_size_right": 0} if left >= 0 else {}

    def run() -> tuple[Tensor, ...]:
        o, *_ = torch.ops.aten._flash_attention_forward(
            *leaves.values(),
            offsets,
            offsets,
            longest,
            longest,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            **window,
        )
        return (o,)

    return Kernel(run, "o", leaves, (case.input("do"),))


def flash_attention_4(case: Case) -> Kernel:
    package = importlib.import_module("flash_attn.cute")
    left = case.integer("window_left")
    options: dict[str, Any] = {
        "causal": True,
        "window_size": (left, 0) if left >= 0 else (None, None),
        "deterministic": case.deterministic,
    }
    if len(set(case.lengths)) == 1:
        attend, batch = package.flash_attn_func, [len(case.lengths), -1]
    else:
        attend, batch = package.flash_attn_varlen_func, [-1]
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), case.offsets())
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.lengths))
    leaves = leaves_of(case, "q k v", lambda tensor: tensor.unflatten(0, batch))
    upstream = (case.input("do").unflatten(0, batch),)
    return Kernel(lambda: attend(**leaves, **options)[:1], "o", leaves, upstream)


def dense_in_place_of_sparse(case: Case) -> Kernel:
    return replace(cudnn_attention(case), same_function=False)


def block_bitmap(case: Case) -> Tensor:
    """For one sequence: [token, block] flags of the selected blocks and of the tail's block."""
    size = case.integer("block_size")
    blocks = case.input("blocks").long()
    ends = torch.arange(1, len(blocks) + 1, device=case.device)
    tails = torch.where(ends % size != 0, ends // size, -1)
    flags = torch.zeros(
        len(blocks), 1 + -(-len(blocks) // size), dtype=torch.uint8, device=case.device
    )
    return flags.scatter_(1, 1 + torch.cat([blocks, tails[:, None]], 1), 1)[:, 1:].contiguous()


def masked_attention(case: Case) -> Kernel:
    by_token = block_bitmap(case).repeat_interleave(case.integer("block_size"), 1)
    return attention(case, SDPBackend.FLASH_ATTENTION, by_token[:, : len(by_token)].tril().bool())


@functools.cache
def mcore_bridge_kernels() -> ModuleType:
    """Loads the one file that holds the kernel, since the package imports all of Megatron."""
    path = importlib.metadata.distribution("mcore-bridge").locate_file(
        "mcore_bridge/model/modules/kernels/qsa_block_sparse_attn.py"
    )
    spec = importlib.util.spec_from_file_location("qsa_block_sparse_attn", str(path))
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def mcore_bridge(case: Case) -> Kernel:
    attend = mcore_bridge_kernels().qsa_block_sparse_attention_triton
    leaves = leaves_of(case, "q k v")
    bitmap = block_bitmap(case)
    last_keys = torch.arange(len(bitmap), dtype=torch.int32, device=case.device)
    zeros = torch.zeros_like(last_keys)
    options = case.integer("d") ** -0.5, case.integer("block_size")
    return Kernel(
        lambda: (attend(*leaves.values(), bitmap, zeros, last_keys, zeros, zeros, *options),),
        "o",
        leaves,
        (case.input("do"),),
    )


def top_k(case: Case) -> Kernel:
    q, k_blocks = case.input("q"), case.input("k_blocks")
    candidates = torch.arange(1, len(q) + 1, device=case.device) // case.integer("block_size")
    hidden = torch.arange(len(k_blocks), device=case.device) >= candidates[:, None]

    def run() -> tuple[Tensor, ...]:
        scores = torch.einsum("thd,bd->thb", q.float(), k_blocks.float()).relu_().sum(1)
        best, ids = scores.masked_fill_(hidden, -1).topk(case.integer("topk"), sorted=False)
        return (ids.masked_fill_(best < 0, -1),)

    return Kernel(run, "blocks")


def chunked_gdn(case: Case, module: str, **options: Any) -> Kernel:
    """Through any module that has flash-linear-attention's function."""
    chunked = importlib.import_module(module).chunk_gated_delta_rule
    leaves = leaves_of(case, "q k v g beta", lambda tensor: tensor[None])
    upstream = [case.input("do")[None]]
    options |= {**leaves, "use_qk_l2norm_in_kernel": bool(case.integer("l2norm"))}
    options["cu_seqlens"] = case.offsets()
    if "h0" in case.tensors:
        leaves["h0"] = options["initial_state"] = case.input("h0").requires_grad_()
        upstream.append(case.input("dht"))
    options["output_final_state"] = case.parameters.get("final_state", "h0" in case.tensors)
    return Kernel(lambda: chunked(**options)[: len(upstream)], "o", leaves, tuple(upstream))


def flashinfer(case: Case) -> Kernel:
    prefill = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    inputs = {name: case.input(name) for name in ("q", "k", "v", "g", "beta")}
    pack = {"cu_seqlens": case.offsets(torch.int64), "max_seqlen": max(case.lengths)}
    return Kernel(
        lambda: prefill(**inputs, **pack, output_final_state=True, gate_domain="log")[:1], "o"
    )


def gdn_loop(case: Case) -> Kernel:
    """The recurrence for one sequence, a token at a time and all heads at once."""
    leaves = leaves_of(case, "q k v g beta h0")
    group = case.integer("hv") // case.integer("hk")

    def run() -> tuple[Tensor, ...]:
        q, k, v, g, beta, h0 = leaves.values()
        q, k = (tensor.repeat_interleave(group, 1)[:, :, None] for tensor in (q, k))
        decay, beta = g.exp()[..., None, None], beta[..., None, None]
        state, outputs = h0[0], []
        for q_t, k_t, v_t, decay_t, beta_t in zip(q, k, v[:, :, None], decay, beta, strict=True):
            state = decay_t * state
            state = torch.baddbmm(state, k_t.mT, beta_t * (v_t - k_t @ state))
            outputs.append(q_t @ state)
        return torch.stack(outputs)[:, :, 0] * case.integer("k") ** -0.5, state[None]

    return Kernel(run, "o", leaves, (case.input("do"), case.input("dht")))


def conv1d(case: Case) -> Kernel:
    leaves = leaves_of(case, "x weight bias")

    def run() -> tuple[Tensor, ...]:
        x, weight, bias = leaves.values()
        channels, width = weight.shape
        y = functional.conv1d(x.T, weight[:, None], bias, padding=width - 1, groups=channels)
        return (functional.silu(y[:, : len(x)]).T,)

    return Kernel(run, "y", leaves, (case.input("dy"),))


def roll(case: Case) -> Kernel:
    leaves = leaves_of(case, "x")

    def run() -> tuple[Tensor, ...]:
        y = leaves["x"].roll(-1, 0)
        y[-1] = 0
        return (y,)

    return Kernel(run, "y", leaves, (case.input("dy"),))


class ZigzagShards(torch.autograd.Function):  # type: ignore[misc]
    """Each rank cuts its shard from its own tensor, and gets the whole gradient, as with our op."""

    @staticmethod
    def forward(_context: Any, *wholes: Tensor) -> tuple[Tensor, ...]:
        chunks = [whole.chunk(2 * len(wholes)) for whole in wholes]
        return tuple(torch.cat([own[rank], own[-1 - rank]]) for rank, own in enumerate(chunks))

    @staticmethod
    def backward(_context: Any, *shards: Tensor) -> tuple[Tensor, ...]:
        fronts, backs = zip(*(shard.chunk(2) for shard in shards), strict=True)
        return tuple(torch.cat(fronts + backs[::-1]) for _ in shards)


def partition(case: Case) -> Kernel:
    names = ["x", *(f"x of rank {rank}" for rank in range(1, case.cp))]
    leaves = {name: case.input("x").requires_grad_() for name in names}
    upstream = ZigzagShards.apply(*[case.input("dy")] * case.cp)
    return Kernel(lambda: ZigzagShards.apply(*leaves.values()), "y", leaves, upstream)


Prepare = Callable[[Case], Kernel]

cudnn_attention = functools.partial(attention, backend=SDPBackend.CUDNN_ATTENTION)
flash_attention = functools.partial(attention, backend=SDPBackend.FLASH_ATTENTION)

CUDA_PEERS: dict[str, dict[str, Prepare]] = {
    "qsa_select": {"pytorch": top_k},
    "qsa_attention": {"cudnn_dense": dense_in_place_of_sparse, "mcore_bridge": mcore_bridge},
    "qsa": {"cudnn_dense": dense_in_place_of_sparse},
    "gdn": {
        "fla": functools.partial(chunked_gdn, module="fla.ops.gated_delta_rule"),
        "flash_qla": functools.partial(chunked_gdn, module="flash_qla"),
    },
}

CPU_PEERS: dict[str, Prepare] = {
    "partition": partition,
    "roll": roll,
    "conv1d": conv1d,
    "attention": flash_attention,
    "qsa_select": top_k,
    "qsa_attention": masked_attention,
    "gdn": gdn_loop,
}


def attention_peers(case: Case) -> dict[str, Prepare]:
    """Those that can compute the case on a card."""
    peers: dict[str, Prepare] = {}
    if not case.deterministic:
        is_plain = len(set(case.lengths)) == 1 and case.integer("window_left") < 0
        if is_plain:
            peers["cudnn"] = cudnn_attention
        if case.integer("d") == case.integer("dv"):
            peers["flash_attention_2"] = flash_attention if is_plain else variable_length_attention
    return {**peers, "flash_attention_4": flash_attention_4}


def peers_of(case: Case) -> dict[str, Prepare]:
    """Empty for an op whose peer is a plain copy."""
    if case.device != "cuda":
        return {"pytorch": CPU_PEERS[case.op]}
    if case.op == "attention":
        return attention_peers(case)
    peers = dict(CUDA_PEERS.get(case.op, {}))
    if sum(case.lengths) > MCORE_BRIDGE_TOKENS:
        peers.pop("mcore_bridge", None)
    return peers
