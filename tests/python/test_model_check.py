"""check_model on small modules: what a forward may be, the reports, crashes and bad input."""

import json
import os
import random
import runpy
import signal
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from wired_model import WIDTH, wired

import seamcheck

EXAMPLES = Path(__file__).parents[2] / "examples/models"


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.into = nn.Linear(8, 8)

    def forward(self, x, lengths):
        return torch.cat([part.cumsum(0) for part in self.into(x).split(lengths)])


class Stack(nn.Module):
    def __init__(self, leaky=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.leaky = nn.ModuleList(RunningSum() for _ in range(2)), leaky

    def forward(self, x, cu_seqlens):
        for i, layer in enumerate(self.layers):
            x = x + layer(x, [len(x)] if i == self.leaky else cu_seqlens.diff().tolist()).tanh()
        return x


def check(model, forward=None, **options):
    return seamcheck.check_model(model, forward, width=8, **options)


def statuses(result):
    return {way: v.status for way, v in result.ways.items() if v.status != "unsupported"}


def test_the_ways_follow_from_the_arguments():
    result = check(Stack())
    assert result and statuses(result) == {"packed": "pass"}, result
    assert "takes no `cache`" in result.ways["decoded"].reason
    assert "sharded" in result.report["left_out"]["model"]


def test_a_failure_says_where_and_why_and_its_shrunk_case_fails_too():
    way = check(Stack(leaky=1)).ways["packed"]
    assert (way.module, way.cause) == ("layers.1", "boundaries_ignored")
    assert (way.sequence, way.position) == (1, 0)
    assert "lens=[1, 1]" in way.details["shrunk"]["command"]
    assert check(Stack(leaky=1), lens=[1, 1]).exit_code == 1


def test_a_fault_in_the_forward_itself_belongs_to_the_root():
    def forward(model, x, cu_seqlens):
        return model(x, cu_seqlens) + x.mean(0)

    assert check(Stack(), forward).ways["packed"].module == ""


@pytest.mark.parametrize(
    "in_a_pack",
    [
        lambda model, x: model[0](x).detach(),
        lambda model, x: model[0](x.detach()),
        lambda model, x: model[0](x) + (model[1].bias - model[1].bias.detach()),
    ],
    ids=["all lost", "that of the input lost", "one for an unused weight"],
)
def test_a_gradient_that_is_lost_or_made_up_fails(in_a_pack):
    def forward(model, x, seqlens):
        return in_a_pack(model, x) if len(seqlens) > 1 else model[0](x)

    way = check(nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]), forward).ways["packed"]
    assert way.status == "fail" and "gradient" in way.reason


def test_the_model_comes_back_unchanged():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    result = check(model, lambda model, x, positions: model(x), lens=[5, 9, 3])
    assert result and "checked in eval mode" in result.text, result
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and model[0].weight.grad is None and not model[0]._forward_hooks


def test_modules_that_get_their_tokens_sorted_are_judged_through_their_caller():
    def forward(model, x, cu_seqlens):
        order = x[:, 0].argsort()
        return model(x[order])[order.argsort()]

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8))
    result = check(model, forward)
    assert result, result


def test_tokens_a_builder_and_other_names():
    def forward(model, ids, offsets, world):
        assert world.size() == 1
        return model[1](model[0](ids), offsets)

    def build():
        return nn.ModuleList([nn.Embedding(11, 8), Stack(leaky=0)])

    names = {"ids": "tokens", "offsets": "cu_seqlens", "world": "group"}
    result = seamcheck.check_model(build, forward, vocab=11, names=names, ways="packed")
    assert result.ways["packed"].module == "1.layers.0", result


def test_a_module_that_a_function_builds_gets_the_group_that_it_names():
    class Grouped(nn.Linear):
        def forward(self, x, positions, group):
            return super().forward(x) * group.size()

    assert check(lambda: Grouped(8, 8), ways="packed")


def test_a_forward_with_a_mask_gets_a_batch_if_it_needs_one():
    def forward(model, x, is_real):
        return (model(x) * is_real[:, :, None]).cumsum(1)

    assert statuses(check(nn.Linear(8, 8), forward)) == {"padded": "pass", "left_padded": "pass"}


@pytest.mark.parametrize("has_bias", [False, True])
def test_padding_that_is_masked_before_a_projection_leaks_only_through_its_bias(has_bias):
    def forward(model, x, is_real):
        return model(x * is_real[:, None]).cumsum(0)

    result = check(nn.Linear(8, 8, has_bias), forward, ways="left_padded")
    assert result.exit_code == has_bias, result


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("leaky", [None, 1])
def test_recompute_changes_no_verdict(reentrant, leaky):
    def forward(model, x, cu_seqlens):
        return checkpoint(model, x, cu_seqlens, use_reentrant=reentrant)

    way = check(Stack(leaky), forward).ways["packed"]
    assert (way.status, way.module) == (("fail", "layers.1") if leaky else ("pass", None))
    assert "gradient" in way.details["ratios"]


