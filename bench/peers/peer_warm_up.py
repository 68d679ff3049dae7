"""Has the peers compile their kernels while ours are checked.

Tuning a Triton peer compiles dozens of kernels, one after another. Here several processes each walk
through the peers on short inputs, compile a share of the kernels that they meet, and launch none.
cuDNN keeps its kernels in the process and for one shape, so it is run once at full length.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import multiprocessing
import os
import re
from typing import Any

TRITON_PEERS = {"qsa_attention": "mcore_bridge", "gdn": "fla"}
MOST_WORKERS = 12
SHORT_LENGTH = 1024


def blank_inputs(op: str, size: dict[str, int], tokens: int, device: str) -> dict[str, Any]:
    import torch

    def rows(*shape: int, dtype: Any = torch.bfloat16) -> Any:
        return torch.empty(tokens, *shape, dtype=dtype, device=device)

    if op == "gdn":
        keys, values = rows(size["hk"], size["k"]), rows(size["hv"], size["k"])
        gates = rows(size["hv"], dtype=torch.float32)
        state = torch.empty(1, size["hv"], size["k"], size["k"], device=device)
        groups = {"q k": keys, "v do": values, "g beta": gates, "h0 dht": state}
    else:
        ids = torch.arange(tokens // size["block_size"], device=device).expand(tokens, -1)
        queries, keys = rows(size["hq"], size["d"]), rows(size["hkv"], size["d"])
        groups = {"q do": queries, "k v": keys, "blocks": ids}
    return {name: tensor for names, tensor in groups.items() for name in names.split()}


class BlankCase:
    """Has what a peer asks of an exported configuration, from its descriptor alone."""

    def __init__(self, descriptor: str, lengths: list[int], device: str = "cuda") -> None:
        self.op, *words = descriptor.split()
        pairs = (word.split("=") for word in words)
        self.sizes = {"block_size": 4} | {key: int(text) for key, text in pairs if text.isdigit()}
        self.device = device
        self.lengths = lengths
        self.tensors = blank_inputs(self.op, self.sizes, sum(lengths), device)

    def integer(self, name: str) -> int:
        return self.sizes[name]

    def input(self, name: str) -> Any:
        return self.tensors[name].detach()


def compile_without_launching(share: int, shares: int) -> None:
    jit: Any = importlib.import_module("triton.runtime.jit").JITFunction
    tuner: Any = importlib.import_module("triton.runtime.autotuner").Autotuner
    run, calls = jit.run, itertools.count()

    def compile_own(self: Any, *arguments: Any, **options: Any) -> None:
        if next(calls) % shares == share:
            with contextlib.suppress(Exception):
                run(self, *arguments, **{**options, "warmup": True})

    def call_once(_self: Any, call: Any, **_options: Any) -> list[float]:
        call()
        return [0.0] * 3

    jit.run, tuner.do_bench = compile_own, call_once


def compile_share(descriptors: list[str], share: int, shares: int) -> None:
    """What fails here fails again when it is timed, and is reported then."""
    os.nice(10)  # The checks are needed sooner.
    # The times that the tuner sees here mean nothing, and must not be kept.
    os.environ.update(FLA_CACHE_RESULTS="0", TRITON_CACHE_AUTOTUNING="0")
    with contextlib.suppress(ImportError):
        from peer_kernels import CUDA_PEERS
        from peer_timing import step_of

        compile_without_launching(share, shares)
        for descriptor in descriptors:
            with contextlib.suppress(Exception):
                case: Any = BlankCase(descriptor, [SHORT_LENGTH])
                step_of(case, CUDA_PEERS[case.op][TRITON_PEERS[case.op]](case), "backward")()


def rehearse(descriptor: str) -> None:
    import torch
    from peer_kernels import cudnn_attention
    from peer_timing import step_of

    equal = re.search(r" lens=(\d+)(?:x(\d+))? ", descriptor)
    if descriptor.startswith("gdn "):
        importlib.import_module("fla.ops.gated_delta_rule")
    elif equal and descriptor.startswith(("attention ", "qsa_attention ")):
        case: Any = BlankCase(descriptor, [int(equal[1])] * int(equal[2] or 1))
        step_of(case, cudnn_attention(case), "backward")()
        torch.cuda.synchronize()


class WarmUp:
    def __init__(self, descriptors: list[str]) -> None:
        """For these configurations on a card. Returns once only the compilers are still busy."""
        one_of_each_size = {
            " ".join(word for word in descriptor.split() if word[0] in "hk"): descriptor
            for descriptor in descriptors
            if descriptor.split()[0] in TRITON_PEERS
        }
        shares = min(MOST_WORKERS, os.cpu_count() or 1) if one_of_each_size else 0
        self.workers = [
            multiprocessing.get_context("spawn").Process(
                target=compile_share,
                args=(list(one_of_each_size.values()), share, shares),
                daemon=True,
            )
            for share in range(shares)
        ]
        for worker in self.workers:
            worker.start()
        for descriptor in descriptors:
            with contextlib.suppress(Exception):
                rehearse(descriptor)

    def wait(self) -> None:
        for worker in self.workers:
            worker.join()
