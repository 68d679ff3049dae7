"""The torch.distributed groups of a case: the first cp * sp processes of a larger world."""

import collections
import contextlib
import datetime
import os
import platform
from collections.abc import Iterator
from typing import Any

from ..core.errors import InvalidInput
from ..declaring.declaration import Declaration


def needs_groups(declaration: Declaration) -> bool:
    """Otherwise its ranks have no way to talk, and may run one after another."""
    asks = any(name.endswith("group") for name in declaration.arguments)
    return asks or (declaration.uses_torch and declaration.max_ranks > 1)


def backend_for(device: str) -> str:
    return "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"


def choose_card(device: str, local_rank: int, local_size: int) -> None:
    if not device.startswith("cuda"):
        return
    import torch

    cards = torch.cuda.device_count()
    if cards == 0:
        raise InvalidInput(f"device={device!r}, but PyTorch finds no GPU")
    index = torch.device(device).index
    torch.cuda.set_device(local_rank % cards if index is None else index)
    if local_size > (cards if index is None else 1):
        # NCCL refuses two ranks on one card of one host, so each poses as a host.
        host = f"{platform.node()}-{local_rank}"
        os.environ.update(NCCL_HOSTID=host, NCCL_IB_DISABLE="1", NCCL_NET="Socket")


class Groups:
    def __init__(self, device: str, timeout_seconds: float) -> None:
        self._backend = backend_for(device)
        self._timeout = datetime.timedelta(seconds=timeout_seconds)
        self._made: dict[tuple[int, ...], Any] = {}

    def of(self, cp: int, sp: int) -> dict[str, Any]:
        """This process's groups. The first time, every process of the world must ask."""
        import torch.distributed as dist

        ranks = range(cp * sp)
        families = {
            "group": [ranks],
            "cp_group": [ranks[first::sp] for first in range(sp)],
            "sp_group": [ranks[first : first + sp] for first in ranks[::sp]],
        }
        own = {}
        for name, family in families.items():
            for members in map(tuple, family):
                if members not in self._made:
                    self._made[members] = dist.new_group(
                        list(members), self._timeout, self._backend
                    )
                if dist.get_rank() in members:
                    own[name] = self._made[members]
        return own


# How many groups the function has made, by the default group at the time and their ranks.
_made_by_function: collections.Counter[str] = collections.Counter()


def has_made_many_groups() -> bool:
    """Each holds threads and sockets until the process ends."""
    return _made_by_function.total() >= 32


@contextlib.contextmanager
def as_default_group(group: Any) -> Iterator[None]:
    """So that code that names no group also sees the case's ranks alone."""
    import torch.distributed.distributed_c10d as c10d

    # Ranks meet under a new group's name, which torch takes from the number of groups so far. The
    # ranks that sit a case out would fall behind in that count, so the function gets its own.
    def name_group(ranks: list[int], use_hashed_name: bool) -> str:
        kind = f"{group.group_name}:{'_'.join(map(str, ranks))}"
        _made_by_function[kind] += 1
        return f"{kind}:{_made_by_function[kind]}"

    usual = c10d.GroupMember.WORLD, c10d._process_group_name
    c10d.GroupMember.WORLD, c10d._process_group_name = group, name_group
    try:
        yield
    finally:
        c10d.GroupMember.WORLD, c10d._process_group_name = usual
