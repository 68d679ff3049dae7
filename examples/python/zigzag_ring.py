"""Ring attention over a pack, in plain PyTorch: keys travel round the ranks, and each rank merges
the partial results. The mask comes from positions, so zigzag and the other partitions are alike."""

import torch
import torch.distributed as dist

import seamcheck


class PassOn(torch.autograd.Function):
    """Sends a tensor `step` ranks along the ring. Its gradient travels the other way."""

    @staticmethod
    def forward(ctx, tensor, group, step):
        ctx.group, ctx.step = group, step
        ranks, own = dist.get_process_group_ranks(group), dist.get_rank(group)
        received = tensor.new_empty(tensor.shape)
        transfers = [
            dist.P2POp(dist.isend, tensor.contiguous(), ranks[(own + step) % len(ranks)], group),
            dist.P2POp(dist.irecv, received, ranks[(own - step) % len(ranks)], group),
        ]
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        return received

    @staticmethod
    def backward(ctx, gradient):
        return PassOn.apply(gradient, ctx.group, -ctx.step), None, None


@seamcheck.implements(
    "attention",
    formats="thd",
    partitions=["zigzag", "contiguous", "striped"],
    device="cuda" if torch.cuda.is_available() else "cpu",
    where=lambda case: sum(case.layout.padded) > 0,
)
def ring(q, k, v, sequences, positions, is_real, causal, scale, group):
    real = is_real[:, None, None]
    queries = torch.where(real, q, 0).float()
    travelling = torch.where(real, torch.cat([k, v], dim=-1), 0).float()
    labels = torch.stack([torch.where(is_real, sequences, -1), positions])
    outputs, lses = [], []
    for step in range(group.size()):
        if step > 0:
            travelling, labels = PassOn.apply(travelling, group, 1), PassOn.apply(labels, group, 1)
        per_head = travelling.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
        keys, values = per_head.split([k.shape[-1], v.shape[-1]], dim=-1)
        visible = (sequences[:, None] == labels[0]) & is_real[:, None]
        if causal:
            visible &= positions[:, None] >= labels[1]
        # A finite mask keeps rows that see no key at this step free of NaN, with weight 0.
        scores = torch.where(visible, scale * torch.einsum("ihd,jhd->hij", queries, keys), -1e30)
        outputs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), values))
        lses.append(scores.logsumexp(-1).T)
    weights = torch.stack(lses).softmax(0)[..., None]
    o = torch.where(real, (weights * torch.stack(outputs)).sum(0), 0)
    return o.to(q.dtype), torch.stack(lses).logsumexp(0)
