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
        return model[1](x + model[0](x.roll(1, 0)).div(8).exp() * (positions > 0)[:, None])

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
            return (
                self.weight.detach()[: len(positions)] if is_piece else super().forward(positions)
            )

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


def test_a_shared_module_whose_first_argument_never_changes():
    class Block(nn.Linear):
        def forward(self, positions, x):
            return x + super().forward(x + waves(positions)).tanh()

    def forward(model, x, positions):
        for _ in range(3):
            x = checkpoint(model, positions, x, use_reentrant=True)
        return x

    result = check(Block(8, 8), forward)
    assert result, result


def test_a_table_that_is_filled_on_first_use_is_no_randomness():
    tables = []

    def forward(model, x, positions):
        if not tables:
            tables.append(model[1](waves(torch.arange(16))).detach())
        y = model[0](x + tables[0][positions])
        return y.cumsum(0) if model.training else y

    assert check(linears(2), forward).ways["packed"].cause == "boundaries_ignored"


def test_a_module_learns_that_training_goes_on_after_a_cached_way():
    class Merging(nn.Linear):
        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    def forward(model, x, positions, cache, num_tokens):
        assert model.is_merged != model.training
        return model(x).square() / num_tokens

    result = check(Merging(8, 8), forward, ways="decoded,accumulated", lens=[9, 5, 3])
    assert result.summary["pass"] == 2, result


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_model_that_returns_something_else_in_eval_mode(is_faulty):
    def forward(model, x, cache):
        y = model[0](x.cumsum(0) if is_faulty else x)
        return y.logsumexp(-1) if model.training else model[1](y)

    way = check(linears(2), forward, ways="decoded").ways["decoded"]
    assert (way.status, way.cause) == (("fail", "state_lost") if is_faulty else ("pass", None))


def test_a_forward_that_takes_a_gradient_of_its_own():
    def forward(model, x, cache):
        with torch.enable_grad():
            inner = x.detach().requires_grad_()
            (step,) = torch.autograd.grad(model[0](inner).sum(), inner)
        return model[1](x - step)

    model = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 8)])
    result = check(model, forward, ways="decoded")
    assert result, result


def test_a_key_that_only_other_tokens_read_is_blamed_on_its_module():
    class Smear(nn.Linear):
        def forward(self, k):
            return k + super().forward(nn.functional.pad(k, (0, 0, 1, -1)))

    def forward(model, x, sequences):
        is_seen = (sequences[:, None] == sequences).tril()
        return nn.functional.scaled_dot_product_attention(x, model[0](x), x, is_seen)

    assert check(nn.ModuleList([Smear(8, 8)]), forward).ways["packed"].module == "0"


def test_batched_compares_runs_that_choose_the_same_kernels():
    def forward(model, x):
        return torch.cat([model(row)[0] for row in x.split(1)])

    batch = seamcheck.Conventions(batch_axis=True)
    result = check(nn.LSTM(8, 8, batch_first=True), forward, ways="batched", conventions=batch)
    assert result, result


def test_pytest_shows_the_warnings():
    test = seamcheck.as_model_tests(nn.Linear(8, 8), lambda m, x, positions: m(x), width=8)
    with pytest.warns(UserWarning, match="no token's result depends on another"):
        test("packed")
