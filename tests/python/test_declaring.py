"""What a function is given, and that nothing it could get wrong is left untried in silence."""

import functools

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

import seamcheck

ROLL = "roll format=bshd dtype=bf16"


def statuses(result):
    return [verdict.status for verdict in result.verdicts]


def valid_cases(function, **selection):
    cases = seamcheck.list_cases(function, tier="smoke", **selection)
    return [case for case in cases if "expect=refuse" not in case]


def shifted(x):
    return pad(x[:, 1:], (0, 0, 0, min(x.shape[1], 1)))


class Shift(torch.autograd.Function):
    """Its faults are chosen by the number of channels, so that one worker serves them all."""

    @staticmethod
    def forward(ctx, x):
        return shifted(x)

    @staticmethod
    def backward(ctx, dy):
        if dy.shape[-1] == 5:
            dy = dy.as_strided(dy.shape, torch.empty(dy.shape).stride())
        dx = pad(dy[:, :-1], (0, 0, 1, 0))
        if dy.shape[-1] == 6:
            dy.zero_()
        return dx


@seamcheck.implements("roll")
def roll(x, seqlens):
    assert x.stride() == torch.empty(x.shape).stride()
    channels = x.shape[-1]
    if channels == 2:
        return shifted(x.detach())
    if x.shape[1] <= 1:
        return torch.zeros_like(x)
    y = Shift.apply(x)
    if channels == 3:
        x.add_(1)
    if channels == 4:
        seqlens.zero_()
    return y


@pytest.fixture(scope="module")
def verdicts():
    cases = ["lens=0,0", "lens=1 grad=1", "lens=5 c=2", "lens=5 c=2 grad=1", "lens=5 c=3"]
    cases += ["lens=5 c=4", "lens=5 c=6 grad=1", "lens=5 memory=strided"]
    cases += [f"lens=5 c={c} grad=1 memory={m}" for c in (5, 7) for m in ("strided", "broadcast")]
    result = seamcheck.run(roll, cases=[f"{ROLL} {case}" for case in cases])
    return dict(zip(cases, result.verdicts, strict=True))


def test_a_function_that_detaches_its_inputs_fails_its_gradients(verdicts):
    assert verdicts["lens=5 c=2"].status == "pass"
    detached = verdicts["lens=5 c=2 grad=1"]
    assert detached.failed and "gradients=False" in detached.reason
    no_work = verdicts["lens=1 grad=1"]
    assert no_work.status == "pass" and "dx" in no_work.details["ratios"]


def test_autograd_hands_views_to_any_function(verdicts):
    for memory in ("strided", "broadcast"):
        assert verdicts[f"lens=5 c=5 grad=1 memory={memory}"].status == "fail"
        assert verdicts[f"lens=5 c=7 grad=1 memory={memory}"].status == "pass"
    assert verdicts["lens=5 memory=strided"].status == "unsupported"
    assert any("memory=strided" in case for case in valid_cases(roll))


def test_empty_tensors_have_ordinary_strides(verdicts):
    assert verdicts["lens=0,0"].status == "pass", verdicts["lens=0,0"]


def test_a_changed_input_is_noticed(verdicts):
    for case, name in [("lens=5 c=3", "x"), ("lens=5 c=6 grad=1", "dy")]:
        [finding] = verdicts[case].details["findings"]
        assert (finding["check"], finding["tensor"]) == ("input_changed", name)
    assert "changed its input seqlens" in verdicts["lens=5 c=4"].reason


