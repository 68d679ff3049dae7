"""Overrides methods of one module, by giving it a subclass under the name of its class.

A method that was bound to the module would keep it alive, and would be shared with its replicas.
"""

import functools
from collections.abc import Callable
from typing import Any

# It is called with the module, the method that it stands in for, and that method's arguments.
StandIn = Callable[..., Any]


def _method(base: type, name: str, stand_in: StandIn) -> Callable[..., Any]:
    replaced = f"_seamcheck_{name}"

    @functools.wraps(getattr(base, name))  # generate and Trainer read the signature.
    def method(module: Any, /, *args: Any, **keywords: Any) -> Any:
        own = getattr(module, replaced)
        if own is None:
            own = functools.partial(getattr(base, name), module)
        return stand_in(module, own, *args, **keywords)

    return method


@functools.cache
def _subclass(base: Any, stand_ins: tuple[tuple[str, StandIn], ...]) -> Any:
    @functools.wraps(base.__init__)
    def construct(module: Any, /, *args: Any, **keywords: Any) -> None:
        module.__class__ = base  # Its new parts are not patched, so neither is it.
        base.__init__(module, *args, **keywords)

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__init__": construct,
        "__reduce_ex__": lambda module, _: (_blank, (base, stand_ins), module.__getstate__()),
    }
    for name, stand_in in stand_ins:
        members |= {name: _method(base, name, stand_in), f"_seamcheck_{name}": None}
    return type(base)(base.__name__, (base,), members)


def _blank(base: type, stand_ins: tuple[tuple[str, StandIn], ...]) -> Any:
    return object.__new__(_subclass(base, stand_ins))


def is_overridden(module: Any) -> bool:
    return hasattr(type(module), "_seamcheck_forward")


def override(module: Any, **stand_ins: StandIn) -> None:
    module.__class__ = _subclass(module.__class__, tuple(stand_ins.items()))
    for name in stand_ins.keys() & vars(module).keys():  # Someone else has replaced it before.
        vars(module)[f"_seamcheck_{name}"] = vars(module).pop(name)
