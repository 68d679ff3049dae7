"""The adapters' catalogue and `seamcheck doctor`. scripts/test-adapters runs every adapter."""

import dataclasses
import importlib
import json
from pathlib import Path

import pytest
import torch

import seamcheck
from seamcheck import adapters
from seamcheck.adapters.catalogue import MISFIT, Library
from seamcheck.adapters.importing import resolve_alone
from seamcheck.adapters.rows import row_of

CASE = "attention format=bshd lens=40,40 d=16 causal=1 data=sharp"
SDPA = adapters.ADAPTERS["torch:sdpa"]


@pytest.mark.parametrize("name", adapters.ADAPTERS)
def test_every_declaration_fits_the_matrix(name):
    """With no library, so it also holds for those that need a GPU."""
    here = Library((), lambda: ("cpu", "a card"))
    changes = {"library": here, "kernel": "builtins.print", "on_cpu": {}}
    loaded = dataclasses.replace(adapters.ADAPTERS[name], **changes).load()
    assert len(seamcheck.list_cases(loaded, tier="smoke")) > 15


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("flash-attn", "flash-attn cannot run here: flash-attn is not installed"),
        ("torch:varlen", "it needs a GPU"),
        ("torch", "torch has several adapters: torch:sdpa, "),
        ("flash-atn", "Did you mean 'flash-attn'"),
    ],
)
def test_a_backend_that_cannot_run_gives_a_reason(python, backend, reason):
    code, text = python("-m", "seamcheck", "run", f"--backend={backend}")
    assert code == 2 and reason in text and "Traceback" not in text, text


def test_a_library_that_has_changed_gives_a_reason():
    with pytest.raises(seamcheck.InvalidInput, match="torch.no_such_kernel does not load"):
        dataclasses.replace(SDPA, kernel="torch.no_such_kernel").load()
    other_arguments = dataclasses.replace(SDPA, kernel="torch.add").load(cp=1)
    result = seamcheck.run(other_arguments, cases=CASE)
    assert result.exit_code == 2 and "does not fit this version" in result.verdicts[0].reason


def rounded(kernel, q, k, v, causal):
    scores = (q @ k.mT / 4).masked_fill(torch.ones(40, 40).triu(1) > 0, -torch.inf)
    return scores.float().softmax(-1).to(q.dtype) @ v


def unmasked(kernel, q, k, v, causal):
    return kernel(q, k, v)


def raising(kernel, q, k, v, causal):
    raise ValueError("an index is out of range")


def declining(kernel, q, k, v, causal):
    raise ValueError("No available kernel")


@pytest.mark.parametrize(
    ("function", "verdict"),
    [(rounded, "imprecise"), (unmasked, "wrong"), (raising, "raises"), (declining, "unsupported")],
)
def test_the_kinds_of_failure_are_kept_apart(function, verdict):
    adapter = dataclasses.replace(SDPA, function=function)
    result = seamcheck.run(adapter.load(cp=1), cases=CASE)
    row = row_of(adapter, result.report, "")
    assert row["verdict"] == verdict and row["counts"][verdict] == 1, result


def test_an_adapter_that_fits_only_some_cases_does_not_pass():
    report = seamcheck.run(SDPA.load(cp=1), cases=[CASE, f"{CASE} seed=1"]).report
    report["cases"][1].update(status="unsupported", reason=f"{MISFIT}: no such argument")
    row = row_of(SDPA, report, "")
    assert (row["verdict"], row["reason"]) == ("raises", "no such argument")


@pytest.mark.parametrize(
    ("file", "source", "arguments", "code", "expected"),
    [
        (
            "megatron/core/utils.py",
            "def get_batch_on_this_cp_rank(batch, cp_group):\n"
            "    return batch if cp_group.size() == 1 else None",
            ["megatron:split", "--where=cp=1|2"],
            1,
            "Raises on some valid cases: megatron:split.",
        ),
        (
            "megatron/core/utils.py",
            "def get_batch_on_this_cp_rank(batch, cp_group):\n    return batch",
            ["megatron:split", "--where=cp=1"],
            0,
            "but gradients were not judged: megatron:split.",
        ),
        ("torch/__init__.py", "raise ImportError('no cuDNN')", ["torch"], 2, "does not load"),
    ],
)
def test_doctor_calls_no_broken_or_half_judged_library_safe(
    python, tmp_path, monkeypatch, file, source, arguments, code, expected
):
    for folder in reversed(Path(file).parents[:-1]):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").touch()
    (tmp_path / file).write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    found, text = python("-m", "seamcheck", "doctor", *arguments)
    assert found == code and expected in text, text
    assert "Safe on" not in text and "Traceback" not in text, text


def test_a_failure_that_found_no_time_is_not_called_wrong():
    report = seamcheck.run(
        dataclasses.replace(SDPA, function=unmasked).load(cp=1), cases=CASE
    ).report
    report["cases"][0]["warnings"] = ["it may be imprecise, as others alike are"]
    assert row_of(SDPA, report, "")["verdict"] == "undiagnosed"


def test_a_failure_that_passes_alone_gets_the_command_of_its_run():
    report = seamcheck.run(
        dataclasses.replace(SDPA, function=unmasked).load(cp=1), cases=CASE
    ).report
    report["cases"][0]["diagnosis"]["cause_id"] = "not_repeatable"
    [failure] = row_of(SDPA, report, "--tier=smoke")["failures"]
    assert failure["command"] == "seamcheck run --backend torch:sdpa --tier=smoke --jobs=1"


def test_a_kernel_loads_though_its_package_does_not(tmp_path, monkeypatch):
    folder = tmp_path / "broken_library/kernels"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("raise ImportError('it needs more')")
    (folder / "helpers.py").write_text("kernel = 7")
    (folder / "ring.py").write_text("from .helpers import kernel")
    monkeypatch.syspath_prepend(tmp_path)
    assert resolve_alone("broken_library.kernels.ring.kernel") == 7
    with pytest.raises(ImportError, match="it needs more"):
        importlib.import_module("broken_library")


def test_doctor(python, tmp_path):
    names = "torch:sdpa", "megatron:roll-packed", "flash-attn"
    code, text = python("-m", "seamcheck", "doctor", *names, "--where=cp=1", "--json=rows.json")
    assert code == 1 and "Safe on the cases that were tried: torch:sdpa." in text, text
    rows = {row["name"]: row for row in json.loads((tmp_path / "rows.json").read_text())["kernels"]}
    assert [rows[name]["verdict"] for name in names] == ["pass", "wrong", "not run"]
    assert rows["torch:sdpa"]["versions"] == {"torch": torch.__version__.partition("+")[0]}
    repeat = rows["megatron:roll-packed"]["failures"][0]["command"]
    assert repeat.startswith("seamcheck run --backend megatron:roll-packed --case 'roll")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["flash-attn"], "Nothing could be judged"),
        (["megatron:roll", "fla", "--where=cp=1"], "Not judged: fla:gdn"),
        (["--tier=smok"], "smoke"),
        (["--where=bogus=1"], "seamcheck: no case has the key 'bogus'"),
        (["--json=no/such.json"], "cannot write the report to no/such.json"),
        (["torhc"], "Did you mean 'torch'"),
    ],
)
def test_doctor_is_not_green_without_evidence(python, arguments, message):
    code, text = python("-m", "seamcheck", "doctor", *arguments)
    assert code == 2 and message in text and "seamcheck: seamcheck:" not in text, text
