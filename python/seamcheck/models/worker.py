"""The processes that hold a copy of the model. Rank 0 examines it, and the others serve shards."""

import contextlib
import copy
import dataclasses
import inspect
import json
import os
import pickle
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from ..core.errors import InvalidInput, Unsupported, WrongResult, describe_exception
from ..core.library import dtype_named
from ..ranks.groups import Groups, as_default_group, backend_for, choose_card
from . import running
from .arrangements import Arrangement
from .bench import Bench
from .examine import examine
from .records import LOSS, Job, Observation, Recording
from .request import Facts, Outcome, Request
from .running import Data
from .sites import RESULT
from .subject import ForwardSubject, Step, Subject
from .tables import Tables
from .taps import Comparer

# Longer than any way, since it is the supervisor that watches the time.
_GROUP_TIMEOUT_SECONDS = 24 * 3600

# Weights times tokens. With less, threads mostly wait for each other, for minutes on a busy host.
_WORK_OF_A_THREAD = 10**10

_GROUP_NAMES = {"group", "cp_group"}


@dataclass(frozen=True)
class Assignment:
    ways: Sequence[str]
    rank: int
    size: int
    threads: int
    store: str
    supervisor: int
    """A pipe's file descriptor, as are those of `peers`. Rank 0 has one to each other rank."""
    peers: Sequence[int]


def _is_builder(request: Request) -> bool:
    return not isinstance(request.model, torch.nn.Module)


def _takes_group(function: Any) -> bool:
    return not _GROUP_NAMES.isdisjoint(inspect.signature(function).parameters)


def _reserve_hook_numbers(model: torch.nn.Module) -> None:
    """An unpickled hook keeps its number, and a new hook with the same number would replace it."""
    handle = torch.utils.hooks.RemovableHandle
    for module in model.modules():
        for number in (*module._forward_pre_hooks, *module._forward_hooks):
            handle.next_id = max(handle.next_id, number + 1)


