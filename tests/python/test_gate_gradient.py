"""The limit of `dg` allows for a rounding that flash-linear-attention has."""

import torch

import seamcheck


@seamcheck.implements("gdn", conventions=seamcheck.Conventions(heads_first=True))
def rounds_beta_k(q, k, v, g, beta, do, scale):
    """Exact, but `dg` takes each erasure away with a rounded beta k, and adds it unrounded."""
    q, keys, v, g, beta = (x[0, 0].double() for x in (q, k, v, g, beta))
    state, outputs, writes = keys.new_zeros(keys.shape[1], v.shape[1]), [], []
    for t, gate in enumerate(g.requires_grad_()):
        state = state * gate.exp()
        writes.append(beta[t] * (v[t] - keys[t] @ state))
        state = state + keys[t].outer(writes[t])
        outputs.append(scale * q[t] @ state)
    o = torch.stack(outputs)
    dg, *dwrites = torch.autograd.grad(o, [g, *writes], do[0, 0].double())

    sums, beta_k = g.cumsum(0), beta[:, None] * keys
    decays = (sums[:, None] - sums).tril(-1).exp().tril(-1)
    overlaps = (beta_k.to(k.dtype) - beta_k) @ keys.T
    chunks = torch.arange(len(g)) // 64
    left = (torch.stack(dwrites) @ torch.stack(writes).T) * decays * overlaps
    left = (left * (chunks[:, None] == chunks)).sum(0)
    dg = dg + torch.cat([part.flip(0).cumsum(0).flip(0) for part in left.split(64)])
    return {"o": o[None, None].to(k.dtype), "dg": dg[None, None].float()}


def test_erasures_after_a_reset_need_not_cancel_exactly():
    cases = [
        f"gdn format=bshd lens=300 hv=1 grad=1 data=reset k={width} dtype={dtype}"
        for width in (16, 128)
        for dtype in ("bf16", "fp16")
    ]
    result = seamcheck.run(rounds_beta_k, cases=cases)
    assert result.ok, result
    assert all(0.02 < each.details["ratios"]["dg"] < 0.7 for each in result.verdicts), result
