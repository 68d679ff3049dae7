"""Saves the q, k and v that one layer of a model computes on real text, for --activations."""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AttentionInterface, AutoModel, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the name or the folder of a transformers model")
    parser.add_argument("output", type=Path)
    parser.add_argument("--layer", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    saved: dict[str, Any] = {"source": f"{Path(arguments.model).name} layer {arguments.layer}"}

    def record(module: Any, *tensors: Any, **options: Any) -> Any:
        if module.layer_idx == arguments.layer:
            for name, tensor in zip("qkv", tensors, strict=False):
                saved[name] = tensor[0].transpose(0, 1).bfloat16().contiguous()
        return AttentionInterface()["sdpa"](module, *tensors, **options)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(
        arguments.model,
        attn_implementation="record",
        num_hidden_layers=arguments.layer + 1,
        dtype=torch.float32,
    )
    text = "\n\n".join(topics.values())  # Python's language reference.
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, truncation=True, max_length=arguments.tokens, return_tensors="pt")
    with torch.no_grad():
        model(ids.input_ids, use_cache=False)
    if "q" not in saved:
        parser.error(f"layer {arguments.layer} calls no attention function of transformers")
    torch.save(saved, arguments.output)


if __name__ == "__main__":
    main()
