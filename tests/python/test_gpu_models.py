"""The model check on a GPU. scripts/accept runs these, and CI skips them."""

import json
import subprocess
import sys

import pytest
import torch
from wired_model import WIDTH, wired

import seamcheck

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("arguments", "wrong"),
    [
        (["llama", "--dtype=fp32"], {}),
        (["mixtral"], {}),
        (["bloom", "--ways=packed,decoded"], {"packed": "transformer.h.0.self_attention"}),
    ],
    ids=["llama", "mixtral", "bloom"],
)
def test_a_tiny_model_gets_the_verdicts_of_a_cpu(tmp_path, arguments, wrong):
    command = [sys.executable, "-m", "seamcheck", "model", *arguments, "--json", tmp_path / "r"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == bool(wrong), done.stdout + done.stderr
    report = json.loads((tmp_path / "r").read_text())
    ways = [way for way in report["cases"] if way["way"] != "sharded"]
    assert {way["way"]: way["module"] for way in ways if way["status"] != "pass"} == wrong
    assert report["device"] == torch.cuda.get_device_name()


def test_a_module_on_the_card_is_checked_there_and_comes_back_unchanged():
    model = wired(torch.bfloat16, "layers.2.conv", "no_boundaries").cuda()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    result = seamcheck.check_model(model, width=WIDTH, ways=["packed", "decoded"])
    packed, decoded = result.ways.values()
    assert (packed.module, packed.cause) == ("layers.2.conv", "boundaries_ignored"), result
    assert decoded.status == "pass", result
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_two_ranks_share_one_card():
    model = wired(torch.bfloat16).cuda()
    result = seamcheck.check_model(model, width=WIDTH, ways=["sharded"], cp=2, lens=[17, 1, 6])
    assert result, result


def test_the_card_holds_the_model_and_one_run(tmp_path):
    layers, width, lens = 128, 256, [700, 1, 323]

    def build():
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        for layer in model:
            torch.nn.init.eye_(layer.weight)
        return model

    def forward(model, x, cu_seqlens):
        y = model(x)
        (tmp_path / "peak").write_text(str(torch.cuda.max_memory_allocated()))
        return y

    assert seamcheck.check_model(
        build, forward, width=width, ways="packed", lens=lens, device="cuda"
    )
    one_run, workspaces = 4 * layers * width * (width + sum(lens)), 96 * 2**20
    assert one_run < int((tmp_path / "peak").read_text()) < one_run + workspaces
