"""Each convention, against a small function that is written in it."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch

import seamcheck
from seamcheck import Conventions
from seamcheck.declaring import token_ids

FLASH = Conventions(heads_first=True, lse_base=2, padding_as_tokens=True)
RAW = Conventions(state="vk", gate="raw", beta="raw")


def flash_attention(q, k, v):
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[-1])
    scores = scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf)
    return (scores.softmax(-1) @ v.double()).to(q.dtype), scores.logsumexp(-1) / math.log(2)


def linear_gdn(q, k, v, g, beta, h0):
    """With the decay itself as its gate, and states of V x K."""
    state, outputs = h0.double(), []
    for t in range(q.shape[1]):
        query, key, value = (x[:, t, ..., None].double() for x in (q, k, v))
        state = state * g[:, t, :, None, None]
        state = state + beta[:, t, :, None, None] * (value - state @ key) @ key.mT
        outputs.append((state @ query)[..., 0] / math.sqrt(q.shape[-1]))
    return torch.stack(outputs, dim=1).to(q.dtype), state


def raw_gdn(q, k, v, g, beta, h0, A_log, dt_bias):
    log_decay = -A_log.exp() * torch.nn.functional.softplus(g.double() + dt_bias)
    return linear_gdn(q, k, v, log_decay.exp(), beta.double().sigmoid(), h0)


def judged(result):
    assert result.ok and result.summary["unsupported"] == 0, result
    return set(result.verdicts[0].details["ratios"])


def test_heads_first_base_two_and_padding_as_tokens():
    declare = seamcheck.implements(
        "attention", formats=["bshd", "sbhd"], causal=1, conventions=FLASH
    )
    cases = [f"attention format={f} lens=9,4 hq=3 d=8 causal=1 grad=1" for f in ("bshd", "sbhd")]
    assert judged(seamcheck.run(declare(flash_attention), cases=cases)) == {
        *("o", "lse", "dq", "dk", "dv")
    }


def test_padding_as_tokens_with_keys_of_their_own_length():
    @seamcheck.implements("attention", conventions=FLASH)
    def cross_attention(q, k, v, seqlens_k):
        return (q.double() @ k.double().mT / math.sqrt(q.shape[-1])).softmax(-1) @ v.double()

    case = "attention format=bshd lens=3 lens_k=7 d=8"
    assert judged(seamcheck.run(cross_attention, cases=case)) == {"o"}


def test_views_follow_the_conventions_and_reach_a_backward_pass():
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, o):
            return o.clone()

        @staticmethod
        def backward(ctx, do):
            assert (do.stride(2) == 0) == (do.shape[2] == 6)
            return do

    @seamcheck.implements("attention", causal=1, strided=True, conventions=FLASH)
    def attention(q, k, v):
        assert q.is_contiguous() == (q.shape[2] >= 6)
        return Identity.apply(flash_attention(q, k, v)[0])

    # Padding that is taken for tokens gets a gradient of 0, so the last one cannot be broadcast.
    views = [
        "4,4 memory=strided",
        "5,2 memory=fused",
        "6,6 memory=broadcast",
        "7,2 memory=broadcast",
    ]
    cases = [f"attention format=bshd hq=3 d=8 causal=1 grad=1 lens={view}" for view in views]
    assert judged(seamcheck.run(attention, cases=cases)) == {"o", "dq", "dk", "dv"}


@pytest.mark.parametrize(
    ("function", "conventions"),
    [(linear_gdn, Conventions(state="vk", gate="linear")), (raw_gdn, RAW)],
)
def test_gates_and_states(function, conventions):
    implementation = seamcheck.implements("gdn", conventions=conventions)(function)
    cases = [
        case
        for case in seamcheck.list_cases("gdn", tier="standard")
        if "expect" not in case and " data=" in case
    ]
    fills = sorted({case.split(" data=")[1].split()[0] for case in cases})
    base = "gdn format=bshd lens=19,19 hk=2 hv=2 k=8 v=16 with=h0,dht grad=1"
    for fill in ["zeros", "overshoot", "reflecting"] if conventions.beta == "raw" else []:
        fills.remove(fill)
        (verdict,) = seamcheck.run(implementation, cases=f"{base} data={fill}").verdicts
        assert verdict.status == "unsupported" and "beta of exactly 0" in verdict.reason
    result = seamcheck.run(implementation, cases=[base, *(f"{base} data={fill}" for fill in fills)])
    assert {"ht", "dg", "dbeta", "dh0"} <= judged(result)


def test_tokens_last_with_local_offsets():
    conventions = Conventions(tokens_last=True, batch_axis=True, local_offsets=True)

    @seamcheck.implements("partition", arrays="numpy", conventions=conventions)
    def partition(x, cu_seqlens, cp, rank):
        sequences = np.split(x, cu_seqlens[1:-1] * cp, axis=2)
        chunks = [np.split(sequence, 2 * cp, axis=2) for sequence in sequences]
        return np.concatenate([part[i] for part in chunks for i in (rank, -1 - rank)], axis=2)

    assert judged(seamcheck.run(partition, cases="partition lens=8,4 cp=2 c=3")) == {"y"}


def test_token_ids_as_an_input():
    @seamcheck.implements("qsa_attention", arrays="numpy", conventions=Conventions(blocks="tokens"))
    def gathering(q, k, v, blocks):
        ids = blocks[0]
        scores = np.einsum("thd,tnd->thn", q[0], k[0, ids, 0]) / math.sqrt(q.shape[-1])
        weights = np.exp(scores) * (ids >= 0)[:, None]
        total = np.maximum(weights.sum(-1, keepdims=True), 1e-30)
        return np.einsum("thn,tnd->thd", weights / total, v[0, ids, 0])[None]

    assert judged(seamcheck.run(gathering, cases="qsa_attention format=bshd lens=23 topk=2 d=8"))


@pytest.mark.parametrize("unit", ["blocks", "tokens"])
def test_ids_that_count_from_the_start_of_the_pack(tmp_path, unit):
    conventions = Conventions(blocks=unit, ids_from="pack")

    @seamcheck.implements("qsa_attention", arrays="numpy", conventions=conventions)
    def gathering(q, k, v, blocks, cu_seqlens):
        if unit == "blocks":  # Each sequence is one block, so the blocks and rows line up.
            assert blocks[[3, 7], 0].tolist() == [0, 1]
            tail = np.where(np.arange(8)[:, None] % 4 < 3, np.arange(8)[:, None] - [0, 1, 2], -1)
            tail[tail // 4 != np.arange(8)[:, None] // 4] = -1
            blocks = np.hstack([np.where(blocks < 0, -1, blocks * 4 + np.arange(4)), tail])
        scores = np.einsum("thd,tnd->thn", q, k[blocks, 0]) / math.sqrt(q.shape[-1])
        weights = np.exp(scores) * (blocks >= 0)[:, None]
        return np.einsum("thn,tnd->thd", weights / weights.sum(-1, keepdims=True), v[blocks, 0])

    assert judged(seamcheck.run(gathering, cases="qsa_attention lens=4,4 topk=1 d=8"))

    # The second sequence's last query selects its own block, and then the first sequence's.
    q, k_blocks = np.ones((4, 1, 8), "f4"), np.ones((2, 8), "f4")
    own, other = {"blocks": ([1], [0]), "tokens": ([2, 3, -1], [0, 1, -1])}[unit]
    first = {"blocks": [[-1], [0], [-1]], "tokens": [[0, -1, -1], [0, 1, -1], [2, -1, -1]]}[unit]
    values = dict(
        q=q, k_blocks=k_blocks, cu_seqlens=[0, 2, 4], block_size=2, conventions=conventions
    )
    seamcheck.save(tmp_path / "own.h5", "qsa_select", blocks=[*first, own], **values)
    assert seamcheck.check(tmp_path / "own.h5")
    select = seamcheck.capture(
        lambda q: np.array([*first, other]), "qsa_select", tmp_path, **values
    )
    with warnings.catch_warnings(record=True):
        select(q)
    assert not seamcheck.check(tmp_path / "lambda-call0-rank0.h5")


@pytest.mark.parametrize(
    ("tokens", "blocks"),
    [
        ([9, 8, 7, 6, 5, 4, -1], [1]),
        ([0, 1, 2, 3], [0]),
        ([0, 1, 2, 8, 9], None),
        ([1, 2, 3, 4, 8, 9], None),
        ([0, 1, 2, 3, 9], None),
        ([0, 1, 2, 3, 9, 9], None),
        (list(range(10)), None),
    ],
)
def test_token_ids_must_be_whole_blocks(tokens, blocks):
    arguments = np.array([tokens]), np.array([9]), 4, 1
    if blocks:
        assert token_ids.to_blocks(*arguments).tolist() == [blocks]
    else:
        with pytest.raises(seamcheck.InvalidInput, match="position 9"):
            token_ids.to_blocks(*arguments)


def test_a_dump_in_other_conventions_passes_only_if_it_declares_them(tmp_path):
    torch.manual_seed(0)
    shapes = dict(q=(1, 9, 2, 8), k=(1, 9, 2, 8), v=(1, 9, 2, 8), g=(1, 9, 2), beta=(1, 9, 2))
    inputs = {name: (torch.randn(shape) / 3).requires_grad_() for name, shape in shapes.items()}
    inputs.update(h0=torch.randn(1, 2, 8, 8), A_log=torch.randn(2), dt_bias=torch.randn(2))
    for name, conventions in {"right": RAW, "wrong": dataclasses.replace(RAW, state="kv")}.items():
        o, _ = seamcheck.capture(raw_gdn, "gdn", tmp_path / name, conventions=conventions)(**inputs)
        o.backward(torch.randn_like(o))
    assert {"ht", "dg", "dbeta"} <= judged(seamcheck.check(tmp_path / "right"))
    assert seamcheck.check(tmp_path / "wrong").exit_code == 1
