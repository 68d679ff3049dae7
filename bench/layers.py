"""Times seamcheck.kernels from PyTorch: whole layers on a GPU, and the host's time for a call.

python3 bench/layers.py [--tokens 32768] [--rows gdn/patched gdn/fla ...]
python3 bench/layers.py --host
"""

from __future__ import annotations

import argparse
import functools
import gc
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from seamcheck import kernels

WIDTH = 2048
SIZES = {
    "num_attention_heads": 24,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SPARSE = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "num_experts": 1,
    "num_experts_per_tok": 1,
}
KINDS = ["linear_attention", "full_attention"]
# The first layer of each model is timed.
LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gdn": ("qwen3_5_text", {"layer_types": KINDS[:1], "intermediate_size": 8}),
    "dense": ("qwen3_5_text", {"layer_types": KINDS[::-1], "intermediate_size": 8}),
    "qsa": ("qwen4_exp_text", {"layer_types": KINDS[1:], **SPARSE}),
}
# transformers selects for one query at a time, so its QSA is timed only when asked for.
USUAL_ROWS = [
    *("gdn/patched", "gdn/fla"),
    *("dense/patched", "dense/fa4", "dense/transformers"),
    "qsa/patched",
]
ROWS = [*USUAL_ROWS, "gdn/transformers", "qsa/transformers"]
FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
]


class Reached(Exception):
    """Ends the model's call at its layer, with the arguments that the layer was to get."""


def with_flash_linear_attention(step: Callable[[], object]) -> Callable[[], object]:
    """Puts its two kernels in our patched layer, which copies less than transformers' layer.

    It hands the delta rule to FlashQLA if that is installed.
    """
    layout = ("cu_seqlens", "cu_seqlens_padded", "max_seqlen", "group", "partition")

    def theirs(module: str, name: str) -> Callable[..., object]:
        function = getattr(importlib.import_module(module), name)
        return lambda *tensors, **options: function(
            *tensors, **{key: value for key, value in options.items() if key not in layout}
        )

    return mock.patch.multiple(
        "seamcheck.kernels.patching.qwen",
        causal_conv1d=theirs("fla.modules.causal_conv1d", "causal_conv1d"),
        chunk_gated_delta_rule=theirs("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"),
    )(step)


def with_flash_attention_4(step: Callable[[], object]) -> Callable[[], object]:
    """Puts its kernel for a batch in our patched layer, where the pack is one sequence."""
    attend = importlib.import_module("flash_attn.cute").flash_attn_func

    def theirs(q: Any, k: Any, v: Any, *_: Any, softmax_scale: float, **__: Any) -> object:
        return attend(q[None], k[None], v[None], softmax_scale=softmax_scale, causal=True)[0][0]

    return mock.patch("seamcheck.kernels.patching.attention.flash_attn_varlen_func", theirs)(step)


PEERS = {"fla": with_flash_linear_attention, "fa4": with_flash_attention_4}


def step_of(kind: str, code: str, tokens: int, device: str) -> Callable[[], object]:
    """The forward and backward pass of the layer's token mixer, with its projections."""
    from transformers import AutoConfig, AutoModel

    model_type, sizes = LAYERS[kind]
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=8,
        hidden_size=WIDTH,
        num_hidden_layers=len(sizes["layer_types"]),
        rope_parameters=rope,
        **SIZES,
        **sizes,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModel.from_config(config, dtype=torch.bfloat16)
    if code != "transformers":
        kernels.patch(model)

    def stop(layer: Any, args: Any, keywords: Any) -> None:
        raise Reached(layer, args, keywords)

    mixer = getattr(model.layers[0], "linear_attn" if kind == "gdn" else "self_attn")
    x = torch.randn(1, tokens, WIDTH, dtype=torch.bfloat16, device=device)
    with mixer.register_forward_pre_hook(stop, with_kwargs=True), torch.no_grad():
        try:
            model(inputs_embeds=x, use_cache=False)
        except Reached as reached:
            _, args, keywords = reached.args
    keywords.pop("hidden_states", None)
    leaves = [x.requires_grad_(), *mixer.parameters()]

    def step() -> object:
        with sdpa_kernel(FASTEST_FIRST, set_priority=True):
            result = mixer(x, *args[1:], **keywords)
        y = result[0] if isinstance(result, tuple) else result
        return torch.autograd.grad(y, leaves, x.detach(), allow_unused=True)

    return PEERS[code](step) if code in PEERS else step


