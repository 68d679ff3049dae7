"""`python -m seamcheck._worker FILE.py:FUNCTION` serves a function to the judge."""

import functools
import os
import socket
import sys

from .core.errors import InvalidInput, describe_exception
from .declaring.implementation import Implementation
from .declaring.loading import load_target
from .ranks.call import Outcome, Request, memory_of, run_rank
from .ranks.groups import needs_groups
from .ranks.hand_over import hand_over
from .ranks.pool import Pool
from .ranks.server import Server, send

_SOCKET, _ARENA = 3, 4


def _run_in_turn(
    implementation: Implementation, request: Request, arena: memoryview, _descriptor: int
) -> list[Outcome]:
    if implementation.declaration.uses_torch:
        sys.modules["torch"].set_num_threads(request["threads"])
    return [
        run_rank(implementation, request, rank, memory_of(request, rank, arena), {})
        for rank in range(len(request["ranks"]))
    ]


def serve(target: str, channel: socket.socket, arena: int) -> None:
    for descriptor in (channel.fileno(), arena):
        os.set_inheritable(descriptor, False)
    # Ranks are forked, and OpenMP hangs in a child if its parent had started threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    pool = None
    try:
        implementation = load_target(target)
        if needs_groups(implementation.declaration):
            pool = Pool(implementation, target)
            pool.start(1, arena)
        run_ranks = pool.run if pool else functools.partial(_run_in_turn, implementation)
        server = Server(implementation, run_ranks, channel, arena)
    except Exception as error:
        cause = str(error) if isinstance(error, InvalidInput) else describe_exception(error)
        send(channel, status="error", protocol=1, message=cause)
    else:
        while server.answer_next():
            pass
    finally:
        if pool:
            pool.stop()


if __name__ == "__main__" and not hand_over(sys.argv[1], [_SOCKET, _ARENA]):
    serve(sys.argv[1], socket.socket(fileno=_SOCKET), _ARENA)
