"""Functions that round what should stay in fp32: each is named, and passes once it is declared."""

import math

import numpy as np
import pytest
import torch
from dumps import tensor

import seamcheck
from seamcheck import Conventions

FILLS = "normal counting peaked ahead sharp offset spiked sunken buried tiny large zeros"
EAGER = [
    f"attention format=bshd lens=131 hq=4 hkv=2 d=64 causal=1 grad=1 data={fill}"
    for fill in FILLS.split()
]


def eager_attention(q, k, v, scale):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    mask = torch.full((q.shape[2],) * 2, torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    weights = (q @ k.mT * scale + mask).softmax(-1, dtype=torch.float32)
    return weights.to(q.dtype) @ v


def attention_summed_by_tiles(q, k, v, scale, seqlens_k):
    weights = (q.float() @ k.float().mT * scale).softmax(-1)
    o = torch.zeros_like(q)
    for part, values in zip(weights.split(16, dim=-1), v.split(16, dim=-2), strict=True):
        o = (o.float() + part @ values.float()).to(q.dtype)
    return o


def gdn_rounded_at_each_token(q, k, v, g, beta):
    state, outputs = torch.zeros(*v.shape[::2], k.shape[-1], v.shape[-1], dtype=q.dtype), []
    for query, key, value, gate, strength in zip(
        *(x.float().unbind(1) for x in (q, k, v, g, beta)), strict=True
    ):
        decayed = state.float() * gate.exp()[..., None, None]
        missing = value[..., None, :] - key[..., None, :] @ decayed
        state = (decayed + strength[..., None, None] * key[..., None] * missing).to(q.dtype)
        outputs.append((query[..., None, :] @ state.float())[..., 0, :] / math.sqrt(q.shape[-1]))
    return torch.stack(outputs, dim=1).to(q.dtype)


def run(function, cases, **declared):
    op = cases[0].split()[0]
    conventions = Conventions(heads_first=op == "attention", padding_as_tokens=True, **declared)
    options = {"causal": 1} if function is eager_attention else {}
    declare = seamcheck.implements(op, formats="bshd", conventions=conventions, **options)
    return seamcheck.run(declare(function), cases=cases)


@pytest.mark.parametrize(
    ("function", "case", "convention"),
    [
        *((eager_attention, case, "score_dtype") for case in (EAGER[4], EAGER[6], EAGER[8])),
        # Of dq, only the last three rows of a long tail are past the limit.
        (
            eager_attention,
            "attention format=bshd dtype=fp16 lens=1,0,2,5,0,4,2,1,6,3,3,3,6,3,4,2,6,4,2,1,2,3 "
            "hq=8 hkv=8 d=32 causal=1 grad=1 data=offset seed=76",
            "score_dtype",
        ),
        (
            attention_summed_by_tiles,
            "attention format=bshd lens=2 lens_k=3000 hq=1 d=16 data=large",
            "sum_dtype",
        ),
        (
            gdn_rounded_at_each_token,
            "gdn format=bshd lens=8209 hv=1 k=16 data=small_updates",
            "state_dtype",
        ),
    ],
)
def test_a_rounding_fails_by_name_until_it_is_declared(function, case, convention):
    (verdict,) = run(function, [case]).verdicts
    assert verdict.details["status"] == "fail"
    assert verdict.details["diagnosis"]["cause_id"] == "precision"
    assert f"{convention}=data" in verdict.details["diagnosis"]["cause"]
    assert run(function, [case], **{convention: "data"}).summary["pass"] == 1
    others = {"score_dtype", "sum_dtype", "state_dtype"} - {convention}
    assert run(function, [case], **dict.fromkeys(others, "data")).summary["fail"] == 1


def test_declared_eager_attention_passes_on_every_fill():
    assert run(eager_attention, EAGER, score_dtype="data").summary["pass"] == len(EAGER)


def test_a_state_declared_rounded_passes_with_gradients():
    fills = ["normal", "no_decay", "slow", "fast", "small_beta", "repeated", "aligned"]
    cases = [f"gdn format=bshd lens=600 hv=1 k=16 grad=1 data={fill}" for fill in fills]
    assert run(gdn_rounded_at_each_token, cases, state_dtype="data").summary["pass"] == len(cases)


def test_a_file_declares_it_with_an_attribute(check):
    q, k, v = (torch.tensor(tensor(f"inputs/{name}")).half() for name in "qkv")
    q *= 32
    parts = zip(*(x.transpose(0, 1)[None].split([7, 11], dim=2) for x in (q, k, v)), strict=True)
    o = torch.cat([eager_attention(*part, 8**-0.5) for part in parts], dim=2)[0].transpose(0, 1)
    arrays = {"inputs/q": np.asarray(q), "outputs/o": np.asarray(o)}
    code, text = check(arrays=arrays)
    assert code == 1 and "precision" in text and "fp16" in text
    for declared in ("data", "fp16", "bf16"):
        assert check({"score_dtype": declared}, arrays)[0] == 0
    assert check({"score_dtype": "int32"}, arrays)[0] == 2


def test_an_unknown_type_is_refused():
    with pytest.raises(seamcheck.InvalidInput, match="score_dtype"):
        Conventions(score_dtype="fp8")