@pytest.mark.parametrize(("kind", "leaky"), [("module", None), ("in place", 1), ("function", None)])
def test_a_compiled_model_is_checked(kind, leaky):
    def build():
        model = Stack(leaky)
        for layer in model.layers:
            if kind == "module":
                layer.into = torch.compile(layer.into, backend="eager", fullgraph=True)
            elif kind == "in place":
                layer.into.compile(backend="eager", fullgraph=True)
            else:
                layer.forward = torch.compile(layer.forward, backend="eager")
        return model

    way = check(build, lens=[5, 7], ways="packed").ways["packed"]
    assert (way.status, way.module) == (("fail", "layers.1") if leaky else ("pass", None))


def test_a_position_that_is_rounded_to_16_bits_is_imprecise():
    def forward(model, x, positions):
        rows = torch.arange(len(x))
        starts = (rows - positions).to(x.dtype)
        return model(x) * (2 + (rows.to(x.dtype) - starts)[:, None].div(8).sin())

    way = check(nn.Linear(8, 8).bfloat16(), forward, lens=[301, 5]).ways["packed"]
    assert (way.status, way.cause) == ("fail", "precision")


def test_batched_is_bit_for_bit():
    def forward(model, x, positions):
        return x.double().add(1e-6 * len(x)).float()

    assert check(nn.Identity(), lambda model, x, positions: 2 * x, ways="batched")
    assert check(nn.Identity(), forward, ways="batched", lens=[3, 2]).exit_code == 1
    assert check(nn.Identity(), forward, ways="packed", lens=[3, 2])


def test_a_module_that_is_called_once_more_erases_no_fault():
    def forward(model, x, cache):
        y = model[0](x.cumsum(0))  # The sum starts again with each piece.
        if cache is not None:
            cache["next"] = model[0](x)
        return model[1](y)

    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    assert statuses(check(model, forward, lens=[9])) == {"decoded": "fail", "chunked": "fail"}


def test_a_pass_says_what_could_not_have_shown():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)  # It takes [T, 1, 8].
    batch = seamcheck.Conventions(batch_axis=True)
    result = check(layer, lambda model, x, positions: model(x), conventions=batch)
    assert "no token's result depends on another" in result.text and "x [1, T, 8]" in result.text
    assert "Warning" not in check(Stack()).text

    model = nn.Sequential(nn.Linear(8, 8, bias=False))
    nn.init.zeros_(model[0].weight)
    result = check(model, lambda model, x, cache: x + model(x.cumsum(0)), lens=[9])
    assert "what feeds 0, which gives only 0" in result.report["left_out"]["model"], result


def test_a_layer_that_is_dropped_now_and_then_is_checked_in_eval_mode():
    def forward(model, x, positions):
        return x if model.training and random.random() < 0.2 else model(x)

    def build():
        random.seed(0)  # The first draw below 0.2 is the 26th.
        return nn.Linear(8, 8)

    result = check(build, forward)
    assert result and "checked in eval mode" in result.text, result


def test_16_bits_inside_a_module_of_fp32_set_the_limits():
    def forward(model, x, cu_seqlens):
        y = model(x)
        # Rounded twice in a pack, and once alone.
        return (y.bfloat16() * 3 if len(cu_seqlens) > 2 else (y * 3).bfloat16()).float()

    result = check(nn.Linear(8, 8), forward)
    assert result and "computes in bfloat16 in places" in result.text, result


class Spread(torch.autograd.Function):
    """For two tokens its backward pass adds the terms one by one, as a BLAS library may."""

    @staticmethod
    def forward(ctx, x):
        return x.repeat(1, 2**15)

    @staticmethod
    def backward(ctx, dy):
        terms = dy.numpy() if len(dy) == 2 else dy.double().numpy()
        return torch.from_numpy(terms.cumsum(1)[:, -1:]).float()


def test_a_gradient_that_sums_over_a_vocabulary_may_lose_its_small_terms():
    def forward(model, x, positions):
        logits = model[1](Spread.apply(model[0](x)))
        return logits[:, 0] + 6e-9 * logits.sum(1)

    model = nn.ModuleList([nn.Linear(8, 1), nn.PReLU(init=1.0).requires_grad_(False)])
    result = check(model, forward, lens=[2, 5, 6])
    assert result and result.ways["packed"].details["ratios"]["gradient"] > 0.3, result


def test_a_failure_is_explained_though_the_model_takes_no_single_token():
    way = check(nn.BatchNorm1d(8), lambda m, x, positions: m(x), lens=[5, 7]).ways["packed"]
    assert way.cause == "boundaries_ignored" and "lens=[2, 2]" in way.details["shrunk"]["command"]


