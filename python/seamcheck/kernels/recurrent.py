"""The gated delta rule and its convolution, with the arguments of flash-linear-attention."""

from typing import Any

import torch
import torch.nn.functional as F

from ..core.errors import InvalidInput
from ._arguments import Tensor, autocast, name_of, refuse, wide
from ._ops import ops

# They tune flash-linear-attention's own kernels, and never change a result.
_HINTS = ("chunk_size", "disable_recompute", "use_graph", "max_num_seqs")


def _refuse_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _HINTS and value is not None and value is not False:
            refuse(**{name: True})


def _offsets(on_device: Tensor | None, on_host: Tensor | None, group: Any) -> Tensor | None:
    """One rank reads the offsets on the device, and several on the host."""
    if on_device is None and on_host is not None:
        raise InvalidInput("cu_seqlens_cpu needs cu_seqlens")
    return on_device if on_host is None or group is None else on_host


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    max_seqlen: int | None = None,
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """For q and k `[B, T, Hk, K]`, v `[B, T, Hv, V]`, and g and beta `[B, T, Hv]`.

    It returns `o`, and the final state `[N, Hv, K, V]` in fp32 or None.
    """
    if others or cp_context is not None:
        _refuse_others({"cp_context": cp_context, **others})
    g, beta = wide(g), wide(beta)
    if use_gate_in_kernel:
        if A_log is None:
            raise InvalidInput("use_gate_in_kernel needs A_log")
        g = -A_log.float().exp() * F.softplus(g if dt_bias is None else g + dt_bias)
    elif A_log is not None or dt_bias is not None:
        raise InvalidInput("A_log and dt_bias need use_gate_in_kernel")
    if use_beta_sigmoid_in_kernel:
        beta = 2 * beta.sigmoid() if allow_neg_eigval else beta.sigmoid()
    elif allow_neg_eigval:
        raise InvalidInput("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if state_v_first and initial_state is not None:
        initial_state = initial_state.transpose(-1, -2)
    o, state = ops.gdn(
        *autocast(q, k, v),
        g,
        beta,
        wide(initial_state),
        _offsets(cu_seqlens, cu_seqlens_cpu, group),
        cu_seqlens_padded,
        seqlens,
        max_seqlen,
        scale=scale,
        l2norm=bool(use_qk_l2norm_in_kernel),
        group=name_of(group),
        partition=partition,
    )
    if not output_final_state:
        return o, None
    return o, state.transpose(-1, -2).contiguous() if state_v_first else state


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    *,
    cu_seqlens_padded: Tensor | None = None,
    seqlens: Tensor | None = None,
    group: Any = None,
    partition: str = "zigzag",
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """For x `[B, T, C]` and weight `[C, W]`. It returns `y`, and the final state or None.

    A state `[N, C, W]` holds the last W inputs of each sequence, oldest first.
    """
    if others or cp_context is not None:
        _refuse_others({"cp_context": cp_context, **others})
    (x,) = autocast(x)
    weight = wide(weight)
    if initial_state is not None or output_final_state:
        # Our states hold one input less than the width, so the window gets a tap of 0.
        weight = F.pad(weight, (1, 0))
    if initial_state is not None:  # That tap would still pass on a NaN in the oldest input.
        oldest, later = initial_state[..., :1].to(x.dtype), initial_state[..., 1:].to(x.dtype)
        initial_state = torch.cat([oldest.nan_to_num(), later], dim=-1)
    y, state = ops.conv1d(
        x,
        weight,
        wide(bias),
        initial_state,
        _offsets(cu_seqlens, cu_seqlens_cpu, group),
        cu_seqlens_padded,
        seqlens,
        activation="silu" if activation == "swish" else activation or "none",
        with_xt=bool(output_final_state),
        group=name_of(group),
        partition=partition,
    )
    return y if residual is None else y + residual, state if output_final_state else None
