"""Saving, loading and converting, the callable references and the layout helpers."""

import fractions

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch

import seamcheck
from seamcheck.core import arrays as our_arrays


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 9, 8).bfloat16()
    o = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    named = dict(q=q, k=k, v=v, o=o)
    return {name: tensor.transpose(1, 2).contiguous() for name, tensor in named.items()}


def test_saved_tensors_are_judged_and_open_in_h5py(tmp_path, tensors):
    for name, causal in [("right.h5", True), ("wrong.h5", False)]:
        seamcheck.save(tmp_path / name, "attention", causal=causal, **tensors)
    assert [verdict.status for verdict in seamcheck.check(tmp_path).verdicts] == ["pass", "fail"]
    with h5py.File(tmp_path / "right.h5") as file:
        assert file.attrs["dtype"] == "bf16"
        assert (file["inputs/q"][()] == tensors["q"].float().numpy()).all()
    with pytest.raises(seamcheck.InvalidInput, match="Did you mean 'causal'"):
        seamcheck.save(tmp_path / "typo.h5", "attention", casual=True, **tensors)


def test_a_saved_selection_of_token_ids(tmp_path):
    q, k_blocks = np.ones((6, 1, 8), "f4"), np.outer([1, 3, 2], np.ones(8)).astype("f4")
    tokens = [[0, -1, -1], [0, 1, -1], [0, 1, 2], [2, 3, -1], [4, 2, 3], [-1, 2, 3]]
    values = dict(q=q, k_blocks=k_blocks, blocks=tokens, cu_seqlens=[0, 6], block_size=2)
    conventions = seamcheck.Conventions(blocks="tokens")
    seamcheck.save(tmp_path / "a.h5", "qsa_select", conventions=conventions, **values)
    assert seamcheck.load(tmp_path / "a.h5").outputs["blocks"][:, 0].tolist() == [-1, 0, 0, 1, 1, 1]
    assert seamcheck.check(tmp_path).ok


