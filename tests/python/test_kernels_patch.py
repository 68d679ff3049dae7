"""A patched transformers model against the unpatched one on each sequence alone."""

import copy
import inspect
import pickle

import pytest
import torch
from kernel_samples import HYBRIDS, MODELS, check_hybrid, model_of, offsets_of

from seamcheck import InvalidInput, Unsupported, kernels

LENGTHS = [23, 2, 41]
SEQUENCES = torch.randint(2, 64, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0)).split(
    LENGTHS
)
PACKED = {
    "input_ids": torch.cat(SEQUENCES)[None],
    "position_ids": torch.cat([torch.arange(length) for length in LENGTHS])[None],
}
SPARSE = "qwen4_exp_text"


def with_gradients(model, logits):
    model.zero_grad()
    logits.sin().sum().backward()
    found = {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
    return {"logits": logits.detach(), **found}


def alone(model):
    logits = [model(ids[None], use_cache=False).logits[0] for ids in SEQUENCES]
    return with_gradients(model, torch.cat(logits))


def assert_close(results, expected):
    assert results.keys() == expected.keys()
    for name, value in expected.items():
        assert (results[name] - value).abs().max() <= 2e-4 * value.abs().max(), name


@pytest.fixture(scope="module", params=MODELS)
def patched(request):
    model = model_of(request.param)
    expected = alone(model)
    kernels.patch(model)
    return model, expected


@pytest.mark.parametrize("by", ["positions", "offsets", "ids", "positions and a mask"])
def test_packed(patched, by):
    model, expected = patched
    ids = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None]
    extra = {
        "offsets": {
            "cu_seq_lens_q": offsets_of(LENGTHS),
            "cu_seq_lens_k": offsets_of(LENGTHS),
            "max_length_q": max(LENGTHS),
        },
        "ids": {"seq_idx": ids},
        "positions and a mask": {"attention_mask": torch.ones_like(ids)},
    }.get(by, {})
    assert_close(with_gradients(model, model(**PACKED, **extra).logits[0]), expected)


@pytest.mark.parametrize("side", ["right", "left"])
def test_padded(patched, side):
    model, expected = patched
    ids = torch.nn.utils.rnn.pad_sequence(SEQUENCES, batch_first=True, padding_side=side)
    mask = ids > 0
    logits = model(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1).logits
    assert_close(with_gradients(model, logits[mask]), expected)


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_the_model_check_passes_only_the_patched_hybrid(model_type):
    check_hybrid(model_type, "cpu")


def test_a_copy_is_patched_and_takes_checkpoints(patched):
    model, expected = patched
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.gradient_checkpointing_enable()
        assert_close(with_gradients(other, other(**PACKED).logits[0]), expected)


def test_a_hook_added_in_another_process_leaves_the_patch_in_place(monkeypatch):
    model = model_of(SPARSE)
    expected = alone(model)
    kernels.patch(model)
    (ours,) = model.model.layers[0]._forward_pre_hooks
    pickled = pickle.dumps(model)
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", ours)
    other = pickle.loads(pickled)
    other.model.layers[0].register_forward_pre_hook(lambda *_: None).remove()
    assert_close(with_gradients(other, other(**PACKED).logits[0]), expected)


def test_forward_itself_is_patched_and_keeps_its_parameters(patched):
    model, _ = patched
    direct = model.model.forward(**PACKED).last_hidden_state[:, -LENGTHS[-1] :]
    expected = model.model(SEQUENCES[-1][None]).last_hidden_state
    assert_close({"hidden": direct}, {"hidden": expected})
    with pytest.raises(InvalidInput, match="shift_labels"):
        model.forward(**PACKED, group=object(), labels=PACKED["input_ids"])
    own = inspect.signature(type(model).forward).parameters
    assert list(inspect.signature(model.forward).parameters) == list(own)[1:]


def test_a_layer_without_its_decoder_is_refused(patched):
    model, _ = patched
    layers = model.model.layers
    for layer in layers:
        forget = layer.register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | {"seamcheck_pack": None}), with_kwargs=True
        )
        with forget, pytest.raises(Unsupported, match="did not get the keywords"):
            model(**PACKED)


def test_a_second_patch_mends_a_changed_attention():
    model = model_of("qwen3_5_text")
    expected = alone(model)
    kernels.patch(model)
    model.set_attn_implementation("eager")
    with pytest.raises(Unsupported, match="set to eager.*call patch again"):
        model(**PACKED)
    kernels.patch(model)
    assert_close(with_gradients(model, model(**PACKED).logits[0]), expected)


