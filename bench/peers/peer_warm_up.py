"""Fills Triton's cache while our own kernels are checked and timed.

Tuning a Triton peer compiles dozens of kernels, one after another. Here several processes each walk
through the peers on short inputs, compile a share of the kernels that they meet, and launch none.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import multiprocessing
import os
from typing import Any

TRITON_OPS = ("qsa_attention", "gdn")
MOST_WORKERS = 12
TOKENS = 1024


def short_inputs(op: str, size: dict[str, int], device: str) -> dict[str, Any]:
    import torch

    def rows(*shape: int, dtype: Any = torch.bfloat16) -> Any:
        return torch.empty(TOKENS, *shape, dtype=dtype, device=device)

    if op == "gdn":
        keys, values = rows(size["hk"], size["k"]), rows(size["hv"], size["k"])
        gates = rows(size["hv"], dtype=torch.float32)
        state = torch.empty(1, size["hv"], size["k"], size["k"], device=device)
        groups = {"q k": keys, "v do": values, "g beta": gates, "h0 dht": state}
    else:
        ids = torch.arange(TOKENS // size["block_size"], device=device).expand(TOKENS, -1)
        queries, keys = rows(size["hq"], size["d"]), rows(size["hkv"], size["d"])
        groups = {"q do": queries, "k v": keys, "blocks": ids}
    return {name: tensor for names, tensor in groups.items() for name in names.split()}


class ShortCase:
    """Has what a peer asks of an exported configuration, from its descriptor alone."""

    def __init__(self, descriptor: str, device: str = "cuda") -> None:
        self.op, *words = descriptor.split()
        pairs = (word.split("=") for word in words)
        self.sizes = {"block_size": 4} | {key: int(text) for key, text in pairs if text.isdigit()}
        self.device = device
        self.lengths = [TOKENS]
        self.tensors = short_inputs(self.op, self.sizes, device)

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
    # The times that the tuner sees here mean nothing, and must not be kept.
    os.environ.update(FLA_CACHE_RESULTS="0", TRITON_CACHE_AUTOTUNING="0")
    with contextlib.suppress(ImportError):
        from peer_kernels import CUDA_PEERS
        from peer_timing import step_of

        compile_without_launching(share, shares)
        for descriptor in descriptors:
            with contextlib.suppress(Exception):
                case: Any = ShortCase(descriptor)
                for prepare in CUDA_PEERS[case.op].values():
                    step_of(case, prepare(case), "backward")()


class WarmUp:
    def __init__(self, listing: list[str]) -> None:
        """Starts on the lines of `seamcheck_bench --list`."""
        entries = [line.split("\t") for line in listing if "\t" in line]
        one_of_each_size = {
            " ".join(word for word in descriptor.split() if word[0] in "hk"): descriptor
            for name, descriptor in entries
            if "/cuda/" in name and descriptor.split()[0] in TRITON_OPS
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
        if any("/cuda/" not in name for name, _ in entries):
            self.wait()  # Times on the processor need it idle.

    def wait(self) -> None:
        for worker in self.workers:
            worker.join()