WRITERS = {
    ".pt": lambda tensors, path: torch.save({**tensors, "causal": True}, path),
    ".safetensors": safetensors.torch.save_file,
    ".npz": lambda tensors, path: np.savez(
        path, **{name: t.view(torch.int16).numpy().view("V2") for name, t in tensors.items()}
    ),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_dumps_convert(tmp_path, tensors, suffix):
    source, target = tmp_path / f"dump{suffix}", tmp_path / "dump.h5"
    tensors["out"] = tensors.pop("o")
    WRITERS[suffix](tensors, source)
    with pytest.raises(seamcheck.InvalidInput, match="'out'"):
        seamcheck.convert(source, target, "attention")
    seamcheck.convert(source, target, "attention", names={"out": "o"}, causal=True)
    assert seamcheck.load(target).attributes["dtype"] == "bf16"
    assert seamcheck.check(target).ok


def test_a_pt_file_is_read_as_weights_only(tmp_path):
    torch.save({"x": fractions.Fraction(1, 2)}, tmp_path / "objects.pt")
    with pytest.raises(seamcheck.InvalidInput, match="eights"):
        seamcheck.convert(tmp_path / "objects.pt", tmp_path / "a.h5", "roll")


def test_a_pt_file_is_not_opened_by_a_torch_that_could_run_its_code(tmp_path, monkeypatch):
    torch.save({"x": torch.ones(1, 2), "y": torch.ones(1, 2)}, tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(seamcheck.InvalidInput, match="PyTorch 2.10"):
        seamcheck.convert(tmp_path / "a.pt", tmp_path / "a.h5", "roll")
    monkeypatch.setattr(torch, "__version__", "2.10.0+cpu")
    seamcheck.convert(tmp_path / "a.pt", tmp_path / "a.h5", "roll")


def test_no_file_is_replaced_unless_forced(tmp_path):
    path, x = tmp_path / "a.h5", np.array([[1, 2]])
    path.touch()
    for _ in range(2):  # Neither an empty file nor an equal one is lost.
        seamcheck.save(path, "roll", x=x, y=x)
    before = path.read_bytes()
    with pytest.raises(seamcheck.InvalidInput, match="force=True"):
        seamcheck.save(path, "roll", x=x, y=2 * x)
    assert path.read_bytes() == before
    seamcheck.save(path, "roll", x=x, y=2 * x, force=True)
    assert seamcheck.load(path).outputs["y"].tolist() == [[2, 4]]
    assert list(tmp_path.iterdir()) == [path]


def test_a_large_view_is_written_in_pieces(tmp_path):
    x = torch.randn(2, 3, 1500, 70).bfloat16()
    conventions = seamcheck.Conventions(heads_first=True)
    seamcheck.save(tmp_path / "a.h5", "attention", q=x, conventions=conventions)
    assert (
        seamcheck.load(tmp_path / "a.h5").inputs["q"] == x.transpose(1, 2).float().numpy()
    ).all()


def test_swish_is_silu_and_sliding_window_is_one_more_than_window_left(tmp_path, tensors, check):
    x, weight = np.ones((1, 3, 2), "f4"), np.ones((2, 2), "f4")
    swish, silu = (seamcheck.reference.conv1d(x, weight, activation=a) for a in ("swish", "silu"))
    assert (swish["y"] == silu["y"]).all()
    with pytest.raises(seamcheck.InvalidInput, match="window_left = W - 1"):
        seamcheck.save(tmp_path / "a.h5", "attention", sliding_window=4, **tensors)
    assert "window_left = W - 1" in " ".join(check({"sliding_window": 4})[1].split())


def test_the_convert_command(python, tmp_path):
    np.savez(tmp_path / "a.npz", ids=[[1, 2, 3]], y=[[2, 0, 0]], step=7)
    settings = ["op=roll", "cu_seqlens=0,2,3", "tokens_last=1", "--rename=ids=x", "--rename=step="]
    assert python("-m", "seamcheck", "convert", "a.npz", "a.h5", *settings)[0] == 0
    assert seamcheck.check(tmp_path / "a.h5").ok
    again = ["-m", "seamcheck", "convert", "a.npz", "a.h5", *settings, "shift=1"]
    code, text = python(*again)
    assert code == 2 and "--force" in text and seamcheck.check(tmp_path / "a.h5").ok
    assert python(*again, "--force")[0] == 0 and not seamcheck.check(tmp_path / "a.h5").ok
    assert python("-m", "seamcheck", "convert", "absent.npz", "a.h5", *settings)[0] == 2


def test_every_golden_loads_and_the_callable_reference_agrees():
    paths = seamcheck.golden_files()
    assert paths
    for golden in map(seamcheck.load, paths):
        settings = dict(golden.attributes)
        op = settings.pop("op")
        del settings["seamcheck_format"], settings["descriptor"]
        offsets = {name: array for name, array in golden.arrays.items() if "/" not in name}
        inputs, unstored = dict(golden.inputs), set()
        if "xt" in golden.expected or inputs.keys() & {"x0", "dxt"}:
            if "xt" in golden.expected:
                inputs.setdefault("x0", 0 * golden.expected["xt"])
            unstored = {"xt", "dx0"} - golden.expected.keys()
        results = getattr(seamcheck.reference, op)(**inputs, **offsets, **settings)
        assert results.keys() - unstored == golden.expected.keys()
        assert results.limits.keys() - unstored == golden.limits.keys()
        for name, expected in golden.expected.items():
            np.testing.assert_allclose(results[name], expected, rtol=1e-9, atol=1e-11)


def test_the_reference_agrees_with_autograd():
    q, k, v, do = (torch.randn(1, 7, 2, 4, dtype=torch.float64, requires_grad=True) for _ in "qkvo")
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    o = torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)
    o.backward(do)
    results = seamcheck.reference.attention(q, k, v, do)
    np.testing.assert_allclose(results["o"], o.detach(), atol=1e-12)
    np.testing.assert_allclose(results["dk"], k.grad, atol=1e-12)
    assert seamcheck.reference.roll([1, 2, 3], cu_seqlens=[0, 2, 3])["y"].tolist() == [2, 0, 0]


def test_layout_helpers():
    layout = seamcheck.layout.pad([7, 3], cp=2)
    assert layout.cu_seqlens_padded.tolist() == [0, 8, 12]
    assert layout.rows(0).tolist() == [0, 1, 6, 7, 8, 11]
    assert layout.positions(0).tolist() == [0, 1, 6, 7, 0, 3]
    assert layout.is_real(0).tolist() == [True, True, True, False, True, False]
    batched = seamcheck.layout.pad([11, 3], format="sbhd", cp=3, sp=2)
    for whole in (np.arange(72).reshape(12, 2, 3), torch.arange(24).reshape(12, 2)):
        assert (batched.gather([batched.shard(whole, rank) for rank in range(6)]) == whole).all()
    with pytest.raises(seamcheck.InvalidInput, match="next valid length is 8"):
        seamcheck.Layout([6], [6], cp=2).rows(0)


def test_bf16_rounds_as_torch_does_and_keeps_every_pattern():
    patterns = np.arange(2**16, dtype=np.uint16)
    assert (our_arrays.to_storage(our_arrays.widen_bf16(patterns), "bf16") == patterns).all()
    values = torch.arange(0, 0x7F800000, 0x4000, dtype=torch.int32).view(torch.float32)
    assert torch.equal(our_arrays.to_torch(values.numpy(), "bf16", "cpu"), values.bfloat16())


def test_the_library_may_be_loaded_before_h5py_torch_and_ssl(python):
    code = """if True:
        import numpy as np, seamcheck
        x = np.ones((1, 300, 2, 8))
        seamcheck.save("a.h5", "attention", q=x, k=x, v=x, **seamcheck.reference.attention(x, x, x))
        import h5py, ssl, torch
        ssl.create_default_context()
        o = torch.from_numpy(h5py.File("a.h5")["outputs/o"][()]).reshape(300, 16)
        print((o @ o.T).mean().round().item(), seamcheck.reference.attention(x, x, x)["o"].size)
    """
    assert python("-c", code) == (0, "16.0 4800\n")


def test_two_entries_are_not_renamed_to_one(tmp_path):
    np.savez(tmp_path / "a.npz", x=[[1, 2]], out=[[2, 1]], y=[[2, 0]])
    paths = tmp_path / "a.npz", tmp_path / "a.h5"
    with pytest.raises(seamcheck.InvalidInput, match="'out' and 'y' would both be y"):
        seamcheck.convert(*paths, "roll", names={"out": "y"})
    seamcheck.convert(*paths, "roll", names={"out": "y", "y": None})
    assert seamcheck.check(paths[1]).exit_code == 1


@pytest.mark.parametrize(
    ("metadata", "status"), [({}, "pass"), ({"shift": "1"}, "fail"), ({"shifts": "7"}, "refused")]
)
def test_the_metadata_of_safetensors_are_read(tmp_path, metadata, status):
    tensors = {"x": torch.tensor([[1, 2]]), "y": torch.tensor([[2, 0]])}
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", {"format": "pt", **metadata})
    seamcheck.convert(tmp_path / "a.safetensors", tmp_path / "a.h5", "roll")
    assert [verdict.status for verdict in seamcheck.check(tmp_path / "a.h5").verdicts] == [status]


@pytest.mark.parametrize(
    ("values", "message"),
    [({"y": (torch.ones(1, 2), None)}, "y is no tensor"), ({"shifts": 1}, "mean 'shift'")],
)
def test_a_value_that_cannot_be_saved_is_named(tmp_path, values, message):
    with pytest.raises(seamcheck.InvalidInput, match=message):
        seamcheck.save(tmp_path / "a.h5", "roll", x=torch.ones(1, 2), **values)


@pytest.mark.parametrize("place", ["inputs", "outputs/y", "params"])
def test_an_option_below_the_root_is_not_dropped(tmp_path, place):
    def check(**attributes):
        seamcheck.save(tmp_path / "a.h5", "roll", x=[[1, 2]], y=[[2, 0]], force=True)
        with h5py.File(tmp_path / "a.h5", "a") as file:
            file.require_group("params")
            file[place].attrs.update(attributes)
        return seamcheck.check(tmp_path / "a.h5")

    assert "state shift there" in check(shifts=1).verdicts[0].reason
    assert (noted := check(layer=3)) and f"'layer' of /{place}" in str(noted)


def test_an_incoming_gradient_without_a_result_is_said_to_be_unjudged(tmp_path):
    x, y = np.array([[1.0, 2.0]]), np.array([[2.0, 0.0]])
    seamcheck.save(tmp_path / "a.h5", "roll", x=x, y=y, dy=x, dx=None)
    assert "the backward pass was not judged" in str(seamcheck.check(tmp_path / "a.h5"))
