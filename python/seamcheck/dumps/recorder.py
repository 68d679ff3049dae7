"""Records one call and its gradients in a file.

The forward pass is written at once, so it survives a crash; the file is written again when the
gradients have passed. Whatever the file lacks of the call makes `check` refuse it.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..core.arrays import dtype_of, fingerprint, is_tensor, is_torch, snapshot
from ..core.errors import InvalidInput
from ..core.signature import signature_of
from ..declaring.conventions import Conventions
from . import backward, place
from .arguments import Arguments, our_name
from .callee import Callee
from .contents import Contents, contents_of, infer_dtype
from .writing import REFUSAL, drafted, mark_refused

_IF_MEANT = "if that is meant, give `capture` gradients=False"


@contextlib.contextmanager
def _sparing_the_job() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"seamcheck.capture wrote no dump, or only part: {error}", stacklevel=2)


def _autocast_dtype(output: Any) -> Any:
    """The type that autocast made the function work in, if it did."""
    torch = sys.modules.get("torch")
    if torch and is_torch(output) and torch.is_autocast_enabled(device := output.device.type):
        return output.dtype if output.dtype == torch.get_autocast_dtype(device) else None
    return None


@dataclasses.dataclass
class Recorder:
    function: Callable[..., Any]
    op: str
    folder: Path
    names: Mapping[str, str | None]
    extra: Callable[..., Mapping[str, Any]] | None
    conventions: Conventions
    wants_gradients: bool
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.signature = signature_of(self.op)
        self.callee = Callee(self.function, self.signature)
        self.token = place.job_token()
        self.values: dict[str, Any] = {}
        self.file: tuple[Path, str] | None = None
        self.file_rank: int | None = None
        self.arguments = self._unread()
        self.awaited: dict[str, int] = {}  # The fingerprints of the inputs of a call with no graph.
        self.expects_repeat = False
        self.needing_gradients: dict[str, str] = {}  # The name of each one's gradient.

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.values, self.awaited, self.expects_repeat = {}, {}, False
        with self._refusing_on_error():
            self._note_arguments(args, kwargs)
        aliases: dict[str, Any] = {}
        alias = functools.partial(self._alias, aliases)
        weights = self.callee.weights
        stand_ins = {
            name: new for name, old in weights.items() if (new := alias(name, old)) is not old
        }
        originals = {name: weights[name] for name in stand_ins}
        # Last first, so that a tensor that is passed twice sums its gradients in the usual order.
        kwargs = dict([(name, alias(name, kwargs[name])) for name in reversed(kwargs)][::-1])
        pairs = list(zip(self.callee.positional_names(len(args)), args, strict=True))
        args = tuple([alias(*pair) for pair in reversed(pairs)][::-1])
        versions = {name: tensor._version for name, tensor in aliases.items()}
        try:
            weights.update(stand_ins)
            returned = backward.separate(self.function(*args, **kwargs))
        finally:
            weights.update(originals)
        # Autograd has rewired a tensor that was changed, so a hook would see another gradient.
        for name in [name for name in aliases if aliases[name]._version != versions[name]]:
            self.arguments.refusals.append(
                f"its gradients are lost: it changes {self.signature.tensors[name].primal} in "
                "place; capture a function that clones it first, or give `capture` gradients=False"
            )
        with self._refusing_on_error():
            if self.values:
                self._note_results(returned, aliases)
        return returned

    def is_repeat(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        with _sparing_the_job():
            given = self._named(args, kwargs).values
            shared = [name for name in self.awaited if name in given]
            if shared and all(fingerprint(given[name]) == self.awaited[name] for name in shared):
                return True
            if self.expects_repeat:  # The mark goes if the repeat is yet to come.
                self.expects_repeat = False
                self._mark(f"its gradients are lost: no recompute had its inputs; {_IF_MEANT}")
        return False

    def _unread(self) -> Arguments:
        return Arguments(self.callee, self.signature, self.names, self.conventions)

    def _named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Arguments:
        arguments = self._unread()
        arguments.name(args, kwargs)
        return arguments

    def _note_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments = arguments = self._named(args, kwargs)
        extra = self.extra(*args, **kwargs) if self.extra else {}
        stated = {k: value for k, value in {**self.settings, **extra}.items() if value is not None}
        arguments.read(stated)
        given = arguments.values
        group = given.pop("group", None)
        own, members = place.membership(group() if inspect.isroutine(group) else group)
        values = {name: snapshot(value) for name, value in given.items()}
        if "rank" not in stated and (group is not None or "rank" not in given):
            values.update(rank=members.index(own), cp=len(members) // values.get("sp", 1))
        values["group"] = ",".join(map(str, members))
        self.ranks = values.get("cp", 1) * values.get("sp", 1)
        arguments.require_global_offsets(self.ranks)
        self.file_rank = stated.get("rank", own)
        self.values = values
        self.needing_gradients = {
            name: gradient
            for name, value in given.items()
            if (gradient := self.signature.gradient_name(name)) in self.signature.outputs
            and gradient is not None
            and self.wants_gradients
            and backward.builds_graph(value)
        }

    def _alias(self, aliases: dict[str, Any], their_name: str, value: Any) -> Any:
        """The gradient of an alias is that of this call alone, whatever else uses the tensor."""
        name = our_name(their_name, self.signature, self.names)
        gradient = self.needing_gradients.get(name or "")
        if gradient is None or not backward.builds_graph(value):
            return value
        aliases[gradient] = value.view_as(value)
        return aliases[gradient]

    def _name_results(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, dict):
            renamed = {self.names.get(name, name): value for name, value in returned.items()}
            returned = {name: renamed.pop(name, None) for name in self.signature.outputs}
            if unread := [name for name, value in renamed.items() if name and is_tensor(value)]:
                self.arguments.refusals.append(
                    f"it returned `{'`, `'.join(map(str, unread))}`, which Seamcheck does not know."
                    " Give `capture` our name for each, or None where it need not be judged: "
                    f"names={dict.fromkeys(unread)}"
                )
        results = self.signature.name_results(returned)
        lse = results.pop("lse", None)
        lse = getattr(lse, "lse", lse)  # FlexAttention returns it in a named tuple.
        return (
            {**results, "lse": lse} if lse is not None and self.arguments.returns_lse else results
        )

    def _note_results(self, returned: Any, aliases: Mapping[str, Any]) -> None:
        results = self._name_results(returned)
        specs, values = self.signature.tensors, self.values
        outputs = {
            self.signature.gradient_name(name) or name: value
            for name, value in results.items()
            if backward.builds_graph(value)
        }
        if self.wants_gradients and not (outputs or aliases or backward.in_backward()):
            inputs = [name for name in self.signature.inputs if is_torch(values.get(name))]
            self.awaited = {name: fingerprint(values[name]) for name in inputs}
            self.expects_repeat = backward.in_function_forward()
        if cause := self._loss_of_gradients(results, aliases, outputs):
            self.arguments.refusals.append(f"its gradients are lost: {cause}; {_IF_MEANT}")
        first = next((value for name, value in results.items() if specs[name].has_case_dtype), None)
        if "dtype" not in self.settings and (dtype := _autocast_dtype(first)):
            for name in values.keys() & self.signature.inputs.keys():
                if specs[name].has_case_dtype and dtype_of(values[name]) != "fp64":
                    values[name] = values[name].to(dtype)
        values.update({name: snapshot(value) for name, value in results.items()})
        self._write({})
        self.values = values if aliases and outputs else {}
        if self.values:
            backward.watch(aliases, outputs, self._begin_backward, self._end_backward)

    def _loss_of_gradients(
        self, results: Mapping[str, Any], inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> str | None:
        """`inputs` and `outputs` are those that can be watched, by their gradients' names."""
        for name, spec in self.signature.incoming_gradients.items():
            if spec.optional or spec.primal not in results or not self.needing_gradients:
                continue
            if name not in outputs:
                return f"{spec.primal} is detached from inputs that need them"
            for primal, gradient in self.needing_gradients.items():
                if gradient not in inputs:
                    return f"{primal} is no argument of the function, so it cannot be watched"
        return None

    def _mark(self, reason: str) -> None:
        if self.file:
            mark_refused(self.file[0], "; ".join([*self.arguments.refusals, reason]))

    def _begin_backward(self) -> None:
        with _sparing_the_job():
            if self.values:
                self._mark("its gradients are lost: the backward pass began, but did not finish")

    def _end_backward(self, gradients: dict[str, Any]) -> None:
        if not self.values:
            return  # A second backward pass through a graph that was kept.
        specs, kept = self.signature.tensors, {}
        is_whole = self.ranks == 1 or self.arguments.conventions.reduces_gradients
        # An output that the loss does not use has a gradient of 0.
        for name, spec in self.signature.incoming_gradients.items():
            if not spec.optional and spec.primal in self.values:
                gradients.setdefault(name, None)
        with self._refusing_on_error():
            for name, gradient in gradients.items():
                spec = specs[name]
                if not spec.gradient_of and gradient.any():
                    self.arguments.refusals.append(f"{name} has a gradient, which is not modelled")
                elif spec.gradient_of and (
                    name in self.signature.inputs or spec.sharded or is_whole
                ):
                    like = self.values[spec.primal]
                    kept[name] = (
                        like.new_zeros(()).expand_as(like) if gradient is None else gradient
                    )
            self._write(kept)
        self.values = {}

    def _with_heads(self, name: str, value: Any) -> Any:
        """Transformer Engine joins the heads of its output."""
        spec, query = self.signature.tensors.get(name), self.values.get("q", 0)
        is_output = spec and spec.primal in self.signature.outputs and len(spec.dims) == 2
        if is_output and np.ndim(value) == np.ndim(query) - 1 and self.callee.is_transformer_engine:
            return value.reshape(*np.shape(query)[:-1], -1)
        return value

    def _write(self, gradients: Mapping[str, Any]) -> None:
        values = {k: self._with_heads(k, v) for k, v in {**self.values, **gradients}.items()}
        path, values["dump_id"] = self._claim_file()
        refusals = self.arguments.refusals
        values.setdefault("dtype", infer_dtype(self.signature, values))
        contents = contents_of(
            self.op, values, self.arguments.conventions, joins_rows=self.arguments.joins_rows
        )
        contents.attributes.update({REFUSAL: "; ".join(refusals)} if refusals else {})
        with drafted(path, contents) as draft:
            draft.replace(path)

    def _claim_file(self) -> tuple[Path, str]:
        if not self.file:
            own = place.membership(None)[0]
            known = {"group": str(own), **self.settings, **self.values}
            self.token = self.token or place.job_token()
            self.file = place.claim(
                self.folder,
                f"{known['origin']}-call{known['call']}",
                own if self.file_rank is None else self.file_rank,
                str(known["group"]),
                self.token,
                known.get("dump_id"),
            )
        return self.file

    @contextlib.contextmanager
    def _refusing_on_error(self) -> Iterator[None]:
        """A folder that merely lacked this call would pass."""
        with _sparing_the_job():
            try:
                yield
            except Exception as error:
                reason = f"capture could not record it: {error}"
                path, dump_id = self._claim_file()
                self.values = {}
                if path.stat().st_size > 0:
                    self._mark(reason)
                else:
                    refusal = "; ".join([*self.arguments.refusals, reason])
                    stub = Contents({"dump_id": dump_id, REFUSAL: refusal}, iter(()))
                    with drafted(path, stub) as draft:
                        draft.replace(path)
                raise InvalidInput(reason) from error