def test_a_gradient_that_is_nan_alone_too_is_no_leak():
    result = check(
        nn.Linear(8, 8), lambda m, x, positions: (m(x).abs() * positions[:, None]) ** 0.5
    )
    way = result.ways["packed"]
    assert (way.status, way.cause) == ("fail", None) and "nor is it for a sequence" in way.reason
    assert "the gradient of weight, which is not finite alone" in result.text


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_inside_and_an_input_that_is_changed_in_place():
    def forward(model, x, is_real):
        return model(x.relu_(), src_key_padding_mask=~is_real)

    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    batch = seamcheck.Conventions(batch_axis=True)
    result = check(model, forward, conventions=batch, ways=["padded", "batched"], lens=[5, 7])
    assert result.ways["padded"].status == "pass" and result.summary["error"] == 0, result


def test_a_model_with_a_longest_length_says_so_and_is_checked_up_to_it():
    def forward(model, x, positions):
        return x + model.weight[: len(x)][positions]

    way = check(nn.Embedding(64, 8), forward).ways["packed"]
    assert way.status == "error" and "choose others with `lens`" in way.reason
    assert check(nn.Embedding(64, 8), forward, lens=[64, 3])


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model(x),
        lambda model, x, cache: model(x) + x.cumsum(0) / 300 + torch.randn_like(x) / 10,
        lambda model, x, positions: 0 * model(x),
        lambda model, x, positions: torch.randn_like(x),
        lambda model, x, num_tokens: model(x) / len(x),
    ],
    ids=["no way", "a fault under noise", "zeros", "noise", "no micro-batches"],
)
def test_without_evidence_there_is_no_pass(forward):
    result = check(nn.Linear(8, 8), forward)
    assert result.exit_code == 2 and statuses(result) == {}, result


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "crashed (Killed)"),
        (lambda: time.sleep(600), "no progress for 3 s"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
    ids=["crash", "hang", "exception"],
)
def test_a_mishap_costs_one_way(mishap, reason):
    def forward(model, x, positions, cache):
        if (positions[1:] == 0).any():
            mishap()
        return model(x)

    timeout = 3 if "progress" in reason else None
    result = check(nn.Linear(8, 8), forward, ways=["packed", "decoded"], timeout=timeout)
    assert statuses(result) == {"packed": "error", "decoded": "pass"}
    assert reason in result.ways["packed"].reason and result.exit_code == 1


def test_the_reports(tmp_path):
    model = nn.ModuleDict({"</script><b>": Stack(leaky=0)})
    files = {kind: tmp_path / kind for kind in ("json", "junit", "html")}
    result = check(model, lambda m, x, cu_seqlens: m["</script><b>"](x, cu_seqlens), **files)
    report = json.loads(files["json"].read_text())
    assert report == result.report and len(report["cases"]) == 7
    entry = {key: report["cases"][0][key] for key in ("way", "status", "module", "cause")}
    assert list(entry.values()) == ["packed", "fail", "</script><b>.layers.0", "boundaries_ignored"]
    [failure] = ElementTree.parse(files["junit"]).iter("failure")
    assert "</script><b>.layers.0" in failure.text
    page = files["html"].read_text()
    assert "layers.1.into" in page and "</script><b>" not in page


def test_a_report_replaces_no_other_file_and_outlives_no_run(tmp_path):
    notes, report = tmp_path / "notes", tmp_path / "report"
    notes.write_text("mine")
    with pytest.raises(seamcheck.InvalidInput, match="force"):
        check(Stack(), json=notes)
    assert notes.read_text() == "mine"
    check(Stack(), json=report, lens=[2, 3])
    with pytest.raises(seamcheck.InvalidInput):
        check(Stack(), json=report, lens=[0])
    assert not report.exists()


def test_known_failures(tmp_path):
    known = tmp_path / "known.txt"
    options = {"known": known, "lens": [2, 3]}
    check(Stack(leaky=0), update_known=True, **options)
    assert "model way=packed name=stack dtype=fp32" in known.read_text()
    result = check(Stack(leaky=0), **options)
    assert result and result.ways["packed"].status == "known", result
    assert check(Stack(), **options).exit_code == 1
    known.write_text("roll cp=2\nmodel way=packed name=other\nmodel way=decoded|chunked\n")
    assert check(Stack(leaky=0), **options).ways["packed"].status == "fail"
    known.write_text("model way=packed module=x\n")
    with pytest.raises(seamcheck.InvalidInput, match="line 1"):
        check(Stack(), **options)


