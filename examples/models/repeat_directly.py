"""Repeats a failure of the model check with plain calls of transformers, as for a bug report.

    python examples/models/repeat_directly.py jamba packed

Seamcheck only builds the tiny model. The figure is the worst relative difference, in fp32, of a
token's logits or of the loss. A sound model stays below 1e-4.
"""

import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

from seamcheck.models.tiny import default_config, tiny_model


def alone(model, tokens):
    positions = torch.arange(len(tokens))[None]
    return model(input_ids=tokens[None], position_ids=positions, use_cache=False).logits[0]


def packed(model, sequences):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": tokens.tolist()} for tokens in sequences])
    del batch["labels"]
    got = model(**batch, use_cache=False).logits[0]
    return got, torch.cat([alone(model, tokens) for tokens in sequences])


def padded(model, sequences, side="right"):
    ids = pad_sequence(sequences, batch_first=True, padding_value=3, padding_side=side)
    ones = [torch.ones_like(tokens) for tokens in sequences]
    mask = pad_sequence(ones, batch_first=True, padding_side=side)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    got = model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
    return got[mask == 1], torch.cat([alone(model, tokens) for tokens in sequences])


def decoded(model, sequences, **options):
    prompt = sequences[0][None]
    options.update(max_new_tokens=4, do_sample=False, use_cache=True, output_logits=True)
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), return_dict_in_generate=True, **options
    )
    return torch.cat(output.logits), alone(model, output.sequences[0])[prompt.shape[1] - 1 : -1]


def accumulated(model, sequences):
    """The Trainer adds up losses that it has told how many tokens there are in all."""
    count = sum(len(tokens) - 1 for tokens in sequences)
    got = expected = 0
    for tokens in sequences:
        labels = torch.cat([torch.tensor([-100]), tokens[1:]])
        batch = {"input_ids": tokens[None], "labels": labels[None], "use_cache": False}
        got += model(**batch, num_items_in_batch=torch.tensor(count)).loss
        expected += model(**batch).loss * (len(tokens) - 1) / count
    return got.view(1, 1), expected.view(1, 1)


WAYS = {
    "packed": packed,
    "padded": padded,
    "left_padded": lambda model, sequences: padded(model, sequences, "left"),
    "decoded": decoded,
    "chunked": lambda model, sequences: decoded(model, sequences, prefill_chunk_size=7),
    "accumulated": accumulated,
}


@torch.no_grad()
def difference(model_type, way):
    torch.manual_seed(0)
    model = tiny_model(default_config(model_type), torch.float32)
    got, expected = WAYS[way](model, [torch.randint(4, 250, (length,)) for length in (37, 5, 70)])
    return float(((got - expected).norm(dim=1) / expected.norm(dim=1)).max())


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[2] not in WAYS:
        sys.exit(f"usage: {sys.argv[0]} MODEL_TYPE {'|'.join(WAYS)}")
    print(f"{difference(*sys.argv[1:]):.1e}")
