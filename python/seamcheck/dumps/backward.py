"""Watches the gradients of one call pass, without changing them."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..core.arrays import is_torch, snapshot


def in_backward() -> bool:
    return "torch" in sys.modules and sys.modules["torch"]._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether an autograd Function is running, as reentrant recompute's does. `no_grad` is not."""
    torch = sys.modules.get("torch")
    return bool(
        torch and not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def builds_graph(value: Any) -> bool:
    return is_torch(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def separate(returned: Any) -> Any:
    """The gradient of a copy is the caller's alone, even if one output was made from another."""
    if type(returned) is dict:
        return {name: separate(value) for name, value in returned.items()}
    if isinstance(returned, tuple | list):
        return getattr(returned, "_make", type(returned))([*map(separate, returned)])
    return returned.clone() if builds_graph(returned) else returned


def _unreached(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> list[str]:
    """The inputs that autograd cannot reach from any of these outputs."""
    ends = {tensor.grad_fn: name for name, tensor in inputs.items()}
    waiting, seen = [tensor.grad_fn for tensor in outputs.values()], set()
    while waiting and ends:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if ends.pop(node, None) is None:
                waiting += [earlier for earlier, _ in node.next_functions]
    return list(ends.values())


def watch(
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    begin: Callable[[], None],
    end: Callable[[dict[str, Any]], None],
) -> None:
    """Calls `begin` and `end` round a backward pass. Tensors have the names of their gradients.

    An input whose gradient the function loses has None there. One that the pass does not ask for,
    as under `torch.autograd.grad`, is absent.
    """
    gradients: dict[str, Any] = {}
    lost = dict.fromkeys(_unreached(inputs, outputs))
    input_names = set(inputs)

    def finish() -> None:
        seen = {**lost, **gradients}
        gradients.clear()
        end(seen)

    def keep(name: str, gradient: Any) -> None:
        if gradient is None and (name not in input_names or not gradients):
            return
        if not gradients:  # It runs when this backward pass ends.
            sys.modules["torch"].autograd.Variable._execution_engine.queue_callback(finish)
            begin()
        gradients[name] = snapshot(gradient)  # At once: a backward kernel may write over it.

    for name, tensor in {**inputs, **outputs}.items():
        tensor.register_hook(functools.partial(keep, name))
