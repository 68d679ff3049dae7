"""Sound dumps, written with h5py, for tests that change one thing in them."""

import subprocess

import h5py
import numpy as np

from seamcheck.core.library import program

OFFSETS = [0, 7, 18]


def attention_file():
    """A sound fp16 dump, as its attributes and its datasets."""
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(18, heads, 8)).astype("f2").astype("f4") for heads in (4, 2, 2))
    sequence = np.searchsorted(OFFSETS, np.arange(18), side="right")
    visible = np.tril(sequence[:, None] == sequence[None, :])
    weights = np.exp(np.einsum("ihd,jhd->hij", q, k.repeat(2, 1)) / np.sqrt(8)) * visible
    o = np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v.repeat(2, 1))
    attributes = dict(seamcheck_format=1, op="attention", format="thd", dtype="fp16", causal=1)
    arrays = {"inputs/q": q, "inputs/k": k, "inputs/v": v, "outputs/o": o.astype("f2")}
    return attributes, {"cu_seqlens": np.array(OFFSETS, "i4"), **arrays}


def roll_file():
    attributes = dict(seamcheck_format=1, op="roll", format="thd", dtype="int64")
    x = np.array([1, 2, 3, 4]) + 2**60
    return attributes, {"cu_seqlens": [0, 4], "inputs/x": x, "outputs/y": np.append(x[1:], 0)}


def assert_refused(result, *words):
    code, text = result
    assert code == 2, text
    for word in words:
        assert word in " ".join(text.split())


def tensor(name):
    return attention_file()[1][name]


def check_changed(
    path,
    attributes=(),
    arrays=(),
    *,
    base=attention_file,
    each=None,
    edit=None,
    userblock=0,
    **storage,
):
    """Writes a file with changes, where None removes, and returns the exit code and the text."""
    base_attributes, base_arrays = base()
    with h5py.File(path, "w", userblock_size=userblock) as file:
        for name, value in {**base_attributes, **dict(attributes)}.items():
            if value is not None:
                file.attrs[name] = value
        for name, value in {**base_arrays, **dict(arrays)}.items():
            if value is not None and "/" in name:
                file.create_dataset(name, data=each(value) if each else value, **storage)
            elif value is not None:
                file[name] = value
        if edit:
            edit(file)
    done = subprocess.run([program(), "check", path], capture_output=True, text=True, timeout=20)
    return done.returncode, done.stdout + done.stderr
