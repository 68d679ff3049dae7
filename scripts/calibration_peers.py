"""Other people's kernels, and plain PyTorch in 16 bits, run on the inputs of exported cases."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensors = dict[str, Tensor]

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
WIDE_INPUTS = {"g", "beta", "h0", "dht", "weight", "bias"}


@dataclass
class Case:
    """A pack in thd, without padding."""

    options: dict[str, Any]
    offsets: list[int]
    key_offsets: list[int]
    inputs: Tensors

    def sequences(self) -> list[slice]:
        return [slice(*ends) for ends in itertools.pairwise(self.offsets)]

    def leaves(self, *names: str) -> list[Tensor]:
        return [self.inputs[name].requires_grad_() for name in names]

    def gradients(self) -> Tensors:
        return {f"d{name}": x.grad for name, x in self.inputs.items() if x.grad is not None}


def sdpa(backend: SDPBackend, case: Case) -> Tensors:
    """One call for each sequence."""
    leaves = case.leaves("q", "k", "v")
    outputs, lses = [], []
    for rows, ends in zip(case.sequences(), itertools.pairwise(case.key_offsets), strict=True):
        parts = (leaves[0][rows], *(x[slice(*ends)] for x in leaves[1:]))
        q, k, v = (x[None].transpose(1, 2) for x in parts)
        with sdpa_kernel(backend):
            o: Any = functional.scaled_dot_product_attention(
                q, k, v, is_causal=bool(case.options["causal"]), enable_gqa=True
            )
        lses.append(o.grad_fn._saved_logsumexp.reshape(q.shape[1], -1).T)
        outputs.append(o[0].transpose(0, 1))
    result = torch.cat(outputs)
    result.backward(case.inputs["do"])
    return {"o": result, "lse": torch.cat(lses), **case.gradients()}


def ring(case: Case, *, narrow: bool) -> Tensors:
    """A causal zigzag ring over one sequence and key head, simulated on one device.

    Each pair of ranks gives a 16-bit partial result. These are summed in the order of the ring's
    steps, in fp32 or, as in Transformer Engine, in the data's type.
    """
    cp, dtype = int(case.options["cp"]), case.inputs["q"].dtype
    if narrow:
        case.options["accumulate"] = case.options["dtype"]
    ranks = torch.arange(cp, device=case.inputs["q"].device)
    chunks = torch.arange(case.offsets[-1], device=ranks.device).view(2 * cp, -1)
    positions = torch.cat([chunks[:cp], chunks.flip(0)[:cp]], dim=1)
    q, k, v, do = (case.inputs[name][positions].float() for name in ("q", "k", "v", "do"))
    k, v, scale = k[:, :, 0], v[:, :, 0], float(case.options["scale"])

    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).float()

    def circulate(partials: Tensor) -> Tensor:
        total = torch.zeros_like(partials[:, 0])
        for step in range(cp):
            total = total + partials[ranks, (ranks - step) % cp]
            total = rounded(total) if narrow else total
        return rounded(total)

    # Ranks a and b, query i of a, head h, key j of b.
    hidden = positions[:, None, :, None, None] < positions[None, :, None, None, :]
    scores = (scale * torch.einsum("aihd,bjd->abihj", q, k)).masked_fill(hidden, -torch.inf)
    own_lse = scores.logsumexp(-1, keepdim=True)
    lse = own_lse.logsumexp(1, keepdim=True)
    own_p = rounded((scores - own_lse).exp().nan_to_num(0))
    partials = rounded(torch.einsum("abihj,bjd->abihd", own_p, v)) * (own_lse - lse).exp()
    o = circulate(rounded(partials) if narrow else partials)

    p = (scores - lse).exp()
    delta = (do * o).sum(-1)[:, None, :, :, None]
    ds = rounded(p * (torch.einsum("aihd,bjd->abihj", do, v) - delta))
    shards = {
        "o": o,
        "lse": lse[:, 0, :, :, 0],
        "dq": circulate(rounded(scale * torch.einsum("abihj,bjd->abihd", ds, k))),
        "dk": circulate(rounded(scale * torch.einsum("abihj,aihd->bajd", ds, q)))[:, :, None],
        "dv": circulate(rounded(torch.einsum("abihj,aihd->bajd", rounded(p), do)))[:, :, None],
    }
    natural_order = positions.flatten().argsort()
    return {name: x.flatten(0, 1)[natural_order] for name, x in shards.items()}


@functools.cache
def load_fla() -> dict[str, Callable[..., tuple[Tensor, Tensor]]]:
    """Its kernels, by what has a gate."""
    from fla.ops.common import chunk_o
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from triton.runtime.autotuner import Autotuner

    # The library refuses Triton 3.4 to 3.7.0 on Hopper, which miscompiles some configurations of
    # its backward pass. If this were one of them, the check would say so.
    chunk_o.TRITON_ABOVE_3_7_1 = True

    # Tuning takes minutes and changes no rounding step, so one configuration is enough.
    run = Autotuner.run

    def run_untuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.configs = [min(tuner.configs, key=lambda c: (abs(c.num_warps - 4), c.num_stages))]
        return run(tuner, *args, **kwargs)

    Autotuner.run = run_untuned
    return {"head": chunk_gated_delta_rule, "channel": chunk_kda}


def fla(case: Case) -> Tensors:
    *tokens, h0 = case.leaves("q", "k", "v", "g", "beta", "h0")
    o, ht = load_fla()[case.options.get("g_per", "head")](
        *(x[None] for x in tokens),
        initial_state=h0,
        output_final_state=True,
        use_qk_l2norm_in_kernel=bool(case.options["l2norm"]),
        cu_seqlens=torch.tensor(case.offsets, device=h0.device),
    )
    torch.autograd.backward([o[0], ht], [case.inputs["do"], case.inputs["dht"]])
    return {"o": o[0], "ht": ht, **case.gradients()}


def eager_conv1d(case: Case) -> Tensors:
    x, weight, bias = case.leaves("x", "weight", "bias")
    channels, taps = weight.shape
    parts = [
        functional.conv1d(
            functional.pad(x[rows].T, (taps - 1, 0)),
            weight[:, None].to(x.dtype),
            bias.to(x.dtype),
            groups=channels,
        ).T
        for rows in case.sequences()
    ]
    y = functional.silu(torch.cat(parts))
    y.backward(case.inputs["dy"])
    return {"y": y, **case.gradients()}


def eager_compress(case: Case) -> Tensors:
    """Rounds after every step, and takes the angles in fp32."""
    k, weight = case.inputs["k"], case.inputs["weight"]
    size, rotated = int(case.options["block_size"]), int(case.options["rope_dim"])
    exponents = torch.arange(0, rotated, 2, device=k.device) / rotated
    frequencies = 1 / float(case.options["rope_theta"]) ** exponents
    parts = []
    for rows in case.sequences():
        count = (rows.stop - rows.start) // size
        x = k[rows][: count * size].unflatten(0, (count, size)).mean(1).float()
        x = x * (x.square().mean(1, keepdim=True) + float(case.options["eps"])).rsqrt()
        x = x.to(k.dtype) * (1 + weight).to(k.dtype)
        angles = size * torch.arange(count, device=k.device)[:, None] * frequencies
        cos, sin = angles.cos().to(k.dtype), angles.sin().to(k.dtype)
        a, b = x[:, :rotated].chunk(2, dim=1)
        parts.append(torch.cat([a * cos - b * sin, b * cos + a * sin, x[:, rotated:]], dim=1))
    return {"k_blocks": torch.cat(parts)}


def eager_select(case: Case) -> Tensors:
    """Scores one sequence in fp32."""
    q, keys = case.inputs["q"].float(), case.inputs["k_blocks"].float()
    scores = torch.einsum("thd,bd->thb", q, keys).relu().sum(1) * q.shape[2] ** -0.5
    candidates = torch.arange(1, len(q) + 1, device=q.device) // int(case.options["block_size"])
    scores[torch.arange(len(keys), device=q.device) >= candidates[:, None]] = -1
    best, ids = scores.topk(int(case.options["topk"]))
    return {"blocks": ids.masked_fill(best < 0, -1)}


PEERS: dict[str, Callable[[Case], Tensors]] = {
    "cudnn": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "flash": functools.partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "ring": functools.partial(ring, narrow=False),
    "ring16": functools.partial(ring, narrow=True),
    "fla": fla,
    "fla-kda": fla,
    "eager-conv1d": eager_conv1d,
    "eager-compress": eager_compress,
    "eager-select": eager_select,
}


def add_outputs(peer: str, path: Path, device: str) -> None:
    with h5py.File(path, "r+") as file:
        dtype = DTYPES[file.attrs["dtype"]]
        inputs = {
            name: torch.from_numpy(data[()]).to(
                device, torch.float32 if name in WIDE_INPUTS else dtype
            )
            for name, data in file["inputs"].items()
        }
        offsets = file["cu_seqlens"]
        key_offsets = file.get("cu_seqlens_k", offsets)
        case = Case(dict(file.attrs), offsets[()].tolist(), key_offsets[()].tolist(), inputs)
        for name, tensor in PEERS[peer](case).items():
            file[f"outputs/{name}"] = tensor.detach().float().cpu().numpy()
        file.attrs.update(case.options, origin=peer)
