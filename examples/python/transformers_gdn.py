"""The PyTorch fallbacks for the gated delta rule and its convolution in transformers."""

import inspect

from transformers.models.qwen4_exp import modeling_qwen4_exp as model

import seamcheck

# Without their wrappers, which would hand over to compiled kernels where those are installed.
chunked = inspect.unwrap(model.torch_chunk_gated_delta_rule)
convolve = inspect.unwrap(model.causal_conv1d_fn)


@seamcheck.implements(
    "gdn",
    where=lambda case: sum(case.layout.padded) > 0,
    conventions=seamcheck.Conventions(padding_as_tokens=True),
)
def batched(q, k, v, g, beta, h0, l2norm, offsets=None):
    group = v.shape[2] // k.shape[2]
    return chunked(
        q.repeat_interleave(group, dim=2),
        k.repeat_interleave(group, dim=2),
        v,
        g=g,
        beta=beta,
        initial_state=h0,
        output_final_state=True,
        use_qk_l2norm_in_kernel=bool(l2norm),
        cu_seqlens=offsets,
    )


# This one fails: the fallback accepts cu_seqlens and ignores it.
@seamcheck.implements(
    "gdn",
    where=lambda case: sum(case.layout.padded) > 0,
    conventions=seamcheck.Conventions(batch_axis=True, padding_as_tokens=True),
)
def packed(q, k, v, g, beta, cu_seqlens, l2norm):
    return batched(q, k, v, g, beta, None, l2norm, cu_seqlens)[0]


@seamcheck.implements(
    "conv1d",
    where=lambda case: sum(case.layout.padded) > 0,
    conventions=seamcheck.Conventions(tokens_last=True, padding_as_tokens=True),
)
def convolution(x, weight, bias, activation):
    return convolve(x, weight, bias, None if activation == "none" else activation)
