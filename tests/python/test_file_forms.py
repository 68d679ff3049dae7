"""Files as people really save them, written with h5py and put to `seamcheck check`."""

import subprocess

import h5py
import numpy as np
import pytest

from seamcheck._library import program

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


@pytest.fixture
def check(tmp_path):
    """Writes a file with changes, where None removes, and returns the exit code and the text."""

    def run(attributes=(), arrays=(), *, base=attention_file, each=None, edit=None, **storage):
        base_attributes, base_arrays = base()
        path = tmp_path / "a dump, 试验.h5"
        with h5py.File(path, "w") as file:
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
        done = subprocess.run(
            [program(), "check", path], capture_output=True, text=True, timeout=20
        )
        return done.returncode, done.stdout + done.stderr

    return run


def assert_refused(result, *words):
    code, text = result
    assert code == 2, text
    for word in words:
        assert word in " ".join(text.split())


def tensor(name):
    return attention_file()[1][name]


def test_the_plain_file_passes_and_a_wrong_option_fails(check):
    assert check()[0] == 0
    assert check({"causal": 0})[0] == 1


@pytest.mark.parametrize(
    "attributes",
    [
        {"op": np.bytes_("attention"), "format": np.array(b"THD", "S16")},
        {"op": "  Attention ", "dtype": "torch.float16"},
        {"op": np.array(["attention"], h5py.string_dtype()), "dtype": np.array([b"half"])},
        {"causal": True},
        {"causal": None, "window_size": [-1, 0], "cu_seqlens_q": OFFSETS, "cu_seqlens_kv": OFFSETS},
        {"causal": "True"},
        {"causal": "yes"},
        {"causal": np.array([[1.0]]), "seamcheck_format": np.array([1.0]), "cp": np.uint8(1)},
        {"causal": None, "Causal": 1},
        {"scale": np.float32(8**-0.5), "seamcheck_format": "1"},
        {"dropout_p": 0.0, "hq": 4, "accumulate": "bfloat16"},
    ],
    ids=str,
)
def test_attribute_forms(check, attributes):
    code, text = check(attributes)
    assert code == 0, text


@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4", "<f8", ">f8", np.longdouble])
def test_float_widths_and_byte_orders(check, dtype):
    assert check(each=lambda array: array.astype(dtype))[0] == 0


@pytest.mark.parametrize(
    "storage",
    [
        dict(compression="gzip", shuffle=True, fletcher32=True),
        dict(compression="lzf", shuffle=True),
    ],
    ids=str,
)
def test_compression(check, storage):
    assert check(each=lambda array: array.astype("f8"), **storage)[0] == 0


@pytest.mark.parametrize("dtype", ["u1", ">i2", "u4", "i8", ">u8", "f8"])
def test_offsets_of_any_type_as_dataset_or_attribute(check, dtype):
    offsets = np.array(OFFSETS, dtype)
    assert check(arrays={"cu_seqlens": offsets[None]})[0] == 0
    assert check({"cu_seqlens": offsets}, {"cu_seqlens": None})[0] == 0


def test_options_as_datasets(check):
    assert check({"causal": None, "op": None}, {"causal": True, "op": "attention"})[0] == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_a_batch_axis_of_one(check, axis):
    assert check(each=lambda array: np.expand_dims(array, axis))[0] == 0
    assert check(base=roll_file, each=lambda array: np.expand_dims(array, axis))[0] == 0


@pytest.mark.parametrize("offsets", [[0, 2, 4], [9, -3], "None"], ids=str)
def test_offsets_change_nothing_under_bshd(check, offsets):
    code, text = check(
        {"format": "bshd"}, {"cu_seqlens": offsets}, base=roll_file, each=lambda array: array[None]
    )
    assert code == 0, text


def test_moved_rows_are_compared_exactly(check):
    y = roll_file()[1]["outputs/y"]
    assert check(arrays={"outputs/y": y + [1, 0, 0, 0]}, base=roll_file)[0] == 1
    small = {"inputs/x": [1, 2, 3, 4]}
    assert check(arrays={**small, "outputs/y": [2.0, 3, 4, 0]}, base=roll_file)[0] == 0
    for dtype in ("int32", "bf16"):
        wrong = {**small, "outputs/y": [2.001, 3, 4, 0]}
        assert check({"dtype": dtype}, wrong, base=roll_file)[0] == 1


def test_a_boolean_mask_rolls(check):
    masks = {"inputs/x": [True, False, True, True], "outputs/y": [False, True, True, False]}
    assert check({"dtype": "int32"}, masks, base=roll_file)[0] == 0


def test_an_adjoint_needs_no_forward_input(check):
    arrays = {"inputs/x": None, "outputs/y": None, "inputs/dy": [1, 2, 3, 4]}
    assert check(arrays={**arrays, "outputs/dx": [0, 1, 2, 3]}, base=roll_file)[0] == 0
    assert check(arrays={**arrays, "outputs/dx": [4, 1, 2, 3]}, base=roll_file)[0] == 1