ONES = torch.ones(1, 12, dtype=torch.long)
JUMP = torch.tensor([[0, 1, 2, 3, 4, 50, 51, 52, 53, 54, 55, 56]])
HOLE = (torch.arange(12)[None] // 3 != 1).long()


@pytest.mark.parametrize(
    "keywords",
    [
        {"position_ids": JUMP, "use_cache": False},
        {"position_ids": JUMP},
        {"position_ids": JUMP, "attention_mask": ONES, "use_cache": False},
        {"position_ids": 1 + JUMP // 2, "attention_mask": ONES, "use_cache": False},
        {"attention_mask": HOLE, "use_cache": False},
    ],
)
def test_unusual_positions_and_masks_mean_what_they_do_to_transformers(keywords):
    model, ids = model_of("llama", use_cache=True).eval(), SEQUENCES[0][None, :12]
    expected = model(ids, **keywords).logits
    kernels.patch(model)
    torch.testing.assert_close(model(ids, **keywords).logits[:, 6:], expected[:, 6:])


@pytest.mark.parametrize("model_type", ["qwen3_5_text", SPARSE, "gemma2"])
def test_what_a_state_or_a_window_would_take_otherwise_is_refused(model_type):
    model, ids = model_of(model_type), SEQUENCES[0][None, :12]
    kernels.patch(model)
    with pytest.raises(Unsupported, match="inside a sequence"):
        model(ids, attention_mask=HOLE)
    with pytest.raises(Unsupported, match="is_causal"):
        model(ids, is_causal=False)
    # Padding may lie between two sequences.
    positions = torch.arange(12)[None] % 6
    between = model(ids, attention_mask=HOLE, position_ids=positions).logits
    assert_close({"logits": between[:, 6:]}, {"logits": model(ids[:, 6:]).logits})


@pytest.mark.parametrize("model_type", [SPARSE, "qwen3_5_text", "gpt_oss"])
def test_decoding_is_left_to_transformers(model_type):
    model, options = model_of(model_type).eval(), {"max_new_tokens": 3, "output_logits": True}
    prompt = {"input_ids": SEQUENCES[0][None], "return_dict_in_generate": True, "do_sample": False}
    expected = model.generate(**prompt, **options).logits
    kernels.patch(model)
    torch.testing.assert_close(model.generate(**prompt, **options).logits, expected)
    assert model(SEQUENCES[0][None]).past_key_values is not None
    assert model(**PACKED).past_key_values is None


def test_it_names_the_modules_and_changes_one_model_once():
    model = model_of(SPARSE)
    other = type(model)(model.config)
    names = ["model.layers.0.linear_attn", "model.layers.0.ple", "model.layers.1.self_attn"]
    assert kernels.patch(model) == kernels.patch(model) == names
    assert len(model.model.layers[0]._forward_pre_hooks) == 1
    other.load_state_dict(model.state_dict())
    assert_close(alone(model), alone(other))


def test_a_patched_model_compiles_whole():
    model = model_of("qwen3_5_text")
    expected = alone(model)
    kernels.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    offsets = {name: offsets_of(LENGTHS) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    logits = compiled(**PACKED, **offsets).logits
    assert_close(with_gradients(model, logits[0]), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"use_cache": True}, Unsupported, "cannot share a cache"),
        ({"attention_mask": torch.ones(1, 1, 66, 66)}, Unsupported, "attention_mask"),
        ({"cu_seq_lens_k": offsets_of(LENGTHS)}, Unsupported, "cu_seq_lens_k"),
        (
            {"cu_seq_lens_q": offsets_of(LENGTHS), "cu_seq_lens_k": offsets_of(LENGTHS[::-1])},
            Unsupported,
            "cu_seq_lens_k",
        ),
        (
            {"position_ids": PACKED["position_ids"] // 2, "attention_mask": torch.ones(1, 66)},
            Unsupported,
            "must rise by 1",
        ),
        ({"output_attentions": True}, Unsupported, "output_attentions"),
        ({"group": object()}, InvalidInput, "cu_seq_lens_q of the whole pack"),
        ({"group": object(), "labels": PACKED["input_ids"]}, InvalidInput, "shift_labels"),
    ],
)
def test_calls_that_are_refused(keywords, error, words):
    model = model_of("llama")
    kernels.patch(model)
    with pytest.raises(error, match=words):
        model(**PACKED | keywords)


def test_a_pack_under_a_built_mask_is_not_left_to_transformers():
    model = model_of("qwen3_5_text").eval()
    kernels.patch(model)
    with pytest.raises(Unsupported, match="attention_mask"):
        model(**PACKED, attention_mask={"full_attention": None, "linear_attention": None})


def test_dropout_is_refused_in_training():
    model = model_of("llama", attention_dropout=0.1)
    kernels.patch(model)
    with pytest.raises(Unsupported, match="attention_dropout"):
        model(**PACKED)


@pytest.mark.parametrize("model_type", ["mamba", "lfm2", "llama4_text", "bloom", "minimax", "opt"])
def test_a_model_that_would_still_leak_is_refused_and_unchanged(model_type):
    extra = {"lfm2": {"full_attn_idxs": [1]}, "llama4_text": {"intermediate_size_mlp": 8}}
    model = model_of(model_type, **extra.get(model_type, {}))
    with pytest.raises(Unsupported):
        kernels.patch(model)
    assert "seamcheck" not in model.config._attn_implementation


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("hrm_text", "prefix_lm"),
        ("nemotron", "keywords"),
        ("bert", "no causal"),
    ],
)
def test_a_model_whose_calls_would_be_wrong_or_refused_is_refused(model_type, words):
    with pytest.raises(Unsupported, match=words):
        kernels.patch(model_of(model_type))


def test_a_mask_that_is_only_an_option_is_served_while_it_is_off():
    assert kernels.patch(model_of("gemma3_text"))
    with pytest.raises(Unsupported, match="causal"):
        kernels.patch(model_of("gemma3_text", use_bidirectional_attention=True))
