"""capture, given a model and the names of its modules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

import seamcheck

HEADS_FIRST = seamcheck.Conventions(heads_first=True)


class Core(nn.Module):
    def __init__(self, is_wrong):
        super().__init__()
        self.is_wrong = is_wrong

    def forward(self, q, k, v, causal):
        return scaled_dot_product_attention(q, k, v, is_causal=causal and not self.is_wrong)


def model_of(wrong_layer):
    layers = [nn.ModuleDict({"core": Core(i == wrong_layer)}) for i in range(3)]
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


def step(model):
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    for layer in model.layers:
        x = layer.core(x, x, x, causal=True)
    x.square().sum().backward()


def test_each_module_that_matches_gets_a_dump_of_its_own(tmp_path):
    model = model_of(wrong_layer=1)
    options = {"module": "core", "conventions": HEADS_FIRST, "call": 1}
    with seamcheck.capture(model, "attention", tmp_path, **options) as captured:
        step(model)
        step(model)
    assert captured.modules == [f"layers.{i}.core" for i in range(3)]
    result = seamcheck.check(tmp_path)
    [failure] = result.failures
    assert result.summary["pass"] == 2 and "layers.1.core-call1" in failure.name, result
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_pattern_chooses_layers_and_an_earlier_wrapper_is_kept(tmp_path):
    model = model_of(wrong_layer=1)
    earlier = model.layers[2].core.forward = model.layers[2].core.forward
    captured = seamcheck.capture(
        model, "attention", tmp_path, module="layers.[02].*", conventions=HEADS_FIRST
    )
    step(model)
    captured.close()
    assert seamcheck.check(tmp_path).summary["pass"] == 2
    assert vars(model.layers[2].core)["forward"] is earlier


def test_a_name_that_matches_nothing_is_an_error():
    with pytest.raises(seamcheck.InvalidInput, match="Did you mean 'layers.0.core'"):
        seamcheck.capture(model_of(None), "attention", module="layers.0.cor")
    with pytest.raises(seamcheck.InvalidInput, match="needs a torch.nn.Module"):
        seamcheck.capture(scaled_dot_product_attention, "attention", module="core")
    with pytest.raises(seamcheck.InvalidInput, match="one name or pattern"):
        seamcheck.capture(model_of(None), "attention", module=["core"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_the_model_runs_its_own_modules(tmp_path, duplicate):
    model = model_of(None)
    with seamcheck.capture(model, "attention", tmp_path, module="core"):
        other = duplicate(model)
        step(other)
    assert other.layers[0].core.forward.__self__ is other.layers[0].core
    assert not list(tmp_path.iterdir())


def test_two_captures_of_a_shared_module_close_in_any_order(tmp_path):
    model = model_of(None)
    core = model.layers[1]["core"] = model.layers[0].core
    first, second = (
        seamcheck.capture(
            model, "attention", tmp_path, module=f"{i}.core", call=i, conventions=HEADS_FIRST
        )
        for i in range(2)
    )
    first.close()
    step(model)
    second.close()
    [verdict] = seamcheck.check(tmp_path).verdicts
    assert verdict.status == "pass" and "layers.1.core-call1" in verdict.name
    assert "forward" not in vars(core)
