"""Registers the passes as torch.ops.seamcheck.*, with fake tensors and autograd.

torch.library.custom_op would do the same, but its autograd wrapper takes time in proportion to the
square of the number of arguments, which for attention is several times all else that the host does.
"""

import collections
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd import forward_ad

from ..core.errors import Unsupported
from ._autograd import function_of
from ._launch import run
from ._passes import Pass, Shapes
from ._ranks import group_named

_NAMES = "attention qsa_compress qsa_select qsa_attention qsa gdn conv1d roll partition rope"
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_PLAIN_OPTIONS = frozenset([int, float, bool, str, type(None)])

_library = torch.library.Library("seamcheck", "DEF")


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hides it from torch.compile, without spending seconds on importing that."""
    hidden = torch._disable_dynamo(function)
    return lambda *arguments: (hidden if "torch._dynamo" in sys.modules else function)(*arguments)


def _needs_dispatcher(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> bool:
    """Whether anything would see the op, or convert its arguments, on the way to the kernel."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TENSORS or tensor.is_neg() or tensor._is_zerotensor()
        ):
            return True
    return (
        (tensors[0] is not None and tensors[0].is_meta)
        or not _PLAIN_OPTIONS.issuperset(map(type, options))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch.autograd._profiler_enabled()
    )


def _fake(pass_: Pass, *arguments: Any) -> Any:
    given = dict(zip(pass_.names, pass_.completed(arguments), strict=True))
    group = group_named(given["group"])
    shapes = Shapes(pass_, given, 1 if group is None else group.size())
    forms = [
        shapes.of_output(spec) if pass_.is_wanted(spec, given) else ((0,), shapes.dtype)
        for spec in pass_.outputs
    ]
    outputs = tuple(arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in forms)
    return outputs if len(outputs) > 1 else outputs[0]


def _define(pass_: Pass, adjoint: tuple[Pass, Callable[..., Any]] | None) -> Callable[..., Any]:
    """Returns a function with the op's arguments, which skips the dispatcher where that is idle."""
    _library.define(pass_.schema, tags=[torch.Tag.pt2_compliant_tag])
    op = getattr(torch.ops.seamcheck, pass_.name).default
    function = function_of(pass_, adjoint)
    count, options = pass_.tensor_count, tuple(pass_.options)
    # A named tuple's constructor sorts keywords into places, and fills in the defaults.
    bind = collections.namedtuple("bind", pass_.names, defaults=pass_.defaults).__new__

    def execute(arguments: tuple[Any, ...]) -> Any:
        outputs = run(pass_, arguments)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    @_untraced
    def kernel(*arguments: Any) -> Any:
        return execute(pass_.completed(arguments))

    def below_autograd(arguments: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def with_autograd(apply: Any, execute: Any, arguments: tuple[Any, ...]) -> Any:
        tensors = arguments[:count]
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    return apply(*tensors, (execute, arguments))
        return execute(arguments)

    @_untraced
    def autograd(*arguments: Any) -> Any:
        for tensor in arguments[:count]:
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise Unsupported(f"{pass_.name} has no forward-mode derivative")
        return with_autograd(function.apply, below_autograd, pass_.completed(arguments))

    plain_apply = super(torch.autograd.Function, function).apply  # Without functorch's checks.

    def dispatch(first: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        for name, value in keywords.items():  # The op would take such a tensor for its number.
            is_learned = isinstance(value, torch.Tensor) and value.requires_grad
            if is_learned and name in options and torch.is_grad_enabled():
                raise Unsupported(f"{pass_.name} has no gradient for {name}")
        return op(*first, **keywords)

    def call(*first: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return dispatch(first, keywords)
        arguments = bind(tuple, *first, **keywords)
        if _needs_dispatcher(arguments[:count], arguments[count:]):
            return dispatch(first, keywords)
        tracer = set_eval_frame(None)  # What _untraced does, in a tenth of the time.
        try:
            return with_autograd(plain_apply, execute, arguments)
        finally:
            set_eval_frame(tracer)

    _library.impl(pass_.name, kernel, "CompositeExplicitAutograd")
    _library.impl(pass_.name, autograd, "Autograd")
    torch.library.register_fake(op, functools.partial(_fake, pass_), lib=_library)
    return call


def _define_all() -> dict[str, Callable[..., Any]]:
    calls: dict[str, Callable[..., Any]] = {}
    for name in _NAMES.split():
        forward, adjoint = Pass(name, backward=False), None
        if forward.has_gradients:
            # The whole layer has its attention's gradients, which do not need the indexer's inputs.
            backward = Pass("qsa_attention" if name == "qsa" else name, backward=True)
            if backward.name not in calls:
                calls[backward.name] = _define(backward, None)
            adjoint = backward, calls[backward.name]
        calls[name] = _define(forward, adjoint)
    return calls


ops = types.SimpleNamespace(**_define_all())
