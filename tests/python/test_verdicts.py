"""What a verdict means: no green without evidence, and no file lost. Through the program."""

import json
import shlex
import shutil
import signal
import subprocess
import textwrap
import time

import h5py
import numpy as np
import pytest
import torch

import seamcheck
from seamcheck.core.library import program
from seamcheck.running.run import environment

FAULT = ["--backend", "fault:roll-unpadded-offsets", "--op", "roll", "--tier", "smoke"]
CPU = ["--backend", "cpu", "--op", "roll", "--tier", "smoke"]


@pytest.fixture
def command(tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [program(), *map(str, arguments)],
            cwd=tmp_path,
            env=environment(),
            capture_output=True,
            text=True,
            timeout=600,
        )
        return done.returncode, done.stdout + done.stderr

    return run


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def save_sound(path, op, output, offsets, stored=None, **values):
    """`stored` stands in for what the file says of its layout."""
    result = seamcheck.reference.evaluate(op, cu_seqlens=offsets, **values)[output]
    layout = stored or {"cu_seqlens": offsets}
    seamcheck.save(path, op, **values, **layout, **{output: result.astype(np.float32)})


def save_convolution(path, x=None, width=4, **layout):
    x = normal(16, 3) if x is None else x
    save_sound(path, "conv1d", "y", [0, 8, 16], layout, x=x, weight=normal(3, width))


def test_refusals_are_no_evidence_unless_they_are_all_that_was_asked_for(command):
    invalid = ["--case", "attention dtype=fp64 hq=3 hkv=2 expect=refuse"]
    code, text = command("run", "--backend=cpu", *invalid, "--case", "attention dtype=fp64")
    assert code == 2 and "no evidence" in text
    assert command("run", "--backend=cpu", *invalid)[0] == 0
    assert command("run", "--backend=cpu", "--case", "attention lens=0")[0] == 2


def test_the_last_lines_say_what_was_never_judged(command):
    code, text = command("run", *CPU[:4], "--where", "format=thd cp=1|2 grad=0 fill=0")
    left_out = text.splitlines()[-2].removeprefix("  roll: ").split(", ")
    assert code == 0
    assert {"format=bshd", "cp=8", "gradients", "fill", "output dx"} <= set(left_out)
    assert not {"format=thd", "cp=2", "shift", "output y"} & set(left_out)


def test_a_dump_that_cannot_fail_is_refused(command, tmp_path):
    save_convolution(tmp_path / "sound.h5")
    save_convolution(tmp_path / "pointwise.h5", width=1)
    save_convolution(tmp_path / "zeros.h5", x=np.zeros((16, 3), np.float32))
    q, v, beta = normal(16, 1, 8) / 4, normal(16, 1, 8), np.ones((16, 1), np.float32)
    for name, g in [("forgetful", -50), ("mindful", -0.01)]:
        values = {"q": q, "k": q, "v": v, "beta": beta, "g": g * beta}
        save_sound(tmp_path / f"{name}.h5", "gdn", "o", [0, 8, 16], **values)
    assert command("check", "sound.h5", "pointwise.h5", "mindful.h5")[0] == 0
    for name, words in [("zeros", "all zeros"), ("forgetful", "ignores the boundaries")]:
        code, text = command("check", f"{name}.h5")
        assert code == 2 and words in text


@pytest.mark.parametrize(
    "layout",
    [
        {"cu_seqlens": [0, 8]},
        {"cu_seqlens": [0, 8], "cp": 2},
        {"cu_seqlens": [0, 4, 8], "cu_seqlens_padded": [0, 8, 16], "cp": 2},
    ],
)
def test_local_offsets_do_not_turn_tokens_into_padding(command, tmp_path, layout):
    save_convolution(tmp_path / "local.h5", **layout)
    code, text = command("check", "local.h5")
    assert code == 2 and "divided by cp" in text and "padding_rows=8" in text
    save_convolution(tmp_path / "stated.h5", **layout, padding_rows=8)
    assert command("check", "stated.h5")[0] == 0


