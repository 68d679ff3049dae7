"""Puts each causal language model type of transformers through the model check, tiny.

    python -m seamcheck.models.survey --json FILE [--dtype bf16] [TYPE...]

FILE is rewritten after each type. A later run goes on where the last one ended, or repeats the
types that it names.
"""

import argparse
import importlib
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from ..core.errors import InvalidInput
from ..running.result import WayVerdict
from .check import check_model
from .loading import MODEL_TYPES, named_model


def _way(verdict: WayVerdict) -> dict[str, Any]:
    details = verdict.details
    row = {
        key: details[key] for key in ("status", "reason", "module", "cause", "sequence", "position")
    }
    if verdict.status in ("pass", "fail"):
        row["worst_ratio"] = float(f"{details['worst_ratio']:.3g}")
    if verdict.failed:
        shrunk = details.get("shrunk")
        row["command"] = (shrunk or details)["command"]
        row["shrunk_lens"] = shrunk and json.loads(f"[{shrunk['name'].removeprefix('lens=')}]")
    return {
        key: value
        for key, value in row.items()
        if value is not None and (value != "" or key == "module")
    }


def architecture(model_type: str, dtype: str) -> dict[str, Any]:
    model = named_model(
        model_type, dtype=None if dtype == "fp32" and not torch.cuda.device_count() else dtype
    )
    row: dict[str, Any] = {"name": model_type, "command": " ".join(model.command), "not_run": ""}
    try:
        result = check_model(model)
    except InvalidInput as error:
        return {**row, "not_run": str(error).split(" (at /")[0][:300], "ways": {}}
    ways = {name: _way(verdict) for name, verdict in result.ways.items() if name != "sharded"}
    for way in ways.values():
        way.update({"reason": way["reason"].split(" (at /")[0]} if "reason" in way else {})
    return {**row, "ways": ways}


def survey(path: Path, model_types: list[str], dtype: str) -> None:
    card = torch.cuda.device_count() and torch.cuda.get_device_name()
    heading = {
        "hardware": card or f"{platform.machine()} CPU",
        "versions": {"transformers": transformers.__version__, "torch": torch.__version__},
        "dtype": dtype,
    }
    earlier = (
        json.loads(path.read_text(encoding="utf-8"))
        if path.exists()
        else {**heading, "architectures": []}
    )
    if any(earlier.get(key) != value for key, value in heading.items()):
        raise InvalidInput(f"{path} is no survey of {heading}, so choose another file")
    rows = {row["name"]: row for row in earlier["architectures"]}
    # Each worker is a fork, and would otherwise spend seconds on these.
    for module in ("modeling_utils", "modeling_layers", "generation.utils", "data.data_collator"):
        importlib.import_module(f"transformers.{module}")
    for name in model_types or [name for name in MODEL_TYPES if name not in rows]:
        row = rows[name] = architecture(name, dtype)
        statuses = (f"{way}={verdict['status']}" for way, verdict in row["ways"].items())
        print(f"{name}: {row['not_run'] or ' '.join(statuses)}", flush=True)
        lines = ",\n".join(json.dumps(rows[key]) for key in sorted(rows))
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(f'{json.dumps(heading)[:-1]}, "architectures": [\n{lines}\n]}}\n')
        partial.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m seamcheck.models.survey", description=__doc__)
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("types", nargs="*", metavar="TYPE")
    flags = parser.parse_args()
    try:
        survey(flags.json, flags.types, flags.dtype)
    except (InvalidInput, json.JSONDecodeError) as error:
        print(f"seamcheck: {error}", file=sys.stderr)
        sys.exit(2)
