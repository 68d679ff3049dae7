"""The transfers of a context-parallel scheme, over a torch.distributed group."""

import collections
import ctypes
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from ._library import Start, Transfer, Wait

_connected: weakref.WeakSet[Any] = weakref.WeakSet()


def group_named(name: str | None) -> Any:
    """An op cannot take a group, so it takes the name, as PyTorch's own collectives do."""
    return None if name is None else dist.distributed_c10d._resolve_process_group(name)


class Communicator:
    """For one run. A transfer's bytes lie in the workspace or in a tensor of the call."""

    def __init__(self, group: Any, device: torch.device, tensors: Iterable[torch.Tensor]) -> None:
        self._group = group
        self._memory = [
            torch.empty(0, dtype=torch.uint8, device=device).set_(tensor.untyped_storage())
            for tensor in tensors
        ]
        # gloo cannot send from a card.
        self._through_host = device.type == "cuda" and "nccl" not in dist.get_backend_config(group)
        self._works: list[Any] = []
        self._batch: list[Any] = []
        self._arrivals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.error: BaseException | None = None
        self._callbacks = Start(self._guarded(self._start)), Wait(self._guarded(self._wait))
        self.addresses = [ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks]
        if device.type == "cuda" and group not in _connected:
            # All ranks must join NCCL's first call on a group, and a rank's batch may be empty.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
            _connected.add(group)

    def close(self) -> None:
        """The callbacks refer to this object, which would keep the tensors until a collection."""
        self.__dict__.clear()

    def _guarded(self, callback: Callable[..., None]) -> Callable[..., int]:
        def guarded(*arguments: Any) -> int:
            try:
                callback(*arguments)
            except BaseException as error:  # It is raised again once C++ has unwound.
                self.error = error
                return 1
            return 0

        return guarded

    def _bytes_of(self, transfer: Transfer) -> torch.Tensor:
        for memory in self._memory:
            start = transfer.data - memory.data_ptr()
            if 0 <= start <= len(memory) - transfer.bytes:
                return memory[start : start + transfer.bytes]
        raise RuntimeError("a transfer lies outside the call's tensors")

    def _start(self, sends: Any, send_count: int, receives: Any, receive_count: int) -> None:
        own: list[list[torch.Tensor]] = [[], []]
        self._batch = []
        for side, transfers in enumerate((sends[:send_count], receives[:receive_count])):
            tags: collections.Counter[int] = collections.Counter()
            for transfer in transfers:
                if transfer.bytes == 0:
                    continue
                buffer = self._bytes_of(transfer)
                if transfer.peer == self._group.rank():
                    own[side].append(buffer)
                    continue
                if self._through_host and side == 1:
                    self._arrivals.append((buffer, torch.empty_like(buffer, device="cpu")))
                    buffer = self._arrivals[-1][1]
                elif self._through_host:
                    buffer = buffer.cpu()
                peer = dist.get_global_rank(self._group, transfer.peer)
                operation = (dist.isend, dist.irecv)[side]
                self._batch.append(dist.P2POp(operation, buffer, peer, self._group, tags[peer]))
                tags[peer] += 1
        self._works = dist.batch_isend_irecv(self._batch) if self._batch else []
        for source, target in zip(*own, strict=True):
            target.copy_(source)

    def _wait(self) -> None:
        while self._works:
            self._works.pop().wait()
        while self._arrivals:
            target, source = self._arrivals.pop()
            target.copy_(source)
