"""The float64 references, one for each op: `reference.attention(q, k, v, causal=True)["o"]`.

Each takes whole tensors, by position or by name, with offsets and options as for `seamcheck.save`.
Given the outputs' gradients, such as `do`, it returns the inputs' too. Output padding holds zeros.
`conv1d` returns its cache `xt` if it is given `x0`, which may be zeros, or `dxt`.
"""

from collections.abc import Callable
from typing import Any

from .core.arrays import Array, to_numpy, widened
from .core.errors import InvalidInput
from .core.library import call
from .core.signature import signature_of, signatures
from .declaring.conventions import Conventions
from .dumps.contents import contents_of
from .dumps.files import CaseFile


class Results(dict[str, Array]):
    """Each output by name. `limits` has how far off an implementation in this dtype may be."""

    limits: dict[str, Array]


def evaluate(op: str, *tensors: Any, **values: Any) -> Results:
    inputs = sorted(signature_of(op).inputs, key=signature_of(op).additions.__contains__)
    if len(tensors) > len(inputs) or values.keys() & inputs[: len(tensors)]:
        raise InvalidInput(f"{op} takes {', '.join(inputs)}, each once")
    values.update(zip(inputs, tensors, strict=False))
    contents = contents_of(op, values, Conventions())
    arrays = {path: widened(array) for path, array in contents.arrays}
    evaluated = CaseFile(**call("evaluate", attributes=contents.attributes, arrays=arrays))
    results = Results(evaluated.expected)
    results.limits = evaluated.limits
    if signature_of(op).moves_rows:  # Their trailing axes were counted as one.
        shape = to_numpy(values["x"]).shape
        results.update({name: result.reshape(shape) for name, result in results.items()})
    return results


def __getattr__(op: str) -> Callable[..., Results]:
    if op.startswith("_") or op not in signatures():
        raise AttributeError(f"seamcheck.reference has no op {op!r}")
    return lambda *tensors, **values: evaluate(op, *tensors, **values)


def __dir__() -> list[str]:
    return ["Results", "evaluate", *signatures()]
