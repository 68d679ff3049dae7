"""Each function of seamcheck.kernels as the judge calls it, for any device."""

import subprocess
import sys

import torch

import seamcheck
from seamcheck import kernels


def _place(given):
    offsets = "cu_seqlens cu_seqlens_padded" if given["format"] == "thd" else "seqlens"
    return _pick(given, f"{offsets} group partition")


def _pick(given, names):
    return {name: given[name] for name in names.split()}


def _batch(given, *tensors):
    """flash-linear-attention gives a pack a batch axis."""
    return [tensor[None] if given["format"] == "thd" else tensor for tensor in tensors]


def attention(q, k, v, softcap, sinks, key_range, case, **given):
    options = {
        "softmax_scale": given["scale"],
        "window_size": (given["window_left"], given["window_right"]),
        "return_attn_probs": True,
        "softcap": softcap,
        "sinks": sinks,
        "key_range": key_range,
        **_pick(given, "causal deterministic group partition"),
    }
    if given["format"] == "bshd":
        o, lse, _ = kernels.flash_attn_func(q, k, v, **_pick(given, "seqlens seqlens_k"), **options)
    else:
        keys = "" if case.keys == case.layout else "_k"
        o, lse, _ = kernels.flash_attn_varlen_func(
            *(q, k, v, given["cu_seqlens"], given[f"cu_seqlens{keys}"]),
            *(given["max_seqlen"], given["max_seqlen_k"]),
            cu_seqlens_q_padded=given["cu_seqlens_padded"],
            cu_seqlens_k_padded=given[f"cu_seqlens{keys}_padded"],
            **options,
        )
    return o, lse.transpose(-1, -2)


def gdn(q, k, v, g, beta, h0, scale, l2norm, **given):
    o, ht = kernels.chunk_gated_delta_rule(
        *_batch(given, q, k, v, g, beta), scale, h0, True, l2norm, **_place(given)
    )
    return o.reshape(v.shape), ht


def conv1d(x, weight, bias, x0, activation, case, **given):
    state = None if x0 is None else torch.cat([torch.ones_like(x0[..., :1]), x0], dim=-1)
    wants_state = "xt" in case.extras or "dxt" in case.extras
    y, state = kernels.causal_conv1d(
        *_batch(given, x),
        *(weight, bias, None, state, wants_state, None if activation == "none" else activation),
        **_place(given),
    )
    return {"y": y.reshape(x.shape), "xt": state[..., 1:] if wants_state else None}


def qsa_compress(k, weight, case, **given):
    options = _pick(given, "block_size rope_dim rope_theta eps")
    blocks = sum(length // given["block_size"] for length in case.layout.lengths)
    return kernels.qsa_compress(k, weight, **options, **_place(given))[:blocks]


def qsa_select(q, k_blocks, weights, **given):
    options = _pick(given, "block_size topk") | {"weights": weights}
    return kernels.qsa_select(q, k_blocks, **options, **_place(given))


def qsa_attention(q, k, v, blocks, softcap, sinks, **given):
    options = _pick(given, "block_size scale deterministic") | {"softcap": softcap, "sinks": sinks}
    return kernels.qsa_attention(q, k, v, blocks, **options, **_place(given))


def qsa(q, k, v, index_q, index_k, index_q_weight, index_k_weight, **given):
    options = _pick(given, "block_size topk scale rope_dim rope_theta eps deterministic")
    indexer = (index_q, index_k, index_q_weight, index_k_weight)
    return kernels.qsa(q, k, v, *indexer, **options, **_place(given))


def roll(x, **given):
    return kernels.roll(x, **_pick(given, "shift fill padding"), **_place(given))


def partition(x, **given):
    place = _place(given)
    place.pop("seqlens", None)
    return kernels.partition(x, **place)


def rope(x, inv_freq, **given):
    options = _pick(given, "positions axis factor pairs channels")
    return kernels.rope(x, inv_freq, **options, **_place(given))


FUNCTIONS = [
    *(attention, gdn, conv1d, qsa_compress, qsa_select, qsa_attention, qsa, roll, partition, rope)
]
OPS = [function.__name__ for function in FUNCTIONS]


def implementation(op, device, **declared):
    computes = op not in ("roll", "partition")
    if computes:
        declared["dtypes"] = ["bf16", "fp16"] + ["fp32"] * (device == "cpu")
    if op == "attention":
        declared["align"] = "bottom_right"
    return seamcheck.implements(
        op,
        device=device,
        formats=["thd", "bshd"],
        sp=1,
        strided=True,
        deterministic=True,
        conventions=seamcheck.Conventions(zero_padding=True),
        **declared,
    )(FUNCTIONS[OPS.index(op)])


def judge_on_two_ranks(device, step):
    """Runs every `step`th case of the smoke tier. One job serves all ops, as starting is slow."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node=2", __file__, device, str(step)]
    job = subprocess.run(command, capture_output=True, text=True, check=False)
    assert job.returncode == 0 and job.stdout.count("is right") == 2 * len(OPS), (
        job.stdout + job.stderr
    )


def _judge(op, device, step):
    function = implementation(op, device, cp=[1, 2])
    valid = [case for case in seamcheck.list_cases(function, tier="smoke") if "expect=" not in case]
    alone, sharded = ([case for case in valid if f"cp={cp}" in case][::step] for cp in (1, 2))
    result = seamcheck.run(function, cases=alone + sharded)
    passed = [verdict.name for verdict in result.verdicts if verdict.status == "pass"]
    assert result and {"cp=2" in case for case in passed} == {True, False}, str(result)
    print(f"{op} is right in {len(passed)} of {len(alone + sharded)} cases", flush=True)


if __name__ == "__main__":
    for name in OPS:
        _judge(name, sys.argv[1], int(sys.argv[2]))