def _subject(request: Request, group: Any) -> Subject:
    model = request.model
    if _is_builder(request):
        torch.manual_seed(request.seed)  # Every rank must get the same weights.
        model = model(group) if _takes_group(model) else model()
    if not isinstance(model, torch.nn.Module):
        raise InvalidInput(f"the function must build a torch.nn.Module, not {type(model).__name__}")
    _reserve_hook_numbers(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and not torch.nn.parameter.is_lazy(tensor) and tensor.is_shared():
            tensor.data = tensor.data.clone()  # A fork does not copy shared memory.
    if request.forward or request.width or request.vocab:
        return ForwardSubject(model, request)
    if not hasattr(model, "can_generate"):
        raise InvalidInput(
            f"{type(model).__name__} is no transformers model, so it needs width= or vocab=, "
            "and perhaps a forward"
        )
    from .transformers_subject import TransformersSubject

    return TransformersSubject(model, request.device)


class _Worker:
    def __init__(self, request: Request, assignment: Assignment) -> None:
        self.request, self.assignment = request, assignment
        self.supervisor = Connection(assignment.supervisor)
        self.peers = [Connection(number) for number in assignment.peers]
        self.groups: dict[int, Any] = {}
        self.subjects: dict[int, Subject] = {}
        self.last_beat = 0.0

    def say(self, kind: str, content: Any = None) -> None:
        self.supervisor.send((kind, content))

    def beat(self) -> None:
        if (now := time.monotonic()) > self.last_beat + 0.1:
            self.last_beat = now
            self.say("beat")

    def serve(self) -> None:
        try:
            torch.set_num_threads(self.assignment.threads)
            request = self.request
            if self.assignment.size > 1 or self._wants_group(request.forward, request.model):
                self._join()
            if self.assignment.rank > 0:
                self._help()
            # A module's own forward is known only once it is built.
            is_settled = self.groups or request.forward
            if not is_settled and self._wants_group(self._subject_for(1).model.forward):
                self._join()
            with self._within(1):
                self._examine()
            self.supervisor.poll(None)  # To end now would make the other ranks raise.
        except InvalidInput as error:
            self.say("invalid", str(error))
        except BaseException as error:
            who = f"rank {self.assignment.rank}" if self.assignment.size > 1 else "it"
            is_ours = isinstance(error, WrongResult)
            self.say(
                "error", str(error) if is_ours else f"{who} raised {describe_exception(error)}"
            )

    def _wants_group(self, *functions: Any) -> bool:
        is_named = not _GROUP_NAMES.isdisjoint(self.request.names.values())
        return is_named or any(_takes_group(each) for each in functions if each is not None)

    def _join(self) -> None:
        request, own = self.request, self.assignment
        weight = None if _is_builder(request) else next(request.model.parameters(), None)
        default = "cuda" if _is_builder(request) and torch.cuda.is_available() else "cpu"
        device = request.device or (default if weight is None else str(weight.device))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        choose_card(device, own.rank, own.size)
        store = dist.FileStore(own.store, -1)
        dist.init_process_group(
            backend_for(device), store=store, rank=own.rank, world_size=own.size
        )
        groups = Groups(device, _GROUP_TIMEOUT_SECONDS)
        for cp in (1, *request.cps) if own.size > 1 else (1,):
            self.groups[cp] = groups.of(cp, 1).get("group")

    def _within(self, cp: int) -> contextlib.AbstractContextManager[None]:
        return as_default_group(self.groups[cp]) if self.groups else contextlib.nullcontext()

    def _subject_for(self, cp: int) -> Subject:
        """A function that takes the group builds a model for each number of ranks."""
        key = cp if _is_builder(self.request) and _takes_group(self.request.model) else 1
        if key not in self.subjects:
            subject = self.subjects[key] = _subject(self.request, self.groups.get(cp))
            subject.autocasts = self.request.autocasts
            weights = sum(weight.numel() for weight in subject.model.parameters())
            threads = weights * sum(self.request.lens or [128]) // _WORK_OF_A_THREAD
            torch.set_num_threads(min(max(threads, 1), self.assignment.threads))
        return self.subjects[key]

    def _examine(self) -> None:
        subject = self._subject_for(1)
        self.say("beat")
        bench = Bench(subject, self.request, self.groups.get(1), self.beat)
        bench.ranks, self.bench = self, bench
        self.say("facts", _facts(bench))
        for way in self.assignment.ways:
            if objection := subject.objection(way):
                self.say("outcome", Outcome(way, "unsupported", objection))
            elif way == "sharded" and self.assignment.size == 1:
                self.say("needs ranks")
                return
            else:
                self.say("outcome", examine(bench, way, lambda so_far: self.say("so far", so_far)))

    def run(self, arrangement: Arrangement, recording: Recording, job: Job) -> Observation:
        """Runs an arrangement on all its ranks."""
        cp, conventions = len(arrangement.ranks), self.request.conventions
        is_ddp = isinstance(self.bench.subject.model, torch.nn.parallel.DistributedDataParallel)
        averages = is_ddp and not conventions.reduces_gradients
        if job.gradients and (conventions.gradients == "averaged" or averages):
            recording, job = _expecting_averages(recording), dataclasses.replace(job, share=1 / cp)
        order = arrangement, recording, job, self.bench.subject.state()
        for peer in self.peers[: cp - 1]:
            peer.send(order)
        shares = [self._run_shard(*order), *(peer.recv() for peer in self.peers[: cp - 1])]
        whole = Observation(Tables(recording.size))
        for share in shares:
            if isinstance(share, str):
                raise Unsupported(share)
            whole.add(share)
        if conventions.reduces_gradients:
            whole.totals |= {k: total / cp for k, total in whole.totals.items() if k != LOSS}
        return whole

    def _help(self) -> None:
        while True:
            share = self._run_shard(*self.peers[0].recv())  # Its file must outlive the sending.
            self.peers[0].send(share)

    def _run_shard(
        self, arrangement: Arrangement, recording: Recording, job: Job, state: Any
    ) -> Observation | str:
        cp = len(arrangement.ranks)
        with self._within(cp):
            subject = self._subject_for(cp)
            subject.take_state(state)
            tap = Comparer(recording, job, subject.device)
            data = Data(subject, arrangement.lens, self.request.seed)
            step = Step(arrangement.lens, "sharded", self.groups[cp], arrangement.partition, False)
            try:
                calls = arrangement.ranks[self.assignment.rank]
                return running.run(subject, tap, calls, data, step, self.beat)
            except Exception as error:
                if not subject.is_refusal(error):
                    raise
                return str(error)


def _expecting_averages(recording: Recording) -> Recording:
    """The trainer's division comes first here, so the result's own gradient is left alone."""
    seed, fewer = recording.rows((RESULT, True)), copy.copy(recording)
    fewer.known = {
        key: known
        for key, known in recording.known.items()
        if not (key[1] and recording.rows(key).equal(seed))
    }
    return fewer


def _facts(bench: Bench) -> Facts:
    subject, device = bench.subject, bench.subject.device
    config = getattr(subject.model, "config", None)
    name = bench.request.name or getattr(config, "model_type", "") or type(subject.model).__name__
    beyond = {size: key for key, size in subject.seams.items() if size >= max(bench.lens)}
    left_out = [f"lengths past {key}={size}" for size, key in beyond.items()]
    left_out += [f"the argument {argument}" for argument in subject.unfilled]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()
    return Facts(name, dtype_named(subject.dtype), card, left_out)


def serve(request: Request, assignment: Assignment) -> None:
    # After a fork, only a new thread can start OpenMP's threads again.
    thread = threading.Thread(target=_Worker(request, assignment).serve)
    thread.start()
    thread.join()


def serve_file(path: str, assignment: str) -> None:
    """In a new interpreter, from a pickled request and an assignment in JSON."""
    with open(path, "rb") as file:
        request = pickle.load(file)
    serve(request, Assignment(**json.loads(assignment)))