def seconds_of(step: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def layer_row(kind: str, code: str, tokens: int) -> str:
    # A step that takes many seconds is warmed up on fewer tokens.
    is_slow = (kind, code) == ("qsa", "transformers")
    step = step_of(kind, code, tokens, "cuda")
    (step_of(kind, code, 64, "cuda") if is_slow else step)()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    times: list[float] = []
    while len(times) < 10 and sum(times) < 1:
        times.append(seconds_of(step))
    seconds, peak = statistics.median(times), torch.cuda.max_memory_allocated()
    return f"{1e3 * seconds:.1f} | {tokens / seconds:,.0f} | {peak / 1e9:.2f}"


def time_layers(rows: list[str], tokens: int) -> None:
    print(f"{torch.cuda.get_device_name()}; one sequence of {tokens} tokens; both passes\n")
    print("| Layer | Code | ms | Tokens a second | Peak GB |\n|---|---|--:|--:|--:|")
    for kind, code in (row.split("/") for row in rows):
        try:
            figures = layer_row(kind, code, tokens)
        except (ImportError, RuntimeError) as error:  # A peer may be missing, or refuse.
            if code == "patched":
                raise
            figures = f"not timed: {str(error).splitlines()[0]} | |"
        print(f"| {kind} | {code} | {figures} |", flush=True)


def host_microseconds(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """The best of 30 rounds. A round is too short to fill the queue."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(30):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(50):
                call()
            best[name] = min(best[name], (time.perf_counter() - began) / 50 * 1e6)
            if device == "cuda":
                torch.cuda.synchronize()
    return best


def host_calls(device: str, has_gradients: bool, empty: Any) -> dict[str, Callable[[], Any]]:
    dim = 128 if device == "cuda" else 8  # On the CPU, the kernel's own time is included.
    x = torch.zeros(1, 1, dim, dtype=torch.bfloat16, device=device, requires_grad=has_gradients)
    g, taps = torch.zeros(1, 1, 1, device=device), torch.zeros(dim, 4, device=device)
    k, keys, batch = x.detach(), x.detach()[None], x.detach()[None].requires_grad_(has_gradients)
    blocks = torch.full((1, 4), -1, dtype=torch.int32, device=device)
    offsets = torch.tensor([0, 1], dtype=torch.int32, device=device)
    bind = functools.partial
    return {
        "An empty `custom_op` of three tensors": bind(empty, x, k, k),
        "`flash_attn_varlen_func`": bind(
            kernels.flash_attn_varlen_func, x, k, k, offsets, offsets, 1, 1, causal=True
        ),
        "`qsa_attention`": bind(kernels.qsa_attention, x, k, k, blocks, offsets),
        "`chunk_gated_delta_rule`": bind(
            kernels.chunk_gated_delta_rule, batch, keys, keys, g, g, cu_seqlens=offsets
        ),
        "`causal_conv1d`": bind(kernels.causal_conv1d, x, taps, cu_seqlens=offsets),
        "`roll`": bind(kernels.roll, x, offsets),
    }


def backward_of(call: Any) -> Callable[[], object]:
    """Only the first argument is a leaf, so that the engine does the same for every function."""
    result = call()
    y = result[0] if isinstance(result, tuple) else result
    return functools.partial(torch.autograd.grad, y, call.args[0], y.detach(), retain_graph=True)


def time_host(device: str) -> None:
    empty = torch.library.custom_op(
        "bench::empty",
        lambda q, k, v: torch.empty_like(q),
        mutates_args=(),
        schema="(Tensor q, Tensor k, Tensor v) -> Tensor",
    )
    empty.register_autograd(
        lambda _, dy: (empty(dy, dy, dy), None, None),
        setup_context=lambda ctx, inputs, output: None,
    )
    plain, recorded = (host_calls(device, wanted, empty) for wanted in (False, True))
    backward = {name: backward_of(call) for name, call in recorded.items()}
    with torch.autograd.set_multithreading_enabled(False):  # Waking a thread would add noise.
        columns = [host_microseconds(calls, device) for calls in (plain, recorded, backward)]
    print(f"Microseconds of the host for a call on {device}, on one token\n")
    print("| Function | No gradients | With gradients | Backward |\n|---|--:|--:|--:|")
    for name in plain:
        print(f"| {name} | {' | '.join(f'{column[name]:.0f}' for column in columns)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", action="store_true", help="time the host, with or without a GPU")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=USUAL_ROWS)
    options = parser.parse_args()
    if options.host:
        time_host("cuda" if torch.cuda.is_available() else "cpu")
    elif torch.cuda.is_available():
        time_layers(options.rows, options.tokens)
    else:
        parser.error("timing layers needs a GPU; --host does not")


if __name__ == "__main__":
    main()
