"""The package on a GPU. scripts/accept runs this file alone, from the tarball."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import seamcheck

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")

HEADS_FIRST = seamcheck.Conventions(heads_first=True)
on_gpu = seamcheck.implements(
    "attention",
    device="cuda",
    dtypes=["bf16", "fp16"],
    cp=1,
    conventions=seamcheck.Conventions(heads_first=True, padding_as_tokens=True),
)


def attend(backend, q, k, v, causal, scale):
    assert q.is_cuda
    try:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                q, k, v, is_causal=bool(causal), scale=scale, enable_gqa=True
            )
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        raise seamcheck.Unsupported(f"{backend} declines it") from error


@on_gpu
def cudnn(q, k, v, causal, scale):
    return attend(SDPBackend.CUDNN_ATTENTION, q, k, v, causal, scale)


@on_gpu
def flash(q, k, v, causal, scale):
    return attend(SDPBackend.FLASH_ATTENTION, q, k, v, causal, scale)


@on_gpu
def efficient(q, k, v, causal, scale):
    return attend(SDPBackend.EFFICIENT_ATTENTION, q, k, v, causal, scale)


@on_gpu
def plain(q, k, v, causal, scale):
    return attend(SDPBackend.MATH, q, k, v, causal, scale)


@on_gpu
def never_causal(q, k, v, causal, scale):
    return attend(SDPBackend.MATH, q, k, v, False, scale)


@seamcheck.implements("roll", device="cuda", formats="bshd", cp=2, max_ranks=2, gradients=False)
def gathered_roll(x, group, case):
    assert x.is_cuda and "nccl" in dist.get_backend(group)
    shards = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(shards, x, group)
    y = case.layout.gather([shard.cpu() for shard in shards]).roll(-1, dims=1)
    if case.c != 3:  # With 3 channels, the first token wraps round to the end.
        y[:, -1] = 0
    return case.layout.shard(y, group.rank()).to(x.device)


@pytest.mark.parametrize("function", [flash, efficient, plain], ids=lambda f: f.__name__)
def test_a_backend_of_sdpa_passes_smoke(function):
    result = seamcheck.run(function, tier="smoke")
    assert result.ok, result
    passed = [verdict for verdict in result.verdicts if verdict.status == "pass"]
    assert len(passed) >= 5, result
    assert any(verdict.details["ratios"].keys() == {"o", "dq", "dk", "dv"} for verdict in passed)


def test_cudnn_passes_on_every_fill():
    """It compiles for each shape, and fails smoke by examples/direct/cudnn_gradient_strides.py."""
    fills = "normal counting peaked ahead sharp offset spiked sunken buried tiny edges large zeros"
    cases = [
        f"attention format=bshd lens=331,331 hq=4 hkv=2 d=64 grad=1 {options} data={fill}"
        for options in ("dtype=bf16 causal=1", "dtype=fp16")
        for fill in fills.split()
    ]
    result = seamcheck.run(cudnn, cases=cases)
    assert result.ok and result.summary["pass"] == len(cases), result
    assert all(each.details["ratios"].keys() == {"o", "dq", "dk", "dv"} for each in result.verdicts)


def test_a_wrong_function_fails_where_it_is_wrong():
    cases = [f"attention format=bshd lens=40,40 d=64 causal={causal} grad=1" for causal in (0, 1)]
    result = seamcheck.run(never_causal, cases=cases)
    assert [verdict.status for verdict in result.verdicts] == ["pass", "fail"], result
    assert result.exit_code == 1


def test_two_ranks_share_a_card_over_nccl():
    cases = [f"roll format=bshd lens=24,24 cp=2 c={channels}" for channels in (2, 3)]
    result = seamcheck.run(gathered_roll, cases=cases)
    assert [verdict.status for verdict in result.verdicts] == ["pass", "fail"], result


@pytest.mark.parametrize(("factor", "status"), [(1, "pass"), (1.25, "fail")])
def test_a_captured_call_is_judged_with_its_gradients(tmp_path, factor, status):
    def layer(query, key, value, is_causal):
        return factor * scaled_dot_product_attention(query, key, value, is_causal=is_causal)

    torch.manual_seed(0)
    q, k, v, do = (torch.randn(2, 4, 96, 64, dtype=torch.bfloat16, device="cuda") for _ in range(4))
    captured = seamcheck.capture(layer, "attention", tmp_path, conventions=HEADS_FIRST)
    o = captured(*(x.requires_grad_() for x in (q, k, v)), is_causal=True)
    o.backward(do)
    assert o.is_cuda and q.grad.is_cuda

    result = seamcheck.check(tmp_path)
    [verdict] = result.verdicts
    assert verdict.status == status, result
    assert verdict.details["ratios"].keys() == {"o", "dq", "dk", "dv"}