def test_a_folder_check_accounts_for_all_that_it_holds(command, tmp_path):
    for folder in ("dumps", "elsewhere"):
        (tmp_path / folder).mkdir()
    save_convolution(tmp_path / "elsewhere/a.h5")
    shutil.copy(tmp_path / "elsewhere/a.h5", tmp_path / "dumps/matlab.mat")
    (tmp_path / "dumps/linked").symlink_to("../elsewhere")
    (tmp_path / "dumps/loop").symlink_to(".")
    (tmp_path / "dumps/notes.txt").write_text("step 240")
    code, text = command("check", "dumps")
    assert code == 0 and "2 passed" in text and "dumps/notes.txt" in text
    np.savez(tmp_path / "dumps/raw.npz", x=[1])
    code, text = command("check", "dumps")
    assert code == 2 and "seamcheck convert" in text


def test_a_file_in_a_newer_hdf5_format_is_not_called_damaged(command, tmp_path):
    save_convolution(tmp_path / "old.h5")
    with (
        h5py.File(tmp_path / "old.h5") as old,
        h5py.File(tmp_path / "new.h5", "w", libver="latest") as new,
    ):
        new.attrs.update(old.attrs)
        for name in ("cu_seqlens", "inputs/x", "inputs/weight", "outputs/y"):
            new.create_dataset(name, data=old[name][()], compression="gzip")
    code, text = command("check", "new.h5")
    assert code == 0 or (code == 2 and "newer HDF5 format" in text and "libver" in text)


def test_a_report_replaces_only_its_own_kind_and_never_outlives_a_run(command, tmp_path):
    reports = ["--json=r.json", "--junit=r.xml", "--html=r.html"]
    for slip in (["--backend=./absent.so"], ["--tier=huge"], ["--nonsense"]):
        assert command("run", *CPU, *reports)[0] == 0
        assert command("run", *reports, *slip)[0] == 2
        assert not list(tmp_path.iterdir())
    for flag in ("--json", "--junit", "--html"):
        (tmp_path / "dump.pt").write_text("weights")
        code, text = command("run", *CPU, flag, "dump.pt")
        assert code == 2 and "--force" in text and (tmp_path / "dump.pt").read_text() == "weights"
        assert command("run", *CPU, flag, "dump.pt", "--force")[0] == 0


def test_a_junit_file_is_not_green_without_evidence(command, tmp_path):
    assert command("run", "--backend=cpu", "--case=attention dtype=fp64", "--junit=r.xml")[0] == 2
    assert 'errors="1"' in (tmp_path / "r.xml").read_text()


def test_known_failures_keep_the_suite_on_and_the_list_shrinks(command, tmp_path):
    known = tmp_path / "known.txt"
    known.write_bytes(
        b"\xef\xbb\xbf# ours\r\n\r\nroll format=thd  # reads the unpadded offsets\r\n"
    )
    code, text = command("run", *FAULT, "--known", known, "--json=r.json")
    summary = json.loads((tmp_path / "r.json").read_text())["summary"]
    assert code == 0 and summary["known"] > 0 == summary["fail"] and "reads the unpadded" in text
    code, text = command("run", *CPU, "--known", known)
    assert code == 1 and "now pass" in text
    known.write_text("roll format=bshd\n")
    assert command("run", *FAULT, "--known", known)[0] == 1
    assert command("run", *FAULT, "--known", known, "--update-known")[0] == 0
    assert len(known.read_text().splitlines()) == summary["known"]
    assert command("run", *FAULT, "--known", known)[0] == 0
    known.write_text("\nroll fromat=thd\n")
    code, text = command("run", *FAULT, "--known", known)
    assert code == 2 and "line 2" in text


def test_a_known_descriptor_hides_no_other_case(command, tmp_path):
    case = "roll format=thd dtype=int64 lens=7,11 padded=8,12 cp=2 c=1"
    (tmp_path / "known.txt").write_text(case)
    run = ["run", *FAULT[:2], "--known=known.txt", "--case"]
    assert command(*run, case)[0] == 0
    assert command(*run, f"{case} shift=-2")[0] == 1