def test_a_function_with_no_way_to_give_gradients_is_fitted_to_forward_cases():
    numpy = seamcheck.implements("roll", arrays="numpy")
    for function in (numpy(lambda x: x), seamcheck.implements("roll", gradients=False)(shifted)):
        assert not any("grad=1" in case for case in valid_cases(function))
    assert not any("grad=1" in case and "=int" in case for case in valid_cases(roll))
    case = f"{ROLL} lens=1 grad=1"
    assert seamcheck.run(numpy(lambda x: 0 * abs(x)), cases=case, require="grad=1").exit_code == 1
    [verdict] = seamcheck.run(numpy(lambda x, dy: 0 * abs(x)), cases=case).verdicts
    assert verdict.failed and "gradients=False" in verdict.reason

    no_dht = seamcheck.implements("gdn", arrays="numpy")(lambda q, k, v, g, beta, h0, do: v)
    cases = valid_cases(no_dht)
    assert any("grad=1" in case for case in cases) and not any("dht" in case for case in cases)


def test_gradients_are_not_dropped_with_an_output():
    @seamcheck.implements("gdn")
    def one_token(q, k, v, g, beta):
        weights = (q.double() * k).sum(-1) * beta / q.shape[-1] ** 0.5
        return weights[..., None] * v

    case = "gdn format=bshd lens=1 hk=1 hv=1 k=8 grad=1"
    result = seamcheck.run(one_token, cases=[case, f"{case} with=dht"])
    assert statuses(result) == ["pass", "unsupported"], result
    assert "dq" in result.verdicts[0].details["ratios"] and "no ht" in result.verdicts[1].reason


def test_other_libraries_names_are_filled():
    def attend(query, key, value, is_causal=False, sliding_window=None, num_splits=1):
        assert isinstance(is_causal, bool)
        back = np.subtract.outer(*[np.arange(query.shape[1])] * 2)
        seen = ((back >= 0) | (not is_causal)) & (back < (sliding_window or np.inf))
        weights = np.exp(np.einsum("bihd,bjhd->bhij", query, key) / query.shape[-1] ** 0.5) * seen
        return np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), value)

    function = seamcheck.implements("attention", arrays="numpy")(attend)
    assert any("causal=1" in case for case in valid_cases(function))
    masks = ["causal=0", "causal=1", "causal=1 window_left=2", "window_left=2"]
    cases = [f"attention format=bshd lens=9 hq=1 hkv=1 d=8 {mask}" for mask in masks]
    assert statuses(seamcheck.run(function, cases=cases)) == ["pass"] * 3 + ["unsupported"]


def test_a_parameter_that_cannot_be_filled_is_refused_unless_the_user_speaks():
    def attend(q, k, v, casual=False, mask=None):
        raise AssertionError

    def declare(function, **names):
        return seamcheck.implements("attention", arrays="numpy", names=names)(function)

    with pytest.raises(seamcheck.InvalidInput, match="`casual`, `mask`.*Did you mean 'causal'"):
        declare(attend)
    for function in (
        declare(attend, casual="causal", mask=None),
        declare(functools.partial(attend, mask=None), casual="causal"),
    ):
        assert any("causal=1" in case for case in valid_cases(function))


class Layer(torch.nn.Module):
    fill = 0

    def forward(self, x):
        return np.full_like(x, self.fill)


def test_a_module_goes_to_the_worker_with_its_state():
    layer = Layer()
    functions = [seamcheck.implements("roll", arrays="numpy")(f) for f in (layer, layer.forward)]
    assert statuses(seamcheck.run(functions[0], cases=f"{ROLL} lens=1")) == ["pass"]
    layer.fill = 1
    assert seamcheck.run(functions[1], cases=f"{ROLL} lens=1").exit_code == 1


def test_a_later_option_is_required_only_by_name():
    @seamcheck.implements("attention")
    def attention(q, k, v):
        raise AssertionError("it takes neither option, so it is never called")

    cases = ["attention format=bshd lens=4 softcap=2", "attention format=bshd lens=4 with=sinks"]

    def statuses(pattern):
        result = seamcheck.run(attention, cases=cases, require=pattern)
        return [verdict.status for verdict in result.verdicts]

    assert statuses("format=bshd") == ["unsupported", "unsupported"]
    assert statuses("softcap=2") == ["fail", "unsupported"]
    assert statuses("with=sinks") == ["unsupported", "fail"]