def test_padding_may_hold_anything(check):
    def pad(array):
        return np.insert(array.astype("f8"), [7, 18], [[[np.nan]], [[1e300]]], axis=0)

    assert check(arrays={"cu_seqlens_padded": [0, 8, 20]}, each=pad)[0] == 0


def test_an_unrelated_attribute_is_mentioned(check):
    code, text = check({"learning_rate": 3e-4})
    assert code == 0 and "learning_rate" in text


@pytest.mark.parametrize(
    ("attributes", "arrays", "words"),
    [
        ({}, {"cu_seqlens": [7, 11]}, ["lengths", "running sums"]),
        ({}, {"cu_seqlens": None}, ["cu_seqlens"]),
        ({}, {"cu_seqlens": [0, 7.5, 18]}, ["integers"]),
        ({"dtype": "bf16"}, {}, ["bf16 cannot hold", "position"]),
        ({"causal": None, "casual": 1}, {}, ["Did you mean 'causal'"]),
        ({"causal": None, "is_causal": 1}, {}, ["Did you mean 'causal'"]),
        ({"softmax_scale": 0.3}, {}, ["Did you mean 'scale'"]),
        ({"dropout_p": 0.1}, {}, ["dropout_p", "not modelled"]),
        ({"l2norm": 1}, {}, ["l2norm", "not modelled"]),
        ({}, {"inputs/sinks": np.ones(4)}, ["sinks", "not modelled"]),
        ({}, {"outputs/lsee": np.ones((18, 4))}, ["Did you mean 'lse'"]),
        ({}, {"output/lse": np.ones((18, 4))}, ["/outputs/lse"]),
        ({}, {"outputs/lse": np.ones((4, 18))}, ["transpose"]),
        ({}, {"outputs/dq": tensor("inputs/q")}, ["/inputs/do"]),
        ({}, {"inputs/v": None}, ["/inputs/v"]),
        ({}, {"inputs/q": tensor("inputs/q") * np.nan}, ["nan", "position 0 of sequence 0"]),
        ({}, {"inputs/q": tensor("inputs/q").astype("f2").view("u2")}, ["raw", "float32"]),
        ({}, {"inputs/q": tensor("inputs/q").astype("f2").view("V2")}, ["raw", "float32"]),
        ({}, {"rank0/outputs/o": tensor("outputs/o")}, ["both whole"]),
        ({"seamcheck_format": 2}, {}, ["upgrade"]),
        ({"seamcheck_format": None}, {}, ["seamcheck_format"]),
        ({"cp": 2**40}, {}, ["cp="]),
        ({"causal": [1, 0]}, {}, ["one number"]),
    ],
    ids=lambda value: "+".join(value),
)
def test_refusals_name_cause_and_cure(check, attributes, arrays, words):
    assert_refused(check(attributes, arrays), *words)


def test_heads_first_tensors(check):
    assert_refused(check(each=lambda array: array.swapaxes(0, 1)), "heads-first")
    assert_refused(
        check({"format": "bshd"}, each=lambda array: array.swapaxes(0, 1)[None]), "heads-first"
    )


def test_a_file_cannot_lead_to_another(check, tmp_path):
    q = tensor("inputs/q")
    other, raw = tmp_path / "other.h5", tmp_path / "raw.bin"
    with h5py.File(other, "w") as file:
        file["q"] = q
    q.tofile(raw)
    virtual = h5py.VirtualLayout(q.shape, q.dtype)
    virtual[:] = h5py.VirtualSource(other, "q", q.shape)
    edits = {
        "external link": lambda f: f.update({"inputs/q": h5py.ExternalLink(other, "q")}),
        "virtual dataset": lambda f: f.create_virtual_dataset("inputs/q", virtual),
        "external storage": lambda f: f.create_dataset("inputs/q", q.shape, "f4", external=raw),
    }
    for words, edit in edits.items():
        assert_refused(check(arrays={"inputs/q": None}, edit=edit), words)


def test_links_within_the_file(check):
    def link(target):
        return lambda file: file.update({"inputs/q": h5py.SoftLink(target)})

    arrays = {"inputs/q": None, "saved/query": tensor("inputs/q")}
    assert check(arrays=arrays, edit=link("/saved/query"))[0] == 0
    assert_refused(check(arrays=arrays, edit=link("/inputs/q")), "loops")
    assert_refused(check(edit=lambda file: file.update({"inputs/again": file["/"]})), "again")


def test_a_small_file_cannot_ask_for_much_memory(check):
    def claim(shape, **storage):
        return lambda file: file.create_dataset("inputs/q", shape, "f4", **storage)

    without_q = {"inputs/q": None}
    assert_refused(check(arrays=without_q, edit=claim((2**40, 4, 8), chunks=True)), "GiB")
    huge_chunks = claim((18, 4, 8), maxshape=(None, 4, 8), chunks=(2**24, 4, 8))
    assert_refused(check(arrays=without_q, edit=huge_chunks), "chunks")
