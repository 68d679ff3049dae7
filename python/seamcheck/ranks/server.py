"""The worker's side of the protocol in docs/reference/worker-protocol.md."""

import json
import mmap
import platform
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import from_storage, to_storage
from ..core.errors import describe_exception
from ..core.signature import signature_of, vocabulary
from ..declaring.case import case_of
from ..declaring.implementation import Implementation
from .call import Outcome, Request, memory_of, slots_of, view, views_of
from .groups import needs_groups

# Runs every rank on the arena, which is also given as a descriptor.
RunRanks = Callable[[Request, memoryview, int], list[Outcome]]

# On an accelerator, or in an adapter's library, a first call may spend minutes compiling.
_ACCELERATOR_SECONDS = 600


def send(channel: socket.socket, **message: Any) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")


def _device_name(implementation: Implementation) -> str:
    declaration = implementation.declaration
    if implementation.platform:
        return implementation.platform
    if not declaration.uses_torch:
        return f"{platform.machine()} CPU, NumPy {np.__version__}"
    import torch

    device = torch.device(declaration.device)
    names = {"cpu": lambda _: f"{platform.machine()} CPU", "cuda": torch.cuda.get_device_name}
    return f"{names.get(device.type, str)(device)}, PyTorch {torch.__version__}"


def greeting(implementation: Implementation, device: str) -> dict[str, Any]:
    declaration = implementation.declaration
    conventions = declaration.conventions
    promises = {
        "strided": declaration.strided or declaration.uses_autograd,
        "zero_padding": conventions.zero_padding,
        "finite_padding": conventions.finite_padding,
        "deterministic": declaration.deterministic,
        "bf16_accumulation": conventions.accumulate == "bf16",
        **{f"{name}={dtype}": True for name, dtype in conventions.roundings().items()},
    }
    return {
        "status": "ok",
        "protocol": 1,
        "name": implementation.__name__,
        "device": device,
        "flags": sum(vocabulary().flags[name] for name, is_made in promises.items() if is_made),
        "features": declaration.features(),
        "choices": declaration.choices(),
        **(
            {}
            if declaration.device == "cpu" and not implementation.platform
            else {"timeout_seconds": _ACCELERATOR_SECONDS}
        ),
    }


def _sum_over_ranks(name: str, request: Request, arena: memoryview) -> None:
    dtype = slots_of(request, 0)[name]["dtype"]
    copies = [
        view(slots_of(request, rank)[name], memory_of(request, rank, arena))
        for rank in range(len(request["ranks"]))
    ]
    parts = [from_storage(copy, dtype) for copy in copies]
    with np.errstate(all="ignore"):
        total = to_storage(sum(parts[1:], parts[0]), dtype)
    for copy in copies:
        copy[...] = total


def _has_beta_past_sigmoid(request: Request, arena: memoryview) -> bool:
    """In a real token of any rank. The nearest raw value would give another result."""
    case = case_of(request)
    betas = (
        view(slots_of(request, rank)[spec.name], memory_of(request, rank, arena))[
            case.layout.is_real(rank)
        ]
        for spec in signature_of(case.op).inputs.values()
        if spec.role == "write_strength"
        for rank in range(case.layout.ranks)
    )
    return case.is_valid and any(((beta == 0) | (beta > 1)).any() for beta in betas)


def _merge(outcomes: list[Outcome], request: Request, arena: memoryview) -> dict[str, Any]:
    first = next((outcome for outcome in outcomes if outcome.status == "error"), outcomes[0])
    if first.status != "error" and any(outcome.status != first.status for outcome in outcomes):
        odd = next(outcome for outcome in outcomes if outcome.status != "ok")
        return {"status": "error", "message": f"only some ranks declined the case: {odd.message}"}
    if first.status != "ok":
        return {"status": first.status, "message": first.message}
    skipped = {name for outcome in outcomes for name in outcome.skipped}
    if len(outcomes) > 1:
        for name in set(first.partial) - skipped:
            _sum_over_ranks(name, request, arena)
    return {"status": "ok", "skipped": sorted(skipped)}


class Server:
    """Answers one judge's requests. Without `run_ranks` it only says what is supported."""

    def __init__(
        self,
        implementation: Implementation,
        run_ranks: RunRanks | None,
        channel: socket.socket,
        arena: int,
    ) -> None:
        self._declaration = implementation.declaration
        self._run_ranks = run_ranks
        self._channel = channel
        self._lines = channel.makefile("rb")
        self._arena = arena
        send(channel, **greeting(implementation, _device_name(implementation) if run_ranks else ""))

    def answer_next(self) -> bool:
        """False once the judge has hung up."""
        line = self._lines.readline()
        if line:
            send(self._channel, **self._reply_to(json.loads(line)))
        return bool(line)

    def _reply_to(self, request: Request) -> dict[str, Any]:
        try:
            objection = self._declaration.objection(case_of(request), views_of(request))
        except Exception as error:
            message = f"asking for support raised {describe_exception(error)}"
            return {"status": "error", "message": message}
        if objection is not None:
            return {"status": "unsupported", "message": objection}
        if request["command"] != "run":
            return {"status": "ok"}
        assert self._run_ranks is not None
        arena = memoryview(mmap.mmap(self._arena, request["arena_bytes"]))
        if self._declaration.conventions.beta == "raw" and _has_beta_past_sigmoid(request, arena):
            message = "a sigmoid cannot give a beta of exactly 0, or above 1"
            return {"status": "unsupported", "message": message}
        outcomes = self._run_ranks(request, arena, self._arena)
        restart = any(outcome.poisoned for outcome in outcomes) and not needs_groups(
            self._declaration
        )
        return {**_merge(outcomes, request, arena), "restart": restart}
