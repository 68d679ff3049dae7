"""seamcheck.kernels on a GPU. scripts/accept runs this file from the tarball."""

import concurrent.futures

import pytest
import torch
from kernel_adapters import judge_on_two_ranks
from kernel_samples import (
    LENGTHS,
    MODELS,
    NAMES,
    VIEWS,
    both_passes,
    call_of,
    check_hybrid,
    check_ops_of,
    model_of,
    offsets_of,
)

from seamcheck import kernels

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU")


def assert_close(results, expected):
    """Some gradients are summed in any order, and so may differ by a rounding."""
    for result, value in zip(results, expected, strict=True):
        assert (result.double() - value.double()).abs().max() <= 2**-6 * value.abs().max()


def test_the_judge_passes_every_op_on_one_rank_and_over_nccl():
    judge_on_two_ranks("cuda", step=4)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    check_ops_of(name, "cuda")


@pytest.mark.parametrize("name", NAMES)
def test_nothing_waits_for_the_card(name):
    call, tensors = call_of(name, "cuda")
    offsets = offsets_of(LENGTHS, "cuda").long()
    both_passes(call, tensors, offsets)  # Loading a kernel may wait.
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    both_passes(call, tensors, offsets)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("name", NAMES)
def test_a_graph_is_replayed_on_another_pack(name):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        call, tensors = call_of(name, "cuda")
        offsets = offsets_of(LENGTHS, "cuda")
        both_passes(call, tensors, offsets)
    with torch.cuda.graph(graph, stream=stream):
        results = both_passes(call, tensors, offsets)
    offsets.copy_(offsets_of([5, 0, 100, 9]))
    _, others = call_of(name, "cuda", seed=1)
    for tensor, other in zip(tensors, others, strict=True):
        tensor.detach().copy_(other)
    graph.replay()
    assert_close(results, both_passes(call, others, offsets))


@pytest.mark.parametrize("name", NAMES)
def test_both_passes_follow_the_current_stream(name):
    call, tensors = call_of(name, "cuda")
    offsets = offsets_of(LENGTHS, "cuda")
    expected = both_passes(call, tensors, offsets)
    late = [torch.zeros_like(tensor) for tensor in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # A kernel on another stream would read the zeros.
        for copy, tensor in zip(late, tensors, strict=True):
            copy.copy_(tensor.detach()).requires_grad_()
        results = both_passes(call, late, offsets)
    torch.cuda.synchronize()
    assert_close(results, expected)


@pytest.mark.parametrize("block_size", [1, 4])
def test_the_rows_after_the_last_block_are_zero(block_size):
    k = torch.randn(256, 128, dtype=torch.bfloat16, device="cuda")
    weight, offsets = torch.zeros(128, device="cuda"), offsets_of([7, 0, 90], "cuda")
    blocks = 7 // block_size + 90 // block_size
    for _ in range(2):  # The second result gets the memory of the first.
        result = kernels.qsa_compress(k, weight, offsets, block_size=block_size)
        assert result[:blocks].any(dim=1).all() and not result[blocks:].any()
        assert len(result) == 256 // block_size
        result.fill_(1)
        del result


def test_pinned_offsets_may_be_reused_right_after_the_call():
    x, offsets = torch.arange(8, device="cuda"), offsets_of([3, 5]).pin_memory()
    expected = kernels.roll(x, offsets.cuda())
    kernels.roll(x, offsets)  # Planning may wait.
    torch.cuda._sleep(100_000_000)
    result = kernels.roll(x, offsets)
    offsets[1] = 6
    assert torch.equal(result, expected)


def test_a_new_thread_needs_no_context_of_its_own():
    q = torch.randn(1, 256, 2, 128, dtype=torch.bfloat16, device="cuda")
    expected = kernels.flash_attn_func(q, q, q)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(kernels.flash_attn_func, q, q, q).result(), expected)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", NAMES)
def test_any_view_and_offsets_on_the_host_give_the_same(name, view):
    call, tensors = call_of(name, "cuda")
    views = [VIEWS[view](tensor.detach()).requires_grad_() for tensor in tensors]
    results = both_passes(call, views, offsets_of(LENGTHS))
    assert_close(results, both_passes(call, tensors, offsets_of(LENGTHS, "cuda")))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_gradients_repeat_bit_for_bit_under_deterministic_algorithms(is_sparse):
    torch.manual_seed(0)
    q, k, v = (torch.randn(4096, h, 256, device="cuda").bfloat16() for h in (12, 1, 1))
    offsets = offsets_of([3000, 1096], "cuda")
    blocks = kernels.qsa_select(q[:, :4, :128], k[:, 0, :128], offsets, topk=64)

    def call(q, k, v, offsets):
        if is_sparse:
            return kernels.qsa_attention(q, k, v, blocks, offsets)[:1]
        return [kernels.flash_attn_varlen_func(q, k, v, offsets, offsets, 3000, 3000, causal=True)]

    tensors = [tensor.requires_grad_() for tensor in (q, k, v)]
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (both_passes(call, tensors, offsets) for _ in range(4))
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["flash_attn_varlen_func", "chunk_gated_delta_rule"])
def test_inductor_compiles_it_whole_under_autocast(name):
    call, tensors = call_of(name, "cuda", torch.float32)
    offsets = offsets_of(LENGTHS, "cuda")
    with torch.autocast("cuda", torch.bfloat16):
        results = both_passes(torch.compile(call, fullgraph=True), tensors, offsets)
        assert_close(results, both_passes(call, tensors, offsets))


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_patched_model_gives_a_pack_what_its_sequences_get_alone(model_type, by):
    model = model_of(model_type)
    ids = torch.randint(2, 64, (1, sum(LENGTHS)))

    def logits_and_gradient(logits):
        (gradient,) = torch.autograd.grad(logits.float().sin().sum(), embeddings)
        return logits.detach().float().cpu(), gradient.cpu()

    embeddings = model.cuda().get_input_embeddings().weight
    alone = [model(each, use_cache=False).logits for each in ids.cuda().split(LENGTHS, 1)]
    expected = logits_and_gradient(torch.cat(alone, 1))
    kernels.patch(model)
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    marks = {"position_ids": positions, "cu_seq_lens_q": offsets_of(LENGTHS)}[by]
    with torch.autocast("cuda", torch.bfloat16):
        packed = model(ids.cuda(), **{by: marks.cuda()}).logits
    for result, value in zip(logits_and_gradient(packed), expected, strict=True):
        assert (result - value).norm() <= 0.08 * value.norm()  # A leak gives 0.3 or more.


def test_the_model_check_passes_only_the_patched_hybrid():
    check_hybrid("qwen3_5_text", "cuda")


def test_supports_says_why_fp32_is_not_served():
    q = torch.zeros(1, 8, 2, 64, device="cuda")
    assert kernels.supports("flash_attn_func", *[q.bfloat16()] * 3)
    assert "fp32" in kernels.supports("flash_attn_func", q, q, q).reason
