"""Patched models on two ranks against one. test_kernels_patch.py runs this as a job."""

import copy

import torch
import torch.distributed as dist
from kernel_samples import model_of, offsets_of

from seamcheck import kernels

LONG = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "phi3": {
        "head_dim": 8,
        "rope_parameters": SCALED | LONG,
        "max_position_embeddings": 128,
        "original_max_position_embeddings": 32,
    },
    "llama": {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
        "max_position_embeddings": 16,
    },
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
}


def total(tensor):
    tensor = tensor.detach().clone()
    dist.all_reduce(tensor)
    return tensor


def check(model_type, length, rows):
    """Only one rank has the last position. Of two tokens, only one rank has a label."""
    model = model_of(model_type, **MODELS[model_type])
    ids = torch.randint(2, 64, (1, rows))
    unpatched = copy.deepcopy(model)
    expected = unpatched(ids[:, :length], labels=ids[:, :length], use_cache=False)
    expected.loss.backward()

    kernels.patch(model)
    offsets, padded, group = offsets_of([length]), offsets_of([rows]), dist.group.WORLD
    place = {"cu_seqlens": offsets, "cu_seqlens_padded": padded, "group": group}
    pack = {"cu_seq_lens_q": offsets, "cu_seq_lens_q_padded": padded, "group": group}
    own = kernels.partition(torch.arange(rows), **place)
    found = model(ids[:, own], labels=ids[:, own], **pack)
    found.loss.backward()
    is_real = own < length
    torch.testing.assert_close(found.logits[:, is_real], expected.logits[:, own[is_real]])
    torch.testing.assert_close(total(found.loss), expected.loss)
    gradients = [each.get_input_embeddings().weight.grad for each in (model, unpatched)]
    torch.testing.assert_close(total(gradients[0]), gradients[1])

    shifted = kernels.roll(ids[0, own], fill=-100, **place)[None]
    loss, *_ = model(
        ids[:, own],
        position_ids=(own * is_real)[None],
        labels=shifted,
        shift_labels=shifted,
        num_items_in_batch=2 * (length - 1),
        return_dict=False,
        **pack,
    )
    torch.testing.assert_close(2 * total(loss), expected.loss)
    copy.deepcopy(model)  # No group has been left in it.


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in MODELS:
        check(name, 39, 40)
        check(name, 2, 4)
    dist.destroy_process_group()