def test_the_ways_as_pytest_tests():
    test = seamcheck.as_model_tests(Stack(leaky=1), width=8)
    with pytest.raises(pytest.fail.Exception, match="First wrong module: layers.1"):
        test("packed")
    test = seamcheck.as_model_tests(Stack(), width=8)
    test("packed")
    with pytest.raises(pytest.skip.Exception, match="takes no `cache`"):
        test("decoded")
    test = seamcheck.as_model_tests(nn.Linear(8, 8), lambda model, x: model(x), width=8)
    with pytest.raises(pytest.fail.Exception, match="a skip is no pass"):
        test("packed")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": ["pakced"]}, "Did you mean"),
        ({"ways": []}, "empty"),
        ({"lens": [3, 0]}, "lens takes whole numbers"),
        ({"lens": [1.5]}, "lens takes whole numbers"),
        ({"cp": 1}, "cp takes whole numbers from 2"),
        ({"vocab": 9}, "either width="),
        ({"width": None}, "no transformers model"),
        ({"width": 9}, "fails on one sequence alone"),
        ({"model": "llama"}, "must be a module"),
        ({"model": lambda: 3}, "must build a torch.nn.Module"),
        ({"forward": lambda model, x, cu_seqlen: x}, "cu_seqlens"),
        ({"forward": lambda model, tokens: tokens}, "and then `x`"),
        ({"forward": lambda model, x: x.sum(0)}, "no row for each"),
        ({"forward": lambda model, x: (x, x)}, "returned tuple"),
        ({"forward": "forward"}, "forward must be a function"),
        ({"conventions": {"batch_axis": True}}, "seamcheck.Conventions"),
        ({"forward": lambda model, x: x @ x.T}, "of one size at any length"),
        ({"forward": lambda model, x: x[:, :0]}, "no row for each"),
        ({"forward": lambda model, x: x[:, :, 0]}, r"given x \[T, 8\] \(Conventions\(batch_axis"),
        ({"names": {"offsets": "cu_seqlens"}}, "parameter in names: 'offsets'"),
        ({"names": ["x"]}, "names must map"),
        ({"width": [8, 9]}, "width takes a whole number"),
        ({"timeout": "3"}, "timeout must be a number"),
        ({"device": "cuda:99"}, "cuda:99|CUDA"),
        ({"device": "tpu9"}, "tpu9"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(seamcheck.InvalidInput, match=message):
        seamcheck.check_model(**{"model": Stack(), "width": 8, **options})


def test_gradients_that_the_trainer_averages():
    def forward(model, x, group):
        return model(x).square()

    def scaled(model, x, group):
        y = forward(model, x, group)
        return y.detach() + (y - y.detach()) * group.size()

    options = {"ways": "sharded", "cp": 2, "lens": [5, 8]}
    averaged = seamcheck.Conventions(gradients="averaged")
    assert check(nn.Linear(8, 8), scaled, conventions=averaged, **options)
    for result in (
        check(nn.Linear(8, 8), scaled, **options),
        check(nn.Linear(8, 8), forward, conventions=averaged, **options),
    ):
        assert result.ways["sharded"].cause == "gradients_scaled_by_cp", result


def test_the_ring_example(python):
    code, text = python(EXAMPLES / "ring_layer.py")
    assert code == 0 and "sharded      pass" in text, text
    code, text = python(EXAMPLES / "ring_layer.py", "--broken")
    assert code == 1 and "in attention.rotary" in text and "local to the rank" in text, text


def test_the_blame_does_not_rest_on_a_shrunk_case_that_barely_fails():
    ring = runpy.run_path(EXAMPLES / "ring_layer.py")
    torch.manual_seed(19)
    layer = ring["Layer"](is_broken=True).bfloat16()
    result = seamcheck.check_model(layer, ring["forward"], width=64, ways="sharded", cp=2)
    assert result.ways["sharded"].module == "attention.rotary", result


def test_the_megatron_example(python):
    code, text = python(EXAMPLES / "megatron_layer.py")
    assert code == 0 and "2 passed" in text, text


def test_where_a_fork_will_not_do_the_model_is_sent_to_new_interpreters(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    model = wired(torch.bfloat16, "layers.1.conv", "no_exchange")
    result = seamcheck.check_model(model, width=WIDTH, ways="sharded", cp=2, lens=[4])
    assert result.ways["sharded"].module == "layers.1.conv", result
    model.lock = threading.Lock()
    with pytest.raises(seamcheck.InvalidInput, match="give a function that builds it"):
        seamcheck.check_model(model, width=WIDTH)


@pytest.mark.parametrize("number", range(4))
def test_a_hook_that_was_numbered_in_another_process_is_kept(number, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4))
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", number)
    model[0].register_forward_hook(lambda module, inputs, output: output.cumsum(0))
    torch.utils.hooks.RemovableHandle.next_id = 0  # As in a worker that unpickles the model.
    result = seamcheck.check_model(
        model, lambda model, x, cu_seqlens: model(x), width=4, ways="packed", lens=[3, 5]
    )
    assert result.ways["packed"].status == "fail"
