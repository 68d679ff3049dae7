"""yunchang's TORCH_MATH attention gives an lse of 0, so its ring weighs the shards wrongly."""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from yunchang.kernels import AttnType
from yunchang.ring import ring_flash_attn_func


def attend(rank, folder, errors):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    qkv = torch.randn(3, 1, 16, 1, 8)
    whole = scaled_dot_product_attention(*qkv.transpose(2, 3), is_causal=True).transpose(1, 2)
    shards, expected = qkv.chunk(2, dim=2)[rank], whole.chunk(2, dim=1)[rank]
    options = {"causal": True, "group": dist.group.WORLD, "attn_type": AttnType.TORCH_MATH}
    got = ring_flash_attn_func(*shards, **options)
    errors[rank] = (got - expected).norm() / expected.norm()


errors = torch.zeros(2).share_memory_()
with tempfile.TemporaryDirectory() as folder:
    torch.multiprocessing.start_processes(attend, (folder, errors), 2, start_method="fork")
print(f"rank 0 is off by {errors[0]:.0%}, and rank 1 by {errors[1]:.0%}")
sys.exit(bool(errors.max() > 1e-4))
