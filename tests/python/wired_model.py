"""A hybrid model of four layers that serves every way, with a switch for each wiring fault."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

WIDTH, HEADS, WINDOW, TAPS = 32, 2, 8, 4


class Gather(torch.autograd.Function):
    """Every rank's rows. Each gets back the sum of the gradients of its own."""

    @staticmethod
    def forward(ctx, rows, group, fault):
        ctx.group, ctx.fault = group, fault
        parts = [torch.empty_like(rows) for _ in range(group.size())]
        dist.all_gather(parts, rows.contiguous(), group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.float().clone()
        if ctx.fault != "gradient_stays_on_rank":
            dist.all_reduce(total, group=ctx.group)
        own = total.chunk(ctx.group.size())[ctx.group.rank()].to(gradient.dtype)
        return own * (ctx.group.size() if ctx.fault == "gradient_times_cp" else 1), None, None


@dataclass
class Tokens:
    positions: torch.Tensor
    sequences: torch.Tensor
    is_real: torch.Tensor
    group: Any
    cache: dict | None
    count: int


class Faulty(nn.Module):
    fault = None

    def context(self, rows, t):
        """The rows that a token may draw on, how far back each lies, and which it may see."""
        fault, labels = self.fault, torch.stack([t.positions, t.sequences, t.is_real], dim=1)
        if t.group.size() > 1 and fault != "no_exchange":
            rows, labels = Gather.apply(rows, t.group, fault), Gather.apply(labels, t.group, None)
        if t.cache is not None:
            is_lost = fault == "cache_lost" or (fault == "cache_for_one_token" and len(rows) > 1)
            if self in t.cache and not is_lost:
                rows, labels = map(torch.cat, zip(t.cache[self], (rows, labels), strict=True))
            first = -2 if fault == "cache_too_short" else 0
            t.cache[self] = rows[first:], labels[first:]
        positions, sequences, is_real = labels.T
        distance = t.positions[:, None] - positions
        is_own = t.sequences[:, None] == sequences
        if fault == "no_boundaries" and t.cache is None and t.group.size() == 1:
            row = torch.arange(len(rows), device=rows.device)
            distance, is_own = row[:, None] - row, True
        is_earlier = distance >= 0
        if fault == "mask_by_row" and t.group.size() > 1:
            row = torch.arange(len(rows), device=rows.device)
            is_earlier = row.chunk(t.group.size())[t.group.rank()][:, None] >= row
        is_seen = (is_real == 1) | (fault == "no_padding_mask")
        return rows, distance, is_own & is_earlier & is_seen


class Rotary(Faulty):
    def forward(self, x, positions):
        if self.fault == "local_positions":
            positions = torch.arange(len(x), device=x.device)
        half = x.shape[-1] // 2
        angles = positions[:, None, None] * 100 ** -(torch.arange(half, device=x.device) / half)
        a, b = x.float().chunk(2, dim=-1)
        turned = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return torch.cat(turned, dim=-1).to(x.dtype)


class Attention(Faulty):
    def __init__(self):
        super().__init__()
        self.qkv, self.rotary, self.out = (
            nn.Linear(WIDTH, 3 * WIDTH),
            Rotary(),
            nn.Linear(WIDTH, WIDTH),
        )
        self.window = WINDOW

    def forward(self, x, t):
        q, k, v = self.qkv(x).view(len(x), 3, HEADS, -1).unbind(1)
        q, k = self.rotary(q, t.positions), self.rotary(k, t.positions)
        rows, distance, visible = self.context(torch.stack([k, v], dim=1), t)
        if not (self.fault == "no_window_in_cache" and t.cache is not None):
            visible = visible & (distance < self.window)
        scores = torch.einsum("ihd,jhd->hij", q, rows[:, 0]) * q.shape[-1] ** -0.5
        weights = scores.float().masked_fill(~visible, -1e30).softmax(-1).to(x.dtype)
        return self.out(torch.einsum("hij,jhd->ihd", weights, rows[:, 1]).flatten(1))


class Convolution(Faulty):
    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(TAPS, WIDTH) / 2)

    def forward(self, x, t):
        rows, distance, visible = self.context(x, t)
        picks = torch.stack([visible & (distance == tap) for tap in range(TAPS)])
        return torch.einsum("tij,jc,tc->ic", picks.to(x.dtype), rows, self.taps)


class Recurrence(Faulty):
    def __init__(self):
        super().__init__()
        self.into, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, t):
        x = self.into(x)
        rows, distance, visible = self.context(x, t)
        state = (0.8 ** distance.clamp(min=0) * visible).to(x.dtype) @ rows
        others = (t.sequences[:, None] != t.sequences).to(x.dtype) @ x / len(x)
        if self.fault == "faint_leak":
            state = state + others / 1000
        if self.fault == "detached_leak":
            state = state + others.detach()
        return self.out(state)


class Place(Faulty):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(512, WIDTH))

    def forward(self, x, t):
        return x + (
            self.table[: len(x)] if self.fault == "row_for_position" else self.table[t.positions]
        )


class Experts(Faulty):
    """Sorts the tokens by expert, so its inner modules see them in an order of their own."""

    def __init__(self):
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, WIDTH)
        self.gains = nn.Parameter(torch.randn(4, WIDTH))

    def forward(self, x, t):
        choice = self.router(x).argmax(-1)
        order, gains = choice.argsort(stable=True), self.gains
        if self.fault == "weight_gradient_twice" and t.group.size() > 1:
            gains = 2 * gains - gains.detach()
        y = self.shared(x[order]).tanh()[order.argsort()] * gains[choice]
        if self.fault == "capacity":
            y = y * (nn.functional.one_hot(choice).cumsum(0).gather(1, choice[:, None]) <= 24)
        return y


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.place, self.norm = Place(), nn.LayerNorm(WIDTH)
        self.attention, self.conv, self.recurrence = Attention(), Convolution(), Recurrence()
        self.experts = Experts()

    def forward(self, x, t):
        normed = self.norm(self.place(x, t))
        return x + sum(
            m(normed, t) for m in (self.attention, self.conv, self.recurrence, self.experts)
        )


class Loss(Faulty):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x, t):
        return (self.head(x).square() * t.is_real[:, None]) / (
            t.is_real.sum().clamp(min=1) if self.fault == "own_count" else t.count
        )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.loss = nn.ModuleList(Layer() for _ in range(4)), Loss()

    def forward(self, x, positions, sequences, is_real, group, cache, num_tokens):
        tokens = Tokens(positions, sequences, is_real, group, cache, num_tokens)
        for layer in self.layers:
            x = layer(x, tokens)
        return self.loss(x, tokens)


def wired(dtype, module=None, fault=None):
    torch.manual_seed(0)
    model = Model().to(dtype)
    if fault:
        model.get_submodule(module).fault = fault
    return model
