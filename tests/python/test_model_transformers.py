"""The model check on tiny models of transformers, and the command that runs it."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import seamcheck
from seamcheck.models import survey
from seamcheck.models.tiny import default_config, tiny_config, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples/models"


def tiny(model_type, dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    return tiny_model(default_config(model_type), dtype, **options)


@pytest.mark.parametrize(
    ("model_type", "ways"),
    [
        ("gpt2", None),
        ("mixtral", None),  # A route may flip.
        ("deepseek_v32", ["packed", "left_padded"]),  # So may a selection.
        ("dbrx", ["packed"]),  # Its router's gradient is 0 but for rounding.
        ("roberta", ["padded"]),  # Its positions do not start at 0 by themselves.
        ("mamba", ["left_padded", "decoded"]),  # Its cache has another name.
    ],
)
def test_a_sound_model_passes(model_type, ways):
    result = seamcheck.check_model(tiny(model_type), ways=ways)
    assert result and result.summary["pass"] == (len(ways) if ways else 6), result


@pytest.mark.parametrize(
    ("model_type", "way", "module", "cause"),
    [
        ("bloom", "packed", "transformer.h.0.self_attention", "boundaries_ignored"),
        ("qwen3_next", "packed", "model.layers.0.linear_attn", "boundaries_ignored"),
        ("jamba", "chunked", "model.layers.0.mamba", "state_lost"),
    ],
)
def test_a_real_bug_is_found(model_type, way, module, cause):
    verdict = seamcheck.check_model(tiny(model_type), ways=way, lens=[19, 3]).ways[way]
    assert (verdict.status, verdict.module, verdict.cause) == ("fail", module, cause)
    difference = runpy.run_path(EXAMPLES / "repeat_directly.py")["difference"]
    assert difference(model_type, way) > 0.01 and difference("llama", way) < 1e-4


def test_training_with_checkpoints_and_eager_attention():
    model = tiny("llama", attention="eager").train()
    model.gradient_checkpointing_enable()
    result = seamcheck.check_model(model, lens=[9, 1, 6])
    assert result and result.summary["pass"] == 6, result


def test_the_chosen_attention_is_the_one_that_is_checked():
    def unmasked(module, q, k, v, attention_mask, **_):
        y = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        return y.transpose(1, 2), None

    transformers.AttentionInterface.register("unmasked", unmasked)
    result = seamcheck.check_model(tiny("llama", attention="unmasked"), ways="packed", lens=[6, 5])
    assert result.ways["packed"].module == "model.layers.0.self_attn", result


def test_a_loss_that_drops_the_count_is_a_mean_of_means():
    model = tiny("llama")
    usual = model.loss_function
    model.loss_function = lambda num_items_in_batch=None, **arguments: usual(**arguments)
    way = seamcheck.check_model(model, ways="accumulated", lens=[9, 3, 6]).ways["accumulated"]
    assert (way.status, way.module, way.cause) == ("fail", "", "mean_of_means")


def test_a_refusal_is_unsupported_with_its_reason(tmp_path):
    library = tmp_path / "envs/torch/library.py"  # Only PyTorch's own errors are no refusals.
    library.parent.mkdir(parents=True)
    library.write_text(
        "def refuse(module, args, kwargs):\n"
        "    if 'seq_idx' in kwargs:\n"
        "        raise ValueError('packing needs a kernel')\n"
    )
    model = tiny("llama")
    model.register_forward_pre_hook(runpy.run_path(str(library))["refuse"], with_kwargs=True)
    result = seamcheck.check_model(model, ways="packed", lens=[6, 5])
    assert result.exit_code == 2 and result.ways["packed"].reason == "packing needs a kernel"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_token_with_no_logits_is_no_pass_and_excuses_no_module(is_faulty):
    def keep_the_last(module, args, kwargs):
        return args, {**kwargs, "logits_to_keep": 1 if kwargs.get("use_cache") else 0}

    model = tiny("llama")
    model.register_forward_pre_hook(keep_the_last, with_kwargs=True)
    if is_faulty:
        model.model.layers[1].mlp.register_forward_hook(lambda module, args, y: y.cumsum(1))
    way = seamcheck.check_model(model, ways="chunked", lens=[8]).ways["chunked"]
    expected = ("fail", "model.layers.1.mlp") if is_faulty else ("unsupported", None)
    assert (way.status, way.module) == expected


def test_a_tiny_model_has_every_kind_of_layer():
    kinds = ["full_attention"] * 30 + ["linear_attention"]
    config = transformers.Qwen3NextConfig(
        num_hidden_layers=31, layer_types=kinds, mlp_only_layers=[20]
    )
    small = tiny_config(config)
    assert small.num_hidden_layers == 4 and {*small.layer_types} == {*kinds}
    assert len(small.mlp_only_layers) == 1


def test_a_tiny_model_keeps_the_kinds_that_no_list_names():
    layers = tiny("gemma3n_text").model.layers
    kinds = {(layer.self_attn.is_sliding, layer.self_attn.is_kv_shared_layer) for layer in layers}
    assert len(kinds) == 4
    layers = tiny("jamba").model.layers
    assert len({(type(layer), type(layer.feed_forward)) for layer in layers}) == 3


def test_longrope_can_be_made_tiny():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = transformers.Phi3Config(max_position_embeddings=131072, rope_parameters=rope)
    assert tiny_config(config).rope_parameters["long_factor"] == [2.0] * 8


def test_lengths_up_to_the_models_longest():
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=16, **sizes)).eval()
    result = seamcheck.check_model(model, lens=[16], ways="padded,left_padded,decoded")
    assert result.summary["pass"] == 3, result
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_positions=8192, **sizes)).eval()
    assert seamcheck.check_model(model.requires_grad_(False), lens=[4200], ways="decoded")


def test_the_command_reads_a_folder(python, tmp_path):
    tiny("bloom").save_pretrained(tmp_path / "my model")
    flags = ["--ways=packed,decoded", "--lens=6,5", "--json=report.json"]
    code, text = python("-m", "seamcheck", "model", "my model", *flags)
    assert code == 1 and "seamcheck model 'my model' --ways packed --lens 1,1" in text, text
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert [case["status"] for case in cases] == ["fail", "pass"]


def test_the_command_names_a_mistake(python, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    code, text = python("-m", "seamcheck", "model", "lama")
    assert code == 2 and "Did you mean 'llama'" in text and "Traceback" not in text, text


def test_a_survey_goes_on_where_it_ended(tmp_path, monkeypatch, capsys):
    path = tmp_path / "survey.json"
    survey.survey(path, ["musicgen"], "fp32")
    monkeypatch.setattr(survey, "MODEL_TYPES", ["musicgen", "bloom"])
    survey.survey(path, [], "fp32")
    bloom, musicgen = json.loads(path.read_text())["architectures"]
    assert bloom["ways"]["packed"]["shrunk_lens"] == [1, 1] and musicgen["not_run"]
    assert capsys.readouterr().out.count("musicgen:") == 1
    with pytest.raises(seamcheck.InvalidInput, match="another file"):
        survey.survey(path, [], "bf16")
