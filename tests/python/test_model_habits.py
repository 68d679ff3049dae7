"""Ways of writing a model that could hide a fault from the check, or pass for one."""

import collections
import copy
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import seamcheck


def check(model, forward, **options):
    return seamcheck.check_model(model, forward, width=8, **{"lens": [9, 5], **options})


def linears(count):
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(count))


def waves(positions):
    return torch.sin(positions[:, None] * torch.linspace(0.1, 1, 8))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_shared_module_under_checkpoints(reentrant, is_faulty):
    def forward(model, x, positions, cache):
        places = torch.arange(len(x)) if is_faulty else positions

        def step(x):
            return x + model[0](x + waves(places) / 10).tanh()

        for _ in range(3):
            x = checkpoint(step, x, use_reentrant=reentrant) if x.requires_grad else step(x)
        return x

    result = check(linears(1), forward)
    expected = "fail" if is_faulty else "pass"
    assert [result.ways[way].status for way in ("packed", "decoded")] == [expected] * 2, result
    assert result.ways["packed"].cause == ("positions_not_restarted" if is_faulty else None)


@pytest.mark.parametrize("is_fresh", [False, True])
def test_an_adapter_with_dropout_hides_no_leak(is_fresh):
    model = linears(1).eval()  # As it is when loaded.
    model.append(nn.Sequential(nn.Dropout(0.5), *linears(2)))
    for weight in model[1][2].parameters() if is_fresh else ():
        nn.init.zeros_(weight)
    result = check(model, lambda model, x, positions: (model[0](x) + model[1](x)).cumsum(0))
    assert result.ways["packed"].cause == "boundaries_ignored", result
    assert "checked in eval mode" in result.text


def behind_a_gain(gain):
    def forward(model, x, cache):
        return x + gain * model[0](x.cumsum(0))  # The sum starts again with each piece.

    return check(linears(1).bfloat16(), forward, ways="decoded")


def test_a_small_gain_hides_no_fault():
    assert behind_a_gain(1e-4).ways["decoded"].cause == "state_lost"


def test_a_module_that_differs_behind_a_gain_of_0_is_named():
    result = behind_a_gain(0)
    assert result and "0 in decoded, where it differs and has no effect" in result.text, result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_values_that_the_caller_discards_are_no_fault(dtype):
    def forward(model, x, positions):
        return model[1](x + model[0](x.roll(1, 0)) * (positions > 0)[:, None])

    result = check(linears(2).to(dtype), forward)
    assert result, result


class IntoBuffer(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.buffer = torch.empty(64, 8)

    def forward(self, x):
        y = super().forward(x)
        return y if y.requires_grad else self.buffer[: len(x)].copy_(y)


@pytest.mark.parametrize("copies", [False, True])
def test_a_cache_that_keeps_a_view_of_a_reused_buffer(copies):
    def forward(model, x, cache):
        parts = [] if cache is None else cache.setdefault("parts", [])
        parts.append(model(x).clone() if copies else model(x))
        return torch.cat(parts).cumsum(0)[-len(x) :]

    assert check(IntoBuffer(), forward, ways="decoded").exit_code == (0 if copies else 1)


def test_a_table_that_is_wrong_in_one_way_stays_whole_for_the_next():
    class Table(nn.Embedding):
        def forward(self, positions, is_piece):
            return self.weight[: len(positions)] if is_piece else super().forward(positions)

    def forward(model, x, positions, cache):
        return x + model(positions, cache is not None)

    result = check(Table(16, 8), forward, ways="decoded,batched")
    assert [way.status for way in result.ways.values()] == ["fail", "pass"], result


def test_a_cache_is_compared_with_a_baseline_in_eval_mode():
    def forward(model, x, positions, cache):
        return model[0](x) if model.training else model[0](x).log_softmax(-1)

    result = check(linears(1), forward)
    assert result and result.summary["pass"] == 3, result


Angles = collections.namedtuple("Angles", "sin")


@pytest.mark.parametrize("container", [tuple, list, Angles._make, lambda parts: {0: parts[0]}])
def test_a_module_is_not_blamed_for_what_it_gets_in_a_container(container):
    class Scaled(nn.Linear):
        def forward(self, x, angles):
            return super().forward(x * angles[0])

    def forward(model, x, positions):
        return model[0](x, container([waves(torch.arange(len(x)))]))

    assert check(nn.ModuleList([Scaled(8, 8)]), forward).ways["packed"].module == ""


def test_a_module_is_blamed_for_its_second_output():
    class Rotary(nn.Module):
        def forward(self, x, positions):
            return x * waves(positions), x * waves(torch.arange(len(x)))

    def forward(model, x, positions):
        return model[0](sum(model[1](x, positions)))

    assert check(linears(1).append(Rotary()), forward).ways["packed"].module == "1"


def test_the_callers_autocast_holds():
    def forward(model, x, positions):
        y = model[0](x)
        return y.cumsum(0) if y.dtype == torch.bfloat16 else y

    assert check(linears(1), forward)
    with torch.autocast("cpu", torch.bfloat16):
        assert check(linears(1), forward).ways["packed"].cause == "boundaries_ignored"


def test_a_model_in_shared_memory_comes_back_unchanged():
    model = nn.BatchNorm1d(8).share_memory()
    before = copy.deepcopy(model.state_dict())
    assert check(model, lambda model, x, positions: model(x)).exit_code == 1
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_timeout_is_for_one_module_in_the_backward_pass_too():
    waits = [0.5] * 8

    def forward(model, x, positions):
        for linear in model:
            x = linear(x)
            x.register_hook(lambda _: time.sleep(waits.pop()) if waits else None)
        return x

    result = check(linears(8), forward, timeout=3, lens=[2, 3])
    assert result, result


def test_an_exception_that_is_not_utf8_costs_one_way():
    def forward(model, x, positions, is_real):
        if not is_real.all():
            raise OSError("no file caf\udce9")
        return model[0](x)

    ways = check(linears(1), forward).ways
    assert ways["packed"].status == "pass" and "no file caf?" in ways["padded"].reason
    with pytest.raises(seamcheck.InvalidInput, match="caf.*is not UTF-8"):
        check(linears(1), forward, json="caf\udce9.json")


def test_shards_that_had_no_padding_say_so():
    result = check(linears(1), lambda model, x, group: model[0](x), cp=2)
    assert "shards with padding" in result.report["left_out"]["model"], result
