"""`seamcheck golden`, as a port's author and a maintainer use it."""

import subprocess

import h5py

import seamcheck
from seamcheck.core.library import program


def golden(*arguments):
    command = [program(), "golden", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stdout + done.stderr


def test_a_port_is_judged_from_exported_files_and_its_outputs_are_never_lost(tmp_path):
    export = ["export", "--op=conv1d", "--where=cp=2", "--output", tmp_path]
    assert golden(*export)[0] == 0
    paths = sorted(tmp_path.iterdir())
    assert seamcheck.check(tmp_path).exit_code == 2
    for path in paths:
        with h5py.File(path, "a") as file:
            file["outputs/y"] = file["expected/y"][()]
    assert seamcheck.check(tmp_path).summary["pass"] == len(paths) > 0
    code, text = golden(*export)
    assert code == 2 and "--force" in text
    assert "y" in seamcheck.load(paths[0]).outputs
    assert golden(*export, "--force")[0] == 0


def test_diff_shows_what_moved_between_two_files(tmp_path):
    old, new = tmp_path / "old.h5", tmp_path / "new.h5"
    golden("export", "--case=roll lens=4", "--output", old)
    golden("export", "--case=roll lens=4 fill=7", "--output", new)
    assert golden("diff", old, old)[0] == 0
    code, text = golden("diff", old, new)
    assert code == 1 and "/expected/y: 1 of 4 values moved, most at [3, 0]: 0 became 7" in text