BACKENDS = """
    import pathlib, time
    import numpy as np
    import seamcheck

    PLANS = {}

    def rolled(x, shift, fill):
        y = np.roll(x, shift, axis=1)
        y[:, : max(shift, 0)] = y[:, max(x.shape[1] + min(shift, 0), 0) :] = fill
        return y

    @seamcheck.implements("roll", arrays="numpy", dtypes="int64")
    def cached(x, shift, fill):
        return rolled(x, PLANS.setdefault((x.shape, fill), shift), fill)

    @seamcheck.implements("roll", arrays="numpy")
    def stuck(x):
        if x.shape[1] == 5:
            pathlib.Path("stuck").touch()
            time.sleep(500)
        return rolled(x, -1, 0)
"""


def test_a_dependence_on_an_earlier_call_is_found_and_its_command_fails_again(command, tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(BACKENDS))
    by_luck = [f"--case=roll format=bshd lens=9 shift={shift}" for shift in (-1, -2)]
    for selection in (["--where=probe=history"], by_luck):
        assert (
            command("run", "--backend=mine.py:cached", "-j1", "--json=r.json", *selection)[0] == 1
        )
        cases = json.loads((tmp_path / "r.json").read_text())["cases"]
        failure = next(case for case in cases if case["status"] == "fail")
        assert failure["diagnosis"]["cause_id"] == "earlier_call" and "shrunk" not in failure
        assert command(*shlex.split(failure["command"])[1:])[0] == 1


