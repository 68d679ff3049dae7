"""The work that our kernels and their peers are given. Tokens are packed, as in thd."""

from __future__ import annotations

import itertools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "int32": torch.int32,
}


@dataclass
class Case:
    op: str
    lengths: list[int]
    parameters: dict[str, Any]
    device: str
    deterministic: bool = False
    cp: int = 1
    tensors: dict[str, Tensor] = field(default_factory=dict)
    last_rows: dict[str, Tensor] = field(default_factory=dict)  # Of our outputs, as matrices.

    def integer(self, name: str) -> int:
        return int(self.parameters[name])

    def input(self, name: str) -> Tensor:
        return self.tensors[name].detach()

    def offsets(self, dtype: torch.dtype = torch.int32) -> Tensor:
        starts = [0, *itertools.accumulate(self.lengths)]
        return torch.tensor(starts, dtype=dtype, device=self.device)

    def draw(self, **rows: tuple[int, ...]) -> Case:
        """Adds tensors of normal values, with a row of this shape for each token."""
        for name, row in rows.items():
            shape = (sum(self.lengths), *row)
            self.tensors[name] = torch.randn(shape, dtype=torch.bfloat16, device=self.device)
        return self


def exported_case(folder: Path) -> Case:
    """What `seamcheck_bench --export` wrote, with the inputs that it was timed on."""
    found = json.loads((folder / "case.json").read_text())
    device = "cuda" if found["backend"] == "cuda" else "cpu"

    def read(name: str, shape: list[int], dtype: str) -> Tensor:
        path = str(folder / f"{name}.bin")
        tensor = torch.from_file(path, size=math.prod(shape), dtype=DTYPES[dtype]).view(shape)
        # The reference works in float64, and so must its peer.
        return tensor.double() if found["backend"] == "reference" else tensor.to(device, copy=True)

    inputs, results = (
        {name: read(name, **entry) for name, entry in found[group].items()}
        for group in ("inputs", "results")
    )
    fields = {name: found[name] for name in ("op", "lengths", "parameters", "deterministic", "cp")}
    return Case(**fields, device=device, tensors=inputs, last_rows=results)
