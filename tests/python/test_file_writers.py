"""A kill, a full disk or a second writer loses nothing, and Ctrl-C leaves no process behind."""

import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import seamcheck
from seamcheck.core.library import program

RESULTS = Path(__file__).parents[1] / "perf/data/google_benchmark_1.7.json"
RUN = ["run", "--backend=cpu", "--case=roll"]
DUMP = Path(__file__).parents[1] / "cli/dumps/pass/conv1d-fp64.h5"


def start(*arguments, **options):
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([program(), *arguments], **streams | options)


def finish(process):
    text = process.communicate(timeout=300)[0]
    return process.returncode, text


def call(*arguments, **options):
    return finish(start(*arguments, **options))


def visible_files(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        path: (folder / path).read_bytes()
        for path in paths
        if not any(part.startswith(".") for part in path.parts)
    }


@pytest.fixture(params=["full disk", "kill"])
def cut_short(request, tmp_path):
    """Runs a command whose first write fails halfway, or kills it there, and looks for damage."""
    kills = request.param == "kill"

    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kills else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    def run(*arguments):
        before, entries = visible_files(tmp_path), set(tmp_path.rglob("*"))
        code, text = call(*arguments, preexec_fn=limit_files)
        assert visible_files(tmp_path) == before
        if kills:
            assert code == -signal.SIGXFSZ, text
        else:
            assert code == 2 and "cannot write" in text, text
            assert set(tmp_path.rglob("*")) == entries

    return run


def test_golden_regen(cut_short, tmp_path):
    folder = shutil.copytree(seamcheck.golden_files()[0].parent, tmp_path / "set")
    min(folder.glob("gdn-*")).write_bytes(b"damaged")
    cut_short("golden", "regen", "--dir", folder)
    assert call("golden", "regen", "--dir", folder)[0] == 0
    assert min(folder.glob("gdn-*")).read_bytes().startswith(b"\x89HDF")
    assert not list(folder.glob(".*"))


def test_perf_add(cut_short, tmp_path):
    add = ["perf", "add", RESULTS, "--history", tmp_path]
    assert call(*add)[0] == 0
    cut_short(*add, "--commit=another")
    cut_short(*add, "--conformance", RESULTS.with_name("report.json"))  # Rewrites the stored run.
    cut_short("perf", "dashboard", tmp_path, "--output", tmp_path / "page.html")
    code, text = call("perf", "compare", tmp_path, RESULTS)
    assert code == 2 and "no other run" in text  # It read the stored run, and knew it.


@pytest.mark.parametrize(
    "command",
    [
        ["check", DUMP, "--json"],
        ["check", DUMP, "--junit"],
        ["check", DUMP, "--html"],
        ["golden", "export", "--case=roll", "--force", "--output"],
    ],
    ids=lambda command: command[0] + command[-1],
)
def test_a_report_or_an_export(cut_short, tmp_path, command):
    old = tmp_path / ("old.h5" if "export" in command else "old")
    if command[0] != "check":  # Its old report would be removed as it starts.
        old.write_text("yesterday's")
    cut_short(*command, old)


def test_writers_at_once(tmp_path):
    report, history = tmp_path / "report.json", tmp_path / "history"
    writers = [start(*RUN, f"--seed={i}", "--json", report) for i in range(4)]
    writers += [
        start("perf", "add", RESULTS, "--history", history, f"--commit={c}") for c in "abab"
    ]
    assert [finish(writer)[0] for writer in writers] == [0] * 8
    assert json.loads(report.read_text())["summary"]["pass"] == 1
    assert {json.loads(run.read_text())["commit"] for run in history.glob("*/*")} == {"a", "b"}


def test_a_replaced_report_stays_private(tmp_path):
    report = tmp_path / "report.json"
    report.touch(0o600)
    assert call(*RUN, "--json", report)[0] == 0
    assert report.stat().st_size > 0 and report.stat().st_mode & 0o777 == 0o600


def test_a_report_to_standard_output_adds_to_a_log(tmp_path):
    log = tmp_path / "log"
    log.write_text("yesterday\n")
    with log.open("a") as file:
        assert call(*RUN, "--json=/dev/stdout", stdout=file)[0] == 0
    text = log.read_text()
    assert text.startswith("yesterday\n") and "cpu backend" in text and "seamcheck_report" in text


STUCK_RANKS = """
import os, time
import seamcheck

@seamcheck.implements("roll", cp=2)
def stuck(x):
    open(f"rank-{os.getpid()}", "w").close()
    time.sleep(120)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda s: s.name)
def test_no_rank_process_outlives_the_command(tmp_path, ending):
    (tmp_path / "mine.py").write_text(STUCK_RANKS)
    process = start(
        *["run", "--backend=mine.py:stuck", "--case=roll format=bshd lens=8 cp=2"],
        cwd=tmp_path,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while len(list(tmp_path.glob("rank-*"))) < 2:
        assert process.poll() is None, finish(process)
        time.sleep(0.05)
    os.killpg(process.pid, ending)  # As a terminal does.
    # The worker and its ranks hold the pipe too, so it closes only when all of them have ended.
    process.communicate(timeout=30)
    assert process.returncode == (2 if ending == signal.SIGINT else -ending)


@pytest.mark.parametrize("place", [None, "/dev/shm"])
@pytest.mark.parametrize(
    ("command", "notes"),
    [
        ([*RUN, "--json"], '{"monday": {"seamcheck_report": 1}}'),
        ([*RUN, "--junit"], 'It starts with <testsuites name="seamcheck">.'),
        (["perf", "compare", RESULTS, RESULTS, "--markdown"], "### Performance: what we learned"),
    ],
)
def test_a_file_that_only_speaks_of_a_report_is_kept(place, command, notes):
    with tempfile.TemporaryDirectory(dir=place) as folder:
        path = Path(folder, "notes")
        path.write_text(notes)
        code, text = call(*command, path)
        assert code == 2 and "no report of this kind" in text and path.read_text() == notes


@pytest.mark.parametrize("flag", ["--timeout", "--jobs", "--seed"])
def test_a_report_does_not_outlive_a_mistyped_number(tmp_path, flag):
    report = tmp_path / "report.xml"
    assert call(*RUN, "--junit", report)[0] == 0
    code, text = call(*RUN, "--junit", report, flag, "1m")
    assert code == 2 and flag in text and not report.exists()
