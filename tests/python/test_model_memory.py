"""The model check keeps its record in files that have no name, and does not need room for them."""

import ctypes
import os
import pickle
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from wired_model import WIDTH, wired

import seamcheck
from seamcheck.models import bench, tables

LENS, WIDE = [257, 1, 130, 33], 128


class Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


def allocated_bytes():
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    counts = read().counts
    return counts[4] + counts[7]  # In mappings, and in heaps.


def deep(layers):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDE, 3 * WIDE), nn.GELU(), nn.Linear(3 * WIDE, WIDE))
            for _ in range(layers)
        )
    )


def bytes_of_a_layer():
    """In a training step: its weights, and the inputs that its three modules save."""
    return 4 * (sum(weight.numel() for weight in deep(1).parameters()) + sum(LENS) * 7 * WIDE)


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.parametrize(
    ("way", "share"),
    [("packed", 1.15), ("padded", 1.15), ("accumulated", 1.15), ("sharded", 0.8), ("chunked", 0.9)],
)
def test_memory_grows_with_depth_as_one_run_does(way, share, tmp_path):
    def peak(layers):
        def forward(model, x, cu_seqlens, cu_seqlens_padded, is_real, group, cache, num_tokens):
            y = model(x) * is_real[:, None]
            with open(tmp_path / str(layers), "a") as log:  # Each rank is a process of its own.
                print(allocated_bytes() - before, file=log)
            return y

        before = allocated_bytes()
        options = {"width": WIDE, "ways": way, "lens": LENS, "cp": 2}
        assert seamcheck.check_model(lambda: deep(layers), forward, **options)
        return max(map(int, (tmp_path / str(layers)).read_text().split()))

    growth = (peak(10) - peak(2)) / 8
    assert bytes_of_a_layer() / 2 < growth < share * bytes_of_a_layer()


def test_the_files_are_private_and_have_no_name_that_a_kill_could_leave(tmp_path, monkeypatch):
    def forward(model, x, cu_seqlens, group):
        if group.size() > 1:
            files = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
            own = [path.stat() for path in files if path.resolve().parent == tmp_path]
            assert any(file.st_size for file in own) and not os.listdir(tmp_path)
            assert {(file.st_nlink, file.st_mode & 0o077) for file in own} == {(0, 0)}
            os.kill(os.getpid(), signal.SIGKILL)
        return model(x)

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # The model goes in a file too.
    result = seamcheck.check_model(nn.Linear(8, 8), forward, width=8, ways="sharded", cp=2)
    assert "crashed (Killed)" in result.ways["sharded"].reason and not os.listdir(tmp_path)


def test_a_disk_that_fills_up_changes_no_verdict(monkeypatch):
    def build():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # In the workers alone.
        return model

    model = wired(torch.bfloat16, "layers.1.conv", "no_exchange")
    options = {"width": WIDTH, "ways": ["padded", "sharded"], "cp": 2, "lens": [9, 4]}
    monkeypatch.setattr(bench, "_NOTABLE_BYTES", 0)
    usual, full = (seamcheck.check_model(each, **options) for each in (model, build))
    assert [way.status for way in full.verdicts] == ["pass", "fail"], full
    for key in ("ratios", "module", "cause", "reason"):
        assert [w.details[key] for w in full.verdicts] == [w.details[key] for w in usual.verdicts]
    assert "kept in memory" in full.text


def test_tables_take_half_of_the_free_space_at_most(monkeypatch):
    monkeypatch.setattr(tables, "_is_in_memory", lambda file: False)
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([1, 1, 0, 0, 200, *[0] * 5]))
    own, rows = tables.Tables(5), np.arange(8, dtype=np.float32).reshape(2, 4)
    for key in "ab":
        own.write(key, 1, rows)
        own.add(key, range(2, 4), rows)
    assert own.bytes_in_memory() == 80
    expected = [[0] * 4, rows[0], rows[0] + rows[1], rows[1], [0] * 4]
    for each in (own, pickle.loads(pickle.dumps(own))):
        np.testing.assert_array_equal([each["a"], each["b"]], [expected] * 2)


@pytest.mark.parametrize(
    ("chosen", "used"), [("", "/var/tmp"), ("/dev/shm", "/dev/shm"), ("/no/folder", "/dev/shm")]
)
def test_a_folder_in_memory_is_used_only_if_it_was_chosen_or_is_the_last(chosen, used, monkeypatch):
    if tables._is_in_memory("/var/tmp"):
        pytest.skip("needs /var/tmp on a disk")
    monkeypatch.setattr(tables, "_FOLDERS", ("/dev/shm", "/var/tmp"))
    monkeypatch.setenv("TMPDIR", chosen)
    with tables.unnamed_file() as file:
        assert Path(tables.path_of(file.fileno())).resolve().parent == Path(used).resolve()