def test_a_long_check_suggests_a_sample_and_keeps_it_when_interrupted(tmp_path):
    v = normal(60000, 1, 16)
    o = (np.cumsum(v, 0, np.float64) / np.arange(1, len(v) + 1)[:, None, None]).astype(np.float32)
    values = {"q": np.zeros_like(v), "k": v, "v": v, "o": o, "cu_seqlens": [0, len(v)]}
    seamcheck.save(tmp_path / "long.h5", "attention", causal=True, **values)
    with subprocess.Popen(
        [program(), "check", "long.h5", "--json=r.json"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as judge:
        assert "--sample" in judge.stderr.readline()
        judge.terminate()
    (case,) = json.loads((tmp_path / "r.json").read_text())["cases"]
    assert judge.returncode == 2 and case["status"] == "pass" and case["sampled_rows"] > 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_reports_what_it_judged(tmp_path, signal_number):
    (tmp_path / "mine.py").write_text(textwrap.dedent(BACKENDS))
    cases = [f"--case=roll format=bshd lens={length}" for length in (3, 4, 5, 6)]
    with subprocess.Popen(
        [program(), "run", "--backend=mine.py:stuck", "-j1", "--json=r.json", *cases],
        cwd=tmp_path,
        env=environment(),
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as judge:
        while not (tmp_path / "stuck").exists() and judge.poll() is None:
            time.sleep(0.05)
        judge.send_signal(signal_number)
    report = json.loads((tmp_path / "r.json").read_text())
    assert judge.returncode == 2 and report["interrupted"] and report["summary"]["pass"] == 2


@pytest.mark.parametrize("omitted", ["strides", "option"])
def test_a_plan_that_is_kept_under_too_short_a_key_gets_a_command_that_fails_again(omitted):
    """As in PyTorch's cuDNN attention, whose graphs are cached without the gradient's strides."""
    plans = {}

    @seamcheck.implements("roll", strided=True, gradients=False, arrays="numpy")
    def roll(x, fill):
        y = np.full_like(x, fill)
        y[:, :-1] = x[:, 1:]
        kept = x.strides if omitted == "strides" else fill
        return y + (plans.setdefault(x.shape, kept) != kept)

    case = "roll format=bshd lens=9 c=3"
    [failure] = seamcheck.run(roll, cases=[case, f"{case} fill=2 memory=strided"]).failures
    assert failure.details["diagnosis"]["cause_id"] == "earlier_call"
    assert "probe=history" in failure.details["command"]


@pytest.mark.parametrize("pack", [lambda y, dy: (y, dy), lambda y, dy: {"y": y}])
def test_autograd_does_not_stand_in_for_a_backward_pass_of_its_own(pack):
    @seamcheck.implements("roll")
    def roll(x, dy):
        return pack(torch.nn.functional.pad(x[:, 1:], (0, 0, 0, 1)), dy)

    [failure] = seamcheck.run(roll, cases=["roll format=bshd dtype=fp32 lens=9 grad=1"]).failures
    assert "returned no gradient" in failure.reason


@pytest.mark.parametrize(("left", "is_sound"), [(1023, True), (1022, False), (1024, False)])
def test_a_long_window_is_exceeded_in_the_smallest_tier(left, is_sound):
    sizes = {"hq": 1, "hkv": 1, "d": 16, "dv": 16, "dtypes": ["bf16"], "gradients": False}

    @seamcheck.implements("attention", causal=True, window_left=1023, **sizes)
    def local(q, k, v):
        back = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
        heads = (x.transpose(1, 2).float() for x in (q, k, v))
        o = torch.nn.functional.scaled_dot_product_attention(*heads, (back >= 0) & (back <= left))
        return o.transpose(1, 2).to(q.dtype)

    result = seamcheck.run(local, tier="smoke")
    assert bool(result) == is_sound, result
    assert "window_left" not in result.report["left_out"]["attention"]


@pytest.mark.parametrize("topk", [2048, 9000])
def test_a_selection_that_reads_no_score_fails_or_is_said_to_be_untried(topk):
    @seamcheck.implements("qsa_select", topk=topk, block_size=1, hi=1, di=8, arrays="numpy")
    def first_keys(q, k_blocks):
        ids = np.where(np.arange(topk) <= np.arange(q.shape[1])[:, None], np.arange(topk), -1)
        return np.broadcast_to(ids.astype(np.int32), (len(q), *ids.shape))

    result = seamcheck.run(first_keys, tier="smoke")
    is_untried = "topk" in result.report["left_out"]["qsa_select"]
    assert (bool(result.failures), is_untried) == (topk == 2048, topk == 9000), result


def test_a_cache_is_not_asked_of_a_convolution_that_takes_padding_for_tokens():
    conventions = seamcheck.Conventions(padding_as_tokens=True)

    @seamcheck.implements("conv1d", conventions=conventions, arrays="numpy")
    def convolve(x, weight, x0): ...

    case = "conv1d format=bshd lens=5,9 c=4 with=x0,xt"
    [verdict] = seamcheck.run(convolve, cases=[case]).verdicts
    assert verdict.status == "unsupported" and "padding" in verdict.reason


def test_known_crashes_are_no_evidence(tmp_path):
    @seamcheck.implements("roll", arrays="numpy")
    def roll(x):
        raise ImportError("no such kernel")

    (tmp_path / "known.txt").write_text("roll")
    result = seamcheck.run(roll, tier="smoke", known=tmp_path / "known.txt")
    assert result.summary["known"] > 0 and result.exit_code == 2


def test_a_known_failure_outside_the_selection_is_kept(command, tmp_path):
    known = tmp_path / "known.txt"
    known.write_text("roll format=thd  # why\n")
    assert command("run", *CPU, "--where=cp=1", "--known", known, "--update-known")[0] == 0
    assert known.read_text() == "roll format=thd  # why\n"
    assert command("run", *CPU, "--where=format=thd", "--known", known)[0] == 1


def test_a_flat_tensor_without_offsets_is_refused_by_its_name():
    with pytest.raises(seamcheck.InvalidInput, match=r"x has the shape \(5,\).*cu_seqlens"):
        seamcheck.reference.evaluate("loss", x=normal(5))


def test_smoke_catches_a_window_that_ends_at_the_number_of_keys():
    """FlashAttention-2 takes that for no end, which is too near if there are more queries."""

    @seamcheck.implements(
        "attention",
        gradients=False,
        causal=False,
        align="bottom_right",
        conventions=seamcheck.Conventions(padding_as_tokens=True),
    )
    def attend(q, k, v, seqlens_k, window_size, scale):
        left, right = window_size
        if left >= 0 and right < 0:
            right = k.shape[1]
        options = {"window_left": left, "window_right": right, "scale": scale}
        return seamcheck.reference.attention(q, k, v, **options)["o"]

    result = seamcheck.run(attend, tier="smoke", where="window_right=-1 causal=0 cp=1")
    assert result.summary["pass"] > 0 and result.summary["fail"] > 0, result
    assert all("lens_k=" in failure.name for failure in result.failures), result
