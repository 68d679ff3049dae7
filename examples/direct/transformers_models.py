"""Models of transformers that give a token another answer in another arrangement, or raise.

Each function repeats one kind of failure on a small random model. Its figure is a relative
difference in fp32, which is below 1e-5 for a sound model. Name functions to run only those.
"""

import sys

import torch
import transformers

SMALL = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 64}
JAMBA = {**SMALL, **HEADS, "attn_layer_period": 2, "attn_layer_offset": 1}
BART = {"vocab_size": 99, "d_model": 64, "decoder_layers": 2, "decoder_ffn_dim": 64}
TOKENS = torch.arange(5, 25)[None]


def build(model_type, **settings):
    if model_type not in transformers.CONFIG_MAPPING:
        raise ImportError(f"this version has no {model_type}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def difference(got, expected):
    return float((got - expected).norm() / expected.norm())


def packed(model):
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": [30, 31, 32]}, {"input_ids": TOKENS[0].tolist()}])
    return difference(model(**batch, use_cache=False).logits[:, 3:], model(TOKENS).logits)


def generated(model, prompt=TOKENS, **options):
    options.update(max_new_tokens=2, do_sample=False, use_cache=True, output_logits=True)
    output = model.generate(prompt, return_dict_in_generate=True, **options)
    expected = model(output.sequences, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
    return difference(torch.cat(output.logits), expected)


def packed_state():
    return packed(build("jamba", **JAMBA))


def packed_attention():
    return packed(build("bloom", **SMALL))


def left_padded_positions():
    model, ids = build("bart", **BART), torch.nn.functional.pad(TOKENS, (3, 0))
    mask = (ids > 0).long()
    got = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return difference(got[:, 3:], model(TOKENS).logits)


def left_padded_state():
    model, ids = build("rwkv", **SMALL), torch.nn.functional.pad(TOKENS, (3, 0))
    torch.nn.init.normal_(model.rwkv.embeddings.weight)
    return difference(model(ids, attention_mask=ids > 0).logits[:, 3:], model(TOKENS).logits)


def right_padded_selection():
    index = {"index_topk": 4, "index_num_local_tokens": 4, "index_num_sink_tokens": 2}
    experts = {"num_experts": 6, "moe_intermediate_size": 8, "mlp_only_intermediate_size": 8}
    layers = {"layer_types": ["indexed_attention"] * 2, "index_num_heads": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = build("kolibri1_1", **SMALL, **heads, **index, **experts, **layers)
    ids = torch.nn.functional.pad(TOKENS, (0, 3))
    return difference(model(ids, attention_mask=ids > 0).logits[:, :-3], model(TOKENS).logits)


def later_tokens():
    sizes = {"vocab_size": 99, "hidden_size": 64, "decoder_ffn_dim": 64, "init_std": 0.2}
    model = build("prophetnet", **sizes, num_decoder_layers=2)
    whole, start = (model(ids, use_cache=False).logits for ids in (TOKENS, TOKENS[:, :9]))
    return difference(whole[:, :9], start)


def accumulated_loss():
    model, count = build("bart", **BART), torch.tensor(4 * TOKENS.numel())
    got = model(TOKENS, labels=TOKENS, num_items_in_batch=count).loss
    return difference(got, model(TOKENS, labels=TOKENS).loss / 4)


def chunked_prefill():
    return generated(build("jamba", **JAMBA), prefill_chunk_size=7)


def window():
    return generated(build("moshi", **SMALL, num_attention_heads=4, ffn_dim=64, sliding_window=8))


def earlier_prompt():
    model = build("recurrent_gemma", **{**SMALL, "num_hidden_layers": 3}, **HEADS)
    model.generate(TOKENS, max_new_tokens=2)
    return generated(model, TOKENS[:, :1])


def deep_decoder():
    return generated(build("blenderbot", **BART, encoder_layers=1))


def text_labels():
    vision = {"hidden_size": 12, "num_hidden_layers": 1}
    build("git", **SMALL, **HEADS, vision_config=vision)(TOKENS, labels=TOKENS)
    return 0.0


def odd_length():
    model, ids = build("reformer", is_decoder=True), torch.full((1, 65), 5)
    model(ids, position_ids=torch.arange(65)[None])
    return 0.0


def chunks_in_bf16():
    build("xlstm", **SMALL, num_heads=4, chunk_size=16).bfloat16()(TOKENS, use_cache=False)
    return 0.0


KINDS = [packed_state, packed_attention, left_padded_positions, left_padded_state]
KINDS += [right_padded_selection, later_tokens, accumulated_loss, chunked_prefill, window]
KINDS += [earlier_prompt, deep_decoder, text_labels, odd_length, chunks_in_bf16]

transformers.logging.set_verbosity_error()
torch.set_grad_enabled(False)
print(f"transformers {transformers.__version__}")
if unknown := set(sys.argv[1:]) - {kind.__name__ for kind in KINDS}:
    print(f"there is no function {unknown.pop()}")
    sys.exit(2)
has_bug = False
for kind in [kind for kind in KINDS if kind.__name__ in sys.argv or len(sys.argv) == 1]:
    try:
        figure = kind()
        print(f"{kind.__name__}: differs by {figure:.1e}")
    except ImportError as error:
        figure = 0
        print(f"{kind.__name__}: not run, since {error}")
    except (IndexError, RuntimeError, ValueError) as error:
        figure = 1
        print(f"{kind.__name__}: raises {type(error).__name__}: {error}")
    has_bug |= figure > 1e-4
sys.exit(has_bug)
