"""What each parameter of a user's function is given."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..core.errors import InvalidInput
from ..core.library import call, require_known
from ..core.signature import KEY_OFFSETS, OFFSETS, Signature, signature_of
from .conventions import GATE_PARAMETERS, Conventions

GROUPS = ("group", "cp_group", "sp_group")
PER_TOKEN = ("positions", "sequences", "is_real")
OF_CASE = ("format", "cp", "sp", "partition", "deterministic")
MAX_SEQLENS = ("max_seqlen", "max_seqlen_k")

# Other libraries' forms of a window, with the options that each tells.
WINDOWS = {"window_size": ("window_left", "window_right"), "sliding_window": ("window_left",)}


def _argument_names(signature: Signature, conventions: Conventions) -> list[str]:
    return [
        *signature.inputs,
        *signature.options,
        *(GATE_PARAMETERS if conventions.gate == "raw" else ()),
        *(*OFFSETS, *KEY_OFFSETS, *MAX_SEQLENS, *PER_TOKEN, *OF_CASE, *GROUPS, "rank", "case"),
    ]


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Those of a module are those of its `forward`."""
    return inspect.signature(getattr(function, "forward", function)).parameters


def match_parameters(
    function: Callable[..., Any],
    op: str,
    conventions: Conventions,
    names: Mapping[str, str | None],
    declared: Collection[str] = (),
) -> dict[str, str]:
    """Our name for each parameter that is to be filled."""
    signature = signature_of(op)
    ours = _argument_names(signature, conventions)
    known = [*ours, *(WINDOWS if "window_left" in signature.options else ())]
    parameters = parameters_of(function)
    bound = function.keywords if isinstance(function, functools.partial) else {}
    for name in filter(None, names.values()):
        # Libraries mean many things by `dtype`, so it is filled only on request.
        require_known(f"name for {op}:", name, [*known, "dtype"])

    filled, unfilled = {}, []
    for name, parameter in parameters.items():
        meaning = names.get(name, name if name in known else signature.meaning_of(name))
        if parameter.kind is parameter.VAR_KEYWORD:
            filled.update({theirs: meant for theirs, meant in names.items() if meant})
            # It may never have heard of an addition, and would then ignore it.
            taken = {*filled.values(), *names, *signature.additions.difference(declared)}
            filled.update({own: own for own in ours if own not in taken})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif meaning is not None and (meaning in known or name in names):
            filled[name] = meaning
        elif parameter.default is parameter.empty:
            require_known(f"parameter for {op}:", name, known)
            raise InvalidInput(f"`names` maps {name} to None, but it has no default")
        elif meaning is not None and name not in (*bound, *signature.harmless):
            unfilled.append(name)
    if unfilled:
        raise InvalidInput(_unfilled_message(unfilled, known))
    for name, spec in signature.inputs.items():
        if not (name in filled.values() or spec.optional or spec.gradient_of):
            raise InvalidInput(f"an implementation of {op} must take the input `{name}`")
    return filled


def _unfilled_message(unfilled: list[str], known: list[str]) -> str:
    return (
        f"Seamcheck has no value for {', '.join(f'`{name}`' for name in unfilled)}, so only the "
        f"default would ever be tried. {call('suggest', word=unfilled[0], known=known)} "
        "Give `implements` our name for each, or None where the default will do: "
        f"names={dict.fromkeys(unfilled)}"
    )
