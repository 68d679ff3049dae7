"""flash-linear-attention's chunked gated delta rule. It needs a GPU."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

import seamcheck


@seamcheck.implements(
    "gdn",
    dtypes=["bf16", "fp16"],
    device="cuda",
    gradients=TRITON_ABOVE_3_7_1 or not IS_NVIDIA_HOPPER,  # Else its backward pass refuses.
    conventions=seamcheck.Conventions(batch_axis=True, padding_as_tokens=True),
)
def fla_gdn(q, k, v, g, beta, h0, cu_seqlens, scale, l2norm):
    return chunk_gated_delta_rule(
        q,
        k,
        v,
        g=g,
        beta=beta,
        scale=scale,
        initial_state=h0,
        output_final_state=True,
        use_qk_l2norm_in_kernel=bool(l2norm),
        cu_seqlens=cu_seqlens.long(),
    )
