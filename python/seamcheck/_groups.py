"""The torch.distributed groups of a case: the first cp * sp processes of a larger world."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

from ._implementation import Declaration


def needs_groups(declaration: Declaration) -> bool:
    """Otherwise its ranks have no way to talk, and may run one after another."""
    asks = any(name.endswith("group") for name in declaration.arguments)
    return asks or (declaration.uses_torch and declaration.max_ranks > 1)


def backend_for(device: str) -> str:
    return "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"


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


@contextlib.contextmanager
def as_default_group(group: Any) -> Iterator[None]:
    """So that code that names no group also sees the case's ranks alone."""
    import torch.distributed as dist

    world = dist.GroupMember.WORLD
    dist.GroupMember.WORLD = group
    try:
        yield
    finally:
        dist.GroupMember.WORLD = world
