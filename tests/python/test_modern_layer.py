"""Sinks, softcap, key ranges, KDA, the convolution's cache, RoPE and the loss, from Python."""

import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F

import seamcheck
from seamcheck import Conventions


def judged(function, *cases):
    result = seamcheck.run(function, cases=cases)
    assert result.ok and result.summary["unsupported"] == 0, result
    return set(result.verdicts[0].details["ratios"])


def attend(q, k, v, s_aux=None, logits_soft_cap=0.0, key_range=None):
    """On [B, S, H, D]. Its `lse` leaves the sink out."""
    scores = torch.einsum("bihd,bjhd->bihj", q.double(), k.double()) / q.shape[-1] ** 0.5
    if logits_soft_cap:
        scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
    if key_range is not None:
        keys, (first, end) = torch.arange(k.shape[1]), key_range[:, :, None, None].unbind(-1)
        scores = scores.masked_fill((keys < first) | (keys >= end), -torch.inf)
    sinks = torch.tensor(-1e30) if s_aux is None else s_aux[:, None]
    weights = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    o = torch.einsum("bihj,bjhd->bihd", weights[..., :-1], v.double())
    return o.to(q.dtype), scores.detach().logsumexp(-1)


WITHOUT_SINKS = Conventions(lse_with_sinks=False)
ATTENTION = "attention format=bshd lens=9,9 hq=2 hkv=2 d=8 grad=1"


def test_sinks_softcap_and_key_ranges():
    cases = [f"{ATTENTION} with=sinks,key_range softcap=2", ATTENTION]
    declared = seamcheck.implements("attention", conventions=WITHOUT_SINKS)(attend)
    assert {"lse", "dsinks"} <= judged(declared, *cases)
    assert not seamcheck.run(seamcheck.implements("attention")(attend), cases=cases[0])


@pytest.mark.parametrize(("divisor", "status"), [(30, "pass"), (30 * 1024, "fail")])
def test_ds_may_be_rounded_to_fp16_once_it_is_divided_by_the_softcap(divisor, status):
    """As in FlashAttention-2, which multiplies dq and dk by the softcap at the end."""

    @seamcheck.implements("attention", causal=True, conventions=Conventions(heads_first=True))
    def capped(q, k, v, scale, softcap):
        products = q.double() @ k.double().mT
        products.register_hook(lambda ds: (ds / divisor).half().double() * divisor)
        scores = softcap * (scale * products / softcap).tanh()
        later = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return (scores.masked_fill(later, -torch.inf).softmax(-1) @ v.double()).to(q.dtype)

    common = "attention format=bshd dtype=fp16 hq=1 causal=1 softcap=30 grad=1 data=sharp"
    sizes = ["lens=22 d=1", *(["lens=199 d=128"] if status == "pass" else [])]
    result = seamcheck.run(capped, cases=[f"{common} {size}" for size in sizes])
    assert {verdict.status for verdict in result.verdicts} == {status}, result


def test_a_function_meets_an_addition_only_if_it_names_it():
    def met(function, **keywords):
        declared = seamcheck.implements("attention", **keywords)(function)
        return {"attention.softcap", "attention.sinks"} & set(declared.declaration.features())

    assert not met(lambda q, k, v, case: None) and not met(lambda **given: None)
    assert met(lambda sinks, **given: None) == {"attention.sinks"}
    takes_all = seamcheck.implements("attention", softcap=[0, 30])(lambda **given: None)
    assert "softcap" in takes_all.declaration.parameters


def test_the_references_keep_their_order_of_arguments():
    q = np.ones((1, 3, 1, 4), np.float32)
    assert "dq" in seamcheck.reference.attention(q, q, q, q)


def kda(q, k, v, g, beta, A_log, dt_bias):
    """On [B, H, S, D], with a raw gate."""
    bias = dt_bias.view(len(A_log), 1, -1)
    decay = (-A_log.exp()[:, None, None] * F.softplus(g.double() + bias)).exp()
    state, outputs = 0, []
    for t in range(q.shape[2]):
        query, key, value = (x[:, :, t, :, None].double() for x in (q, k, v))
        state = state * decay[:, :, t, :, None] + 0 * value.mT
        state = state + beta[:, :, t, None, None] * key @ (value.mT - key.mT @ state)
        outputs.append((query.mT @ state)[:, :, 0] / q.shape[-1] ** 0.5)
    return torch.stack(outputs, dim=2).to(q.dtype)


def test_a_raw_gate_for_each_channel_with_a_floor():
    conventions = Conventions(heads_first=True, gate="raw")
    declared = seamcheck.implements("gdn", g_per="channel", g_floor=-5, conventions=conventions)(
        kda
    )
    case = "gdn format=bshd lens=7,7 hk=2 hv=2 k=8 g_per=channel g_floor=-5 grad=1"
    assert "dg" in judged(declared, case)
    fitted = seamcheck.list_cases(declared, tier="smoke")
    assert sum("g_floor=-5" in each and "g_per=channel" in each for each in fitted) > 20


