"""Reads the configurations that `seamcheck_bench --export` wrote."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int32": torch.int32,
}


class Exported:
    """One configuration, with the inputs that we were timed on. Tokens are packed, as in thd."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.description: dict[str, Any] = json.loads((folder / "case.json").read_text())
        self.op: str = self.description["op"]
        self.backend: str = self.description["backend"]
        self.shape: str = self.description["shape"]
        self.lengths: list[int] = self.description["lengths"]
        self.cp: int = self.description["cp"]
        self.deterministic: bool = self.description["deterministic"]
        self.device = "cuda" if self.backend == "cuda" else "cpu"
        self._tensors: dict[str, torch.Tensor] = {}

    def name(self, direction: str, peer: str | None = None) -> str:
        marker = f"/peer:{peer}" if peer else ""
        return f"{self.op}/{direction}/{self.backend}{marker}/{self.shape}/manual_time"

    def word(self, name: str) -> str:
        return str(self.description["parameters"][name])

    def integer(self, name: str) -> int:
        return int(self.word(name))

    def input(self, name: str) -> torch.Tensor:
        """The reference works in float64, and so must its peer."""
        tensor = self._read("inputs", name)
        return tensor.double() if self.backend == "reference" else tensor

    def last_rows(self, name: str) -> torch.Tensor | None:
        """Of one of our outputs, as a matrix, if they were kept."""
        return self._read("results", name) if name in self.description["results"] else None

    def _read(self, group: str, name: str) -> torch.Tensor:
        if name not in self._tensors:
            entry = self.description[group][name]
            mapped = torch.from_file(
                str(self.folder / f"{name}.bin"),
                size=math.prod(entry["shape"]),
                dtype=DTYPES[entry["dtype"]],
            )
            self._tensors[name] = mapped.view(entry["shape"]).to(self.device, copy=True)
        return self._tensors[name].detach()
