"""Trains a small hybrid on packed text with our kernels, beside transformers' own code.

Three runs see the same paragraphs in the same order. The patched model gets each step's paragraphs
packed in one row. The unpatched one gets them one at a time, once from the same initial weights and
once from another seed. The exit code is 1 unless the kernels matter less than the seed does.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import Qwen4ExpForCausalLM, Qwen4ExpTextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5Attention

from seamcheck import kernels


class DenseAttention(Qwen3_5Attention):
    """Qwen4 has no dense layer, so this is its predecessor's, without the indexer's mask."""

    def forward(self, hidden_states, position_embeddings, attention_mask=None, **keywords):
        return super().forward(hidden_states, position_embeddings, None, **keywords)


def hybrid(width, seed):
    """A GDN layer, a dense one and a QSA layer, whose queries see 8 blocks of 4 bytes."""
    config = Qwen4ExpTextConfig(
        vocab_size=256,
        hidden_size=width,
        num_hidden_layers=3,
        layer_types=["linear_attention", "full_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=width // 2,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=width // 2,
        linear_value_head_dim=width // 2,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=width // 2,
        indexer_budget=32,
        indexer_compress_ratio=4,
        num_experts=1,
        num_experts_per_tok=1,
        moe_intermediate_size=width,
        shared_expert_intermediate_size=width,
        hc_count=2,
        hc_lowrank=8,
        use_cache=False,
    )
    torch.manual_seed(seed)
    model = Qwen4ExpForCausalLM(config)
    dense = DenseAttention(config, layer_idx=1)
    dense.load_state_dict(model.model.layers[1].self_attn.state_dict(), strict=False)
    model.model.layers[1].self_attn = dense
    return model


def steps_of_text(steps, tokens):
    """Paragraphs of Python's language reference, which comes with the interpreter, as bytes."""
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    paragraphs = sorted(text.encode()[:256] for text in found if len(text) >= 48)
    random.Random(0).shuffle(paragraphs)
    stream = itertools.cycle(paragraphs)
    for _ in range(steps):
        step = []
        while sum(map(len, step)) < tokens:
            step.append(torch.tensor(list(next(stream))))
        yield step


def packed_loss(model, paragraphs, device):
    offsets = torch.tensor([0, *map(len, paragraphs)]).cumsum(0).int().to(device)
    ids = torch.cat(paragraphs).to(device)
    positions = torch.cat([torch.arange(len(text)) for text in paragraphs]).to(device)
    logits = model(input_ids=ids[None], position_ids=positions[None], cu_seq_lens_q=offsets).logits
    return F.cross_entropy(logits[0].float(), kernels.roll(ids, offsets, fill=-100))


def unpacked_loss(model, paragraphs, device):
    logits = [model(input_ids=ids[None].to(device)).logits[0, :-1] for ids in paragraphs]
    targets = torch.cat([ids[1:] for ids in paragraphs]).to(device)
    return F.cross_entropy(torch.cat(logits).float(), targets)


def select_on_the_host(indexer):
    """transformers' indexer waits for its device at every query, so a CPU runs it much faster."""
    select = torch.no_grad()(indexer.cpu().forward)

    def forward(hidden, rotations, mask, cache):
        on_host = hidden.float().cpu(), [each.float().cpu() for each in rotations], mask.cpu()
        return select(*on_host, cache).to(mask.device)

    indexer.forward = forward


def train(options, seed, patched):
    torch.set_num_threads(1)  # The model is small, and the three runs go side by side.
    # cuDNN would plan anew for the length of each paragraph, which takes longer than the step.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = options.device
    model = hybrid(options.width, seed).to(device)
    if patched:
        kernels.patch(model)
    else:
        select_on_the_host(model.model.layers[2].self_attn.indexer)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.2 / options.width)
    losses = []
    for paragraphs in steps_of_text(options.steps, options.tokens):
        with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
            loss = (packed_loss if patched else unpacked_loss)(model, paragraphs, device)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def plot(runs, gaps, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    styles = dict(zip(runs, ("C0-", "k:", "C1-"), strict=True))
    for name, losses in runs.items():
        above.plot(losses, styles[name], label=name, linewidth=1)
    for name, gap in gaps.items():
        below.semilogy(gap, styles[name], linewidth=1)
    above.set(ylabel="Loss, nats a byte")
    above.legend()
    below.set(xlabel="Step", ylabel="Distance from the unpatched loss")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=384, help="the least bytes in a step")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--plot", metavar="FILE", help="an image to write; needs matplotlib")
    options = parser.parse_args()

    names = ["patched, packed", "unpatched", "unpatched, another seed"]
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(train, [options] * 3, [0, 0, 1], [True, False, False])
        runs = dict(zip(names, results, strict=True))
    for name, losses in runs.items():
        last = statistics.fmean(losses[-20:])
        print(f"{name}: the loss goes from {losses[0]:.4f} to {last:.4f}")
    gaps = {
        name: [abs(a - b) for a, b in zip(losses, runs["unpatched"], strict=True)]
        for name, losses in runs.items()
        if name != "unpatched"
    }
    by_kernels, by_seed = map(statistics.fmean, gaps.values())
    print(f"mean distance from the unpatched loss: {by_kernels:.2g} patched, {by_seed:.2g} by seed")
    if options.plot:
        plot(runs, gaps, options.plot)
    return 0 if by_kernels < by_seed else 1


if __name__ == "__main__":
    sys.exit(main())
