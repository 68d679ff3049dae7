"""PyTorch's cuDNN attention reads an output gradient with the strides of an earlier call's."""

import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

torch.manual_seed(0)


def dq(backend, q, k, v, do):
    with sdpa_kernel(backend):
        o = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    return torch.autograd.grad(o, q, do)[0].float()


def errors(length, order):
    q, k, v, do = torch.randn(4, 1, 2, length, 64, dtype=torch.bfloat16, device="cuda")
    q.requires_grad_()
    # The same values, as they come back through `o.transpose(1, 2).reshape(...)`.
    layouts = {"dense": do, "transposed": do.transpose(1, 2).contiguous().transpose(1, 2)}
    expected = dq(SDPBackend.MATH, q, k, v, do)
    found = {name: dq(SDPBackend.CUDNN_ATTENTION, q, k, v, layouts[name]) for name in order}
    return {name: float((x - expected).norm() / expected.norm()) for name, x in found.items()}


# Each length has a graph of its own, so the first call of each is a fresh start.
results = [errors(128, ["dense", "transposed"]), errors(256, ["transposed", "dense"])]
print(f"torch {torch.__version__}; relative error of dq, in the order of the calls:", *results)
sys.exit(not all(error < 0.02 for result in results for error in result.values()))
