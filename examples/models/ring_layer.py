"""A plain PyTorch layer with ring attention, checked packed, padded and sharded under gloo.

python examples/models/ring_layer.py            # passes
python examples/models/ring_layer.py --broken   # takes rotary positions from the rank's rows
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

import seamcheck

WIDTH, HEADS = 64, 4


class PassOn(torch.autograd.Function):
    """Sends a tensor `step` ranks along the ring. Its gradient travels the other way."""

    @staticmethod
    def forward(ctx, tensor, group, step):
        ctx.group, ctx.step = group, step
        to, source = ((group.rank() + way * step) % group.size() for way in (1, -1))
        received = tensor.new_empty(tensor.shape)
        send = dist.P2POp(dist.isend, tensor.contiguous(), group=group, group_peer=to)
        receive = dist.P2POp(dist.irecv, received, group=group, group_peer=source)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        return received

    @staticmethod
    def backward(ctx, gradient):
        return PassOn.apply(gradient, ctx.group, -ctx.step), None, None


class Rotary(nn.Module):
    def __init__(self, is_broken):
        super().__init__()
        self.is_broken = is_broken

    def forward(self, x, positions):
        if self.is_broken:
            positions = torch.arange(len(x), device=x.device)
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * 1e4 ** -(torch.arange(half, device=x.device) / half)
        turned = torch.complex(*x.float().chunk(2, dim=-1)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=-1).to(x.dtype)


class RingAttention(nn.Module):
    def __init__(self, is_broken):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.rotary = Rotary(is_broken)

    def forward(self, x, documents, positions, group):
        q, k, v = self.qkv(x).view(len(x), 3, HEADS, -1).unbind(1)
        q, k = self.rotary(q, positions), self.rotary(k, positions)
        block, labels = torch.stack([k, v]).float(), torch.stack([documents, positions])
        parts, lses = [], []
        for step in range(group.size()):
            if step > 0:
                block, labels = PassOn.apply(block, group, 1), PassOn.apply(labels, group, 1)
            visible = (documents[:, None] == labels[0]) & (positions[:, None] >= labels[1])
            scores = torch.einsum("ihd,jhd->hij", q.float(), block[0]) * q.shape[-1] ** -0.5
            scores = scores.masked_fill(~visible, -1e30)
            parts.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), block[1]))
            lses.append(scores.logsumexp(-1).T)
        merged = (torch.stack(lses).softmax(0)[..., None] * torch.stack(parts)).sum(0)
        return self.out(merged.flatten(1).to(x.dtype))


class Layer(nn.Module):
    def __init__(self, is_broken=False):
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(WIDTH), RingAttention(is_broken)
        self.mlp = nn.Sequential(
            nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, documents, positions, group):
        x = x + self.attention(self.norm(x), documents, positions, group)
        return x + self.mlp(x)


def forward(layer, x, sequences, positions, is_real, group):
    """All that Seamcheck needs to know: how to call the layer."""
    return layer(x, torch.where(is_real, sequences, -1), positions, group)


if __name__ == "__main__":
    torch.manual_seed(0)
    layer = Layer(is_broken="--broken" in sys.argv).bfloat16()
    result = seamcheck.check_model(layer, forward, width=WIDTH, partitions=["zigzag", "contiguous"])
    print(result)
    sys.exit(result.exit_code)