def convolve(x, weight, initial_state=None):
    """On [B, C, S], with a cache of W tokens."""
    start = x.new_zeros(len(x), *weight.shape) if initial_state is None else initial_state
    whole = torch.cat([start, x], -1)
    y = F.conv1d(whole[..., 1:].double(), weight[:, None].double(), groups=len(weight))
    return y.to(x.dtype), whole[..., -weight.shape[1] :]


def test_a_wide_cache():
    conventions = Conventions(tokens_last=True, wide_cache=True)
    declared = seamcheck.implements("conv1d", conventions=conventions)(convolve)
    cases = [f"conv1d format=bshd lens={n},{n} c=3 with=x0,xt,dxt grad=1" for n in (2, 9)]
    assert {"xt", "dx0"} <= judged(declared, *cases)


def test_position_ids_are_always_given_and_positions_only_if_the_case_has_them():
    @seamcheck.implements("rope", formats="thd", cp=[1, 2])
    def rotate(x, inv_freq, position_ids, positions):
        assert positions is None or positions.equal(position_ids)
        angles = position_ids[:, None, None] * inv_freq.double()
        turned = torch.complex(*x.double().chunk(2, -1)) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag], -1).to(x.dtype)

    case = "rope lens=8,4 d=8 grad=1"
    assert judged(rotate, f"{case} cp=2", f"{case} with=positions") == {"y", "dx"}


def token_mean(kind, x, loss_mask, is_real, group):
    counts = is_real & (loss_mask != 0)
    count = counts.sum()
    dist.all_reduce(count, group=group)
    share = torch.where(counts, x, 0).sum() / count
    if kind == "total":
        return differentiable.all_reduce(share, group=group), count
    return share * (group.size() if kind == "mean" else 1), count


@pytest.mark.parametrize(
    ("kind", "gradients"), [("share", "summed"), ("mean", "averaged"), ("total", "averaged")]
)
def test_the_conventions_of_a_loss(kind, gradients):
    def declared(**conventions):
        declare = seamcheck.implements("loss", conventions=Conventions(loss=kind, **conventions))
        return declare(functools.partial(token_mean, kind))

    case = "loss format=bshd dtype=fp32 lens=23,12 cp=3 with=mask data=prompts grad=1"
    assert judged(declared(gradients=gradients), case) == {"loss", "count", "dx"}
    other = "summed" if gradients == "averaged" else "averaged"
    [failure] = seamcheck.run(declared(gradients=other), cases=case).failures
    assert [finding["tensor"] for finding in failure.details["findings"]] == ["dx"]


def captured(folder, function, op, *args, conventions=None, **kwargs):
    returned = seamcheck.capture(function, op, folder, conventions=conventions)(*args, **kwargs)
    first = returned[0] if isinstance(returned, tuple) else returned
    first.backward(torch.randn_like(first))
    result = seamcheck.check(folder)
    assert result, result
    return set(result.verdicts[0].details["ratios"])


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def test_capture_reads_other_libraries_names(tmp_path):
    torch.manual_seed(0)
    qkv = [randn(2, 9, 2, 8) for _ in range(3)]
    options = {"s_aux": randn(2), "logits_soft_cap": 1.5, "conventions": WITHOUT_SINKS}
    assert {"lse", "dsinks"} <= captured(tmp_path / "a", attend, "attention", *qkv, **options)

    call = randn(2, 3, 9), randn(3, 4), randn(2, 3, 4)
    tokens_last = Conventions(tokens_last=True)
    ratios = captured(tmp_path / "b", convolve, "conv1d", *call, conventions=tokens_last)
    assert {"xt", "dx0"} <= ratios

    def mean(x, loss_mask):
        return (x * loss_mask).sum() / loss_mask.sum(), int(loss_mask.sum())

    call = randn(2, 9), (torch.rand(2, 9) < 0.5).float()
    assert captured(tmp_path / "c", mean, "loss", *call) == {"loss", "count", "dx"}


@pytest.mark.parametrize(("kind", "factor"), [("share", 1), ("mean", 2)])
def test_ranks_save_their_parts_of_a_loss(tmp_path, kind, factor):
    x = np.arange(8, dtype=np.float32)[None]
    for rank, part in enumerate(np.split(x, 2, axis=1)):
        seamcheck.save(
            tmp_path / f"{rank}.h5",
            "loss",
            **{"x": part, "loss": factor * part.sum() / 8, "dloss": np.float32(1)},
            **{"cp": 2, "rank": rank, "partition": "contiguous", "dump_id": "one"},
            dx=np.full_like(part, 2 / 8),
            conventions=Conventions(loss=kind, gradients="averaged"),
        )
    assert (result := seamcheck.check(tmp_path)), result
