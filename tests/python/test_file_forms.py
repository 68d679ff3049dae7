"""Files as people really save them, written with h5py and put to `seamcheck check`."""

import h5py
import numpy as np
import pytest
from dumps import OFFSETS, assert_refused, attention_file, roll_file, tensor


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


@pytest.mark.parametrize("dtype", ["bf16", "bfloat16", "torch.bfloat16", " BFloat16 "])
def test_names_of_bf16(check, dtype):
    arrays = {"inputs/x": [1.5, 2, 3, 2.0**100], "outputs/y": [2, 3, 2.0**100, 0]}
    assert check({"dtype": dtype}, arrays, base=roll_file)[0] == 0


def test_an_enum_may_name_a_word(check):
    def edit(file):
        formats = h5py.enum_dtype({"BSHD": 0, "THD": 1}, basetype="i4")
        file.attrs.create("format", 1, dtype=formats)

    assert check(edit=edit)[0] == 0


def test_names_of_groups_and_tensors_in_any_case(check):
    assert check(arrays={"inputs/q": None, "Inputs/Q ": tensor("inputs/q")})[0] == 0


def test_a_workspace_as_matlab_saves_it(check):
    def edit(file):
        for name, value in attention_file()[0].items():
            del file.attrs[name]
            is_text = isinstance(value, str)
            file[name] = np.array([[ord(c)] for c in value], "u2") if is_text else [[float(value)]]
            file[name].attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")

    code, text = check(arrays={"cu_seqlens": np.array([OFFSETS], "f8").T}, edit=edit, userblock=512)
    assert code == 0, text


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
        ({}, {"inputs/alibi": np.ones(4)}, ["alibi", "not modelled"]),
        ({}, {"outputs/lsee": np.ones((18, 4))}, ["Did you mean 'lse'"]),
        ({}, {"output/lse": np.ones((18, 4))}, ["/outputs/lse"]),
        ({}, {"outputs/lse": np.ones((4, 18))}, ["transpose"]),
        ({}, {"outputs/dq": tensor("inputs/q")}, ["/inputs/do"]),
        ({}, {"inputs/v": None}, ["/inputs/v"]),
        ({}, {"inputs/q": tensor("inputs/q") * np.nan}, ["nan", "position 0 of sequence 0"]),
        ({}, {"inputs/q": tensor("inputs/q").astype("f2").view("u2")}, ["raw", "float32"]),
        ({}, {"inputs/q": tensor("inputs/q").astype("f2").view("V2")}, ["raw", "float32"]),
        (
            {"dtype": "bf16"},
            {"inputs/q": (tensor("inputs/q").view("i4") >> 16).astype("i2")},
            ["raw", "float32"],
        ),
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
