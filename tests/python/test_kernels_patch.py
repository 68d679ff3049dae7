"""A patched transformers model against the unpatched one on each sequence alone."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import sharded_models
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


@pytest.mark.parametrize("model_type", ["gpt2", "roberta"])
def test_positions_that_are_not_given_restart_with_each_sequence(model_type):
    model = model_of(model_type, is_decoder=True).eval()
    expected = alone(model)
    kernels.patch(model)
    ids, slots = torch.zeros(1, 600, dtype=torch.long), [25, 2, 573]
    is_real = torch.cat([torch.arange(n) < m for n, m in zip(slots, LENGTHS, strict=True)])[None]
    ids[is_real] = PACKED["input_ids"]
    for keywords in (
        {"cu_seq_lens_q": offsets_of(LENGTHS), "cu_seq_lens_q_padded": offsets_of(slots)},
        {"seq_idx": torch.repeat_interleave(torch.tensor(slots))[None], "attention_mask": is_real},
    ):
        logits = model(ids, **keywords).logits[is_real]
        assert_close({"logits": logits}, {"logits": expected["logits"]})


@pytest.mark.parametrize("mask", [None, torch.ones(1, 66)])
@pytest.mark.parametrize("axes", [(), (3,)])
@pytest.mark.parametrize("start", [2, -5])
def test_positions_may_start_anywhere_and_rise_through_zero(start, axes, mask):
    model = model_of("qwen3_5_text").eval()
    expected = alone(model)
    kernels.patch(model)
    positions = (PACKED["position_ids"] + start).expand(*axes, 1, -1)
    logits = model(PACKED["input_ids"], position_ids=positions, attention_mask=mask).logits
    assert_close(with_gradients(model, logits[0]), expected)


@pytest.mark.parametrize("start", [0, 2])
def test_a_video_stays_in_its_sequence(start):
    frame = [[1, 1, 1, 1], [1, 1, 2, 2], [1, 2, 1, 2]]  # Two frames may have the same time.
    one = torch.tensor([[0, *axis, *axis, 3, 9] for axis in frame])[:, None] + start
    model, ids = model_of("qwen3_5_text"), SEQUENCES[0][None, :11]
    expected = model(ids, position_ids=one).logits.repeat(1, 2, 1)
    kernels.patch(model)
    logits = model(ids.repeat(1, 2), position_ids=one.repeat(1, 1, 2)).logits
    assert_close({"logits": logits}, {"logits": expected})


def test_scaled_positions_and_the_loss_are_those_of_the_whole_pack_on_two_ranks():
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launch, "--nproc-per-node=2", sharded_models.__file__]
    job = subprocess.run(command, capture_output=True, text=True, check=False)
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize("before", ["flex_attention", "sdpa"])
def test_a_call_with_a_cache_keeps_the_softcap(before):
    model, ids = model_of("gemma2").eval(), SEQUENCES[0][None]
    expected = model(ids).logits
    model.config._attn_implementation = before
    kernels.patch(model)
    torch.testing.assert_close(model(ids, use_cache=True).logits, expected)


class Offloading:
    """The part of accelerate's hook that transformers calls."""

    def __init__(self, module):
        self.weight = module.weight
        self.post_forward(module, ())

    def pre_forward(self, module):
        module.weight = self.weight

    def post_forward(self, module, output):
        module.weight = torch.nn.Parameter(self.weight.to("meta"))


def test_offloaded_convolutions_are_fetched():
    model = model_of(SPARSE)
    expected = alone(model)["logits"]
    kernels.patch(model)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            module._hf_hook = Offloading(module)
    assert_close({"logits": model(**PACKED).logits[0]}, {"logits": expected})


def test_a_replica_runs_its_own_modules():
    model = model_of(SPARSE)
    expected = alone(model)
    kernels.patch(model)
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._parameters = dict(module._parameters)
        replica._modules = {name: replicas.get(part) for name, part in module._modules.items()}
        module._parameters, module._modules = {}, {}
    replica = replicas[model]
    assert_close({"logits": replica(**PACKED).logits[0]}, {"logits": expected["logits"]})


def test_a_deleted_model_is_freed_at_once():
    model = model_of(SPARSE)
    kernels.patch(model)
    modules = weakref.WeakSet(model.modules())
    gc.disable()
    try:
        del model
        assert not modules
    finally:
        gc.enable()


def test_transformers_still_knows_the_classes(tmp_path):
    model = model_of("qwen3_5_text")
    original, expected = type(model), alone(model)
    kernels.patch(model)
    assert len(model(**PACKED, output_hidden_states=True).hidden_states) == 3
    model.save_pretrained(tmp_path)
    loaded = model.from_pretrained(tmp_path)
    assert type(loaded) is original and loaded.config.architectures == [original.__name__]
    assert_close(alone(loaded), expected)


def test_a_forward_that_was_replaced_before_still_runs():
    model, calls = model_of("llama"), []
    expected, forward = alone(model), model.model.forward
    model.model.forward = lambda **keywords: calls.append(1) or forward(**keywords)
    kernels.patch(model)
    assert_close(with_gradients(model, model(**PACKED).logits[0]), expected)
    assert calls == [1]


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
    with pytest.raises(Unsupported, match="output_router_logits"):
        model.forward(**PACKED, group=object(), labels=ONES, output_router_logits=True)
    assert inspect.signature(model.forward) == inspect.signature(type(model)(model.config).forward)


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


@pytest.mark.parametrize(
    ("model_type", "inputs"),
    [
        ("qwen3_5_text", PACKED),
        (SPARSE, {"input_ids": PACKED["input_ids"], "attention_mask": torch.ones(1, 66)}),
    ],
)
def test_a_patched_model_compiles_whole(model_type, inputs):
    model = model_of(model_type, experts_implementation="batched_mm")
    expected = alone(model)
    kernels.patch(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    offsets = {name: offsets_of(LENGTHS) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    logits = compiled(**inputs, **offsets).logits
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
        ({"cu_seq_lens_q": offsets_of(LENGTHS[:2])}, InvalidInput, "must end at"),
        (
            {"input_ids": PACKED["input_ids"].repeat(2, 1), "cu_seq_lens_q": offsets_of(LENGTHS)},
            InvalidInput,
            "must end at",
        ),
        (
            {"cu_seq_lens_q": offsets_of(LENGTHS), "attention_mask": PACKED["position_ids"] > 0},
            Unsupported,
            "hides tokens",
        ),
        ({"cu_seqlens": offsets_of(LENGTHS)}, Unsupported, "not as cu_seqlens"),
        ({"position_bias": torch.ones(1, 4, 66, 66)}, Unsupported, "position_bias"),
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
