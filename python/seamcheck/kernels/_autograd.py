"""Joins an op's forward and backward passes, by the names of their tensors."""

from collections.abc import Callable
from typing import Any

import torch

from ..core.errors import Unsupported
from ._passes import Pass


def function_of(pass_: Pass, adjoint: tuple[Pass, Callable[..., Any]] | None) -> Any:
    """It is applied to the op's tensors, and last to a pair: what runs it, and all arguments."""

    def forward(context: Any, *given: Any) -> Any:
        execute, arguments = given[-1]
        return execute(arguments)

    def backward(context: Any, *gradients: Any) -> None:
        raise Unsupported(f"{pass_.name} has no gradients")

    pair = (forward, backward) if adjoint is None else _passes(pass_, *adjoint)
    methods = dict(zip(("forward", "backward"), map(staticmethod, pair), strict=True))
    return type(f"Seamcheck_{pass_.name}_", (torch.autograd.Function,), methods)


def _passes(pass_: Pass, adjoint: Pass, call_adjoint: Callable[..., Any]) -> tuple[Any, Any]:
    # The backward op finds its arguments among the forward op's arguments and outputs.
    names = (*pass_.names, *(spec.name for spec in pass_.outputs))
    sources = {i: names.index(name) for i, name in enumerate(adjoint.names) if name in names}
    saved = [source for i, source in sources.items() if i < adjoint.tensor_count]
    options = [source for i, source in sources.items() if i >= adjoint.tensor_count]
    incoming = [
        (i, names.index(spec.gradient_of) - len(pass_.names), spec.optional)
        for i, spec in enumerate(adjoint.inputs)
        if spec.gradient_of
    ]
    constant = set(range(len(pass_.outputs))) - {output for _, output, _ in incoming}
    targets = {
        names.index(spec.gradient_of): i
        for i, spec in enumerate(adjoint.outputs)
        if spec.gradient_of in names
    }

    def forward(context: Any, *given: Any) -> Any:
        execute, arguments = given[-1]
        result = execute(arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        values = arguments + outputs
        context.save_for_backward(*[values[source] for source in saved])
        context.options = [values[source] for source in options]
        context.forms = [(output.shape, output.dtype) for output in outputs]
        context.mark_non_differentiable(*[outputs[i] for i in constant])
        context.set_materialize_grads(False)
        return result

    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        found = [None] * len(context.needs_input_grad)
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return tuple(found)
        arguments = list(adjoint.defaults)
        for i, value in zip(sources, (*context.saved_tensors, *context.options), strict=True):
            arguments[i] = value
        for i, output, is_optional in incoming:
            shape, dtype = context.forms[output]
            if gradients[output] is None and not is_optional:
                arguments[i] = present[0].new_zeros(shape, dtype=dtype)
            elif len(shape) > 1:  # An output that was not asked for is an empty vector.
                arguments[i] = gradients[output]
        result = call_adjoint(*arguments)
        results = result if isinstance(result, tuple) else (result,)
        for i, is_needed in enumerate(context.needs_input_grad):
            if is_needed and i in targets:
                found[i] = results[targets[i]]
            elif is_needed and not names[i].startswith("index_"):  # Selecting has no slope.
                raise Unsupported(f"{pass_.name} has no gradient for {names[i]}")
        return tuple(found)

    return forward, backward
