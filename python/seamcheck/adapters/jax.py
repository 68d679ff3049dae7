"""JAX's attention, with gradients from `jax.vjp`. Ran with 0.11.2 and 0.12.2."""

import functools
import os
import platform
from typing import Any

from ..declaring.case import Case
from ..declaring.conventions import Conventions
from .catalogue import HALVES, Library, has_tokens

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _device() -> tuple[str, str]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the card.
    import jax

    first = jax.devices()[0]
    return "cpu", f"{platform.machine()} CPU" if first.platform == "cpu" else first.device_kind


JAX = Library(("jax",), _device)


def _serves(case: Case) -> bool | str:
    if case.d != case.dv:
        return "it needs D = Dv"
    is_masked = case.causal or max(case.window_left, case.window_right) >= 0
    if case.key_layout and is_masked and case.align != "top_left":
        return "its masks are top-left"
    return has_tokens(case)


def _cudnn_serves(case: Case) -> bool | str:
    if not case.causal and max(case.window_left, case.window_right) >= 0:
        return "it refuses a window without a causal mask"
    return _serves(case)


def _attend(
    implementation: str,
    kernel: Any,
    q: Any,
    k: Any,
    v: Any,
    do: Any,
    seqlens: Any,
    seqlens_k: Any,
    is_causal: bool,
    window_size: tuple[int, int],
    align: str,
    scale: float,
    dtype: str,
) -> dict[str, Any]:
    import jax

    whole = max(q.shape[1], k.shape[1])
    left, right = (whole if side < 0 else side for side in window_size)
    is_padded = (seqlens < q.shape[1]).any() or (seqlens_k < k.shape[1]).any()
    attend = functools.partial(
        kernel,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=seqlens if is_padded else None,
        key_value_seq_lengths=seqlens_k if is_padded else None,
        local_window_size=(left, 0 if is_causal else right) if max(window_size) >= 0 else None,
        implementation=implementation,
    )

    def step(q: Any, k: Any, v: Any, do: Any) -> Any:
        if do is None:
            return [attend(q, k, v)]
        o, backward = jax.vjp(attend, q, k, v)
        return o, *backward(do)

    with jax.default_matmul_precision("highest"):  # On a GPU, fp32 would otherwise mean TF32.
        given = jax.tree.map(lambda array: array.astype(_DTYPES[dtype]), (q, k, v, do))
        return dict(zip(["o", "dq", "dk", "dv"], jax.jit(step)(*given), strict=False))


_COMMON: dict[str, Any] = {
    "kernel": "jax.nn.dot_product_attention",
    "op": "attention",
    "arrays": "numpy",
    "names": {"dtype": "dtype"},
    "conventions": Conventions(finite_padding=True),
}
JAX.adapter("jax:xla", dtypes=_DTYPES.keys(), where=_serves, **_COMMON)(
    functools.partial(_attend, "xla")
)
JAX.adapter(
    "jax:cudnn",
    needs_gpu=True,
    refusal="Unsupported sequence length|head dim must be",
    dtypes=HALVES,
    d=range(8, 129, 8),
    where=_cudnn_serves,
    **_COMMON,
)(functools.partial(_attend, "cudnn"))
