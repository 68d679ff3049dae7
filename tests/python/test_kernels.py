"""seamcheck.kernels on CPU tensors."""

import pytest
import torch
import torch.nn.functional as F
from kernel_adapters import judge_on_two_ranks
from kernel_samples import (
    LENGTHS,
    NAMES,
    TOKENS,
    VIEWS,
    both_passes,
    call_of,
    check_ops_of,
    offsets_of,
)
from torch.utils.checkpoint import checkpoint

from seamcheck import InvalidInput, Unsupported, kernels
from seamcheck.kernels import _launch

OFFSETS = offsets_of(LENGTHS)
Q = torch.randn(2, 8, 2, 16, generator=torch.Generator().manual_seed(0))
G = -Q[..., 0].abs()
X, WEIGHT = Q.flatten(2), Q[0].reshape(32, 8)[:, :4]
CU = offsets_of([3, 5])


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_the_judge_passes_every_op_on_one_rank_and_on_two():
    judge_on_two_ranks("cpu", step=1)


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name):
    check_ops_of(name, "cpu")


@pytest.mark.parametrize("name", NAMES)
def test_a_compiled_graph_is_whole_and_serves_other_packs(name):
    call, tensors = call_of(name)
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for offsets in (OFFSETS, offsets_of([5, 0, 100, 9])):
        assert_same(both_passes(compiled, tensors, offsets), both_passes(call, tensors, offsets))


@pytest.mark.parametrize("name", NAMES)
def test_checkpointing_changes_nothing(name):
    call, tensors = call_of(name)
    again = both_passes(lambda *x: checkpoint(call, *x, use_reentrant=False), tensors, OFFSETS)
    assert_same(again, both_passes(call, tensors, OFFSETS))


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"roll", "partition"}))
def test_autocast_narrows_the_data_and_nothing_else(name):
    call, narrow = call_of(name)
    widened = [tensor.detach().float().requires_grad_() for tensor in narrow]
    with torch.autocast("cpu", torch.bfloat16):
        outputs = list(call(*widened, OFFSETS))
    assert_same(outputs, list(call(*narrow, OFFSETS)))


@pytest.mark.parametrize("name", NAMES)
def test_any_view_and_int64_offsets_give_the_same(name):
    call, tensors = call_of(name)
    expected = both_passes(call, tensors, OFFSETS)
    for view in VIEWS.values():
        views = [view(tensor.detach()).requires_grad_() for tensor in tensors]
        assert_same(both_passes(call, views, OFFSETS.long()), expected)


@pytest.fixture
def launches(monkeypatch):
    made = []

    def make(*key):
        made.append((key[1], _launch.Launch(*key)))
        return made[-1][1]

    monkeypatch.setattr(_launch, "_launch_for", make)
    return made


def test_slices_of_a_fused_projection_are_not_copied(launches):
    kernels.flash_attn_func(*torch.randn(2, 3, 4, 8, 16).transpose(2, 3).unbind(1))
    assert [launch._copies for _, launch in launches] == [[]]


def test_a_plan_is_made_once_for_all_packs_of_a_size():
    call, tensors = call_of("flash_attn_varlen_func")
    call(*tensors, OFFSETS)
    misses = _launch._launch_for.cache_info().misses
    call(*tensors, offsets_of([1, 2, 3, TOKENS - 6]))
    assert _launch._launch_for.cache_info().misses == misses


@pytest.mark.parametrize("switch", ["none", "argument", "torch"])
def test_the_backward_pass_is_planned_as_deterministic_when_asked(switch, monkeypatch):
    requests, dumps = [], _launch.json.dumps
    monkeypatch.setattr(
        _launch.json, "dumps", lambda request: requests.append(request) or dumps(request)
    )
    _launch._launch_for.cache_clear()
    q = Q.clone().requires_grad_()
    torch.use_deterministic_algorithms(switch == "torch")
    try:
        kernels.flash_attn_func(q, q, q, deterministic=switch == "argument").sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert requests[-1]["backward"] and requests[-1]["deterministic"] == (switch != "none")


def test_flash_linear_attentions_other_conventions():
    a_log, bias, state = Q[0, 0, :, 0], Q[0, 1, :, 0], torch.randn(2, 2, 16, 16)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    o, last = kernels.chunk_gated_delta_rule(
        *(Q, Q, Q, G, G, None, state.mT),
        use_gate_in_kernel=True,
        A_log=a_log,
        dt_bias=bias,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=True,
        state_v_first=True,
        **options,
    )
    gates = -a_log.exp() * F.softplus(G + bias), 2 * G.sigmoid()
    assert_same(
        (o, last.mT), kernels.chunk_gated_delta_rule(Q, Q, Q, *gates, None, state, **options)
    )


def test_a_convolution_goes_on_from_its_state():
    whole, last = kernels.causal_conv1d(X, WEIGHT, None, X, None, True, "swish")
    first, state = kernels.causal_conv1d(X[:, :6], WEIGHT, None, X[:, :6], None, True, "swish")
    second, state = kernels.causal_conv1d(X[:, 6:], WEIGHT, None, X[:, 6:], state, True, "swish")
    plain = F.silu(F.conv1d(F.pad(X.mT, (3, 0)), WEIGHT[:, None], groups=32)).mT + X
    torch.testing.assert_close([whole, torch.cat([first, second], 1)], [plain, plain])
    assert_same([last, state], [X[:, -4:].mT] * 2)


def test_a_batch_without_tokens_gives_empty_outputs_and_gradients():
    q = Q[:, :0].clone().requires_grad_()
    o = kernels.flash_attn_func(q, q, q)
    assert o.shape == torch.autograd.grad(o.sum(), q)[0].shape == q.shape


def test_a_batch_of_none_gives_empty_outputs_and_no_gradient_to_weights():
    x, weight = X[:0].clone().requires_grad_(), WEIGHT.clone().requires_grad_()
    y, state = kernels.causal_conv1d(x, weight, output_final_state=True)
    assert (y.shape, state.shape) == (x.shape, (0, 32, 4))
    assert_same(torch.autograd.grad(y.sum(), (x, weight)), (x, torch.zeros_like(weight)))
    q = Q[0, :0]
    assert kernels.flash_attn_varlen_func(q, q, q, CU[:1], CU[:1], 0, 0).shape == q.shape


@pytest.mark.parametrize("stale", [torch.nan, torch.inf])
def test_the_oldest_input_in_a_convolutions_state_is_never_used(stale):
    state = X[:, :4].mT.clone()
    expected = kernels.causal_conv1d(X, WEIGHT, initial_state=state)[0]
    state[..., 0] = stale
    assert_same(kernels.causal_conv1d(X, WEIGHT, initial_state=state)[0], expected)


def test_a_gradient_of_zero_needs_no_memory():
    q = Q.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(kernels.flash_attn_func(q, q, q).sgn().sum(), q)
    assert_same(gradient, torch.zeros_like(q))


def test_offsets_and_lengths_that_do_not_fit_are_named():
    with pytest.raises(InvalidInput, match="offsets"):
        kernels.roll(Q[0], torch.tensor([0, 2**32 + 3, 8]))
    with pytest.raises(InvalidInput, match="length of 5, but max_seqlen allows 0 to 4"):
        kernels.flash_attn_varlen_func(*PACKED[:5], 4, 4)


def test_roll_takes_labels_and_masks():
    assert kernels.roll(torch.arange(8), CU, fill=-100).tolist() == [1, 2, -100, 4, 5, 6, 7, -100]
    assert kernels.roll(torch.ones(1, 2, dtype=torch.bool)).tolist() == [[True, False]]


PACKED = (Q[0], Q[0], Q[0], CU, CU, 5, 5)
LEARNED = torch.tensor(0.3, requires_grad=True)
REFUSALS = [
    ("flash_attn_func", (Q, Q, Q, 0.1), {}, Unsupported, "dropout_p"),
    ("flash_attn_func", (Q, Q, Q), {"alibi_slopes": G}, Unsupported, "alibi_slopes"),
    ("flash_attn_varlen_func", PACKED, {"block_table": CU}, Unsupported, "block_table"),
    ("flash_attn_varlen_func", PACKED, {"seqused_k": CU}, TypeError, "seqused_k"),
    ("chunk_gated_delta_rule", (Q, Q, Q, G, G), {"head_first": True}, Unsupported, "head_first"),
    ("chunk_gated_delta_rule", (Q, Q, Q, G, G), {"cp_context": 1}, Unsupported, "cp_context"),
    ("chunk_gated_delta_rule", (Q, Q, Q, G, G), {"A_log": G}, InvalidInput, "use_gate_in_kernel"),
    ("chunk_gated_delta_rule", (Q, Q, Q, G, G), {"cu_seqlens": CU}, InvalidInput, "batch size"),
    ("chunk_gated_delta_rule", (Q, Q, Q, G, G), {"cu_seqlens_cpu": CU}, InvalidInput, "needs cu_"),
    ("causal_conv1d", (X, WEIGHT), {"cu_seqlens_cpu": CU}, InvalidInput, "needs cu_seqlens"),
    ("roll", (torch.zeros(1, 16), CU), {}, InvalidInput, "batch axis"),
    ("causal_conv1d", (X, WEIGHT), {"seq_idx": CU}, Unsupported, "seq_idx"),
    ("causal_conv1d", (X, WEIGHT), {"activation": "gelu"}, InvalidInput, "activation"),
    ("causal_conv1d", (X, WEIGHT[:5]), {}, InvalidInput, "weight has the shape"),
    ("flash_attn_func", (Q.double(),) * 3, {}, Unsupported, "fp64"),
    ("flash_attn_func", (Q, Q.half(), Q), {}, InvalidInput, "k is fp16"),
    ("flash_attn_func", (Q, Q, Q[:, :7]), {}, InvalidInput, "v has the shape"),
    ("flash_attn_func", (Q, Q[:1], Q[:1]), {}, InvalidInput, "k has the shape"),
    ("flash_attn_func", (Q[0], Q[0], Q[0]), {}, InvalidInput, "batch, tokens"),
    ("flash_attn_func", (Q, Q, Q), {"seqlens": CU}, InvalidInput, "seqlens has 3 entries"),
    ("flash_attn_func", (Q, Q, Q), {"partition": "zig"}, InvalidInput, "zigzag"),
    ("roll", (Q[0], CU.float()), {}, InvalidInput, "cu_seqlens must be int32"),
    ("roll", (Q[0], CU[:1]), {}, InvalidInput, "sequences"),
    ("roll", (Q[0], CU), {"seqlens": CU}, InvalidInput, "seqlens cannot go with"),
    ("roll", (Q.short(),), {}, InvalidInput, "int16"),
    ("qsa_select", (Q, Q[0, 0]), {"topk": -1}, InvalidInput, "topk"),
    ("rope", (Q, torch.ones(8, requires_grad=True)), {}, Unsupported, "gradient for inv_freq"),
    ("flash_attn_func", (Q, Q, Q, 0, LEARNED), {}, Unsupported, "gradient for scale"),
    ("chunk_gated_delta_rule", (Q, Q, Q, G, G, LEARNED), {}, Unsupported, "gradient for scale"),
    ("roll", (Q,), {"fill": LEARNED}, Unsupported, "gradient for fill"),
]


@pytest.mark.parametrize(("name", "arguments", "keywords", "error", "words"), REFUSALS)
def test_a_refusal_names_its_cause_and_can_be_asked_for(name, arguments, keywords, error, words):
    with pytest.raises(error, match=words) as raised:
        getattr(kernels, name)(*arguments, **keywords)
    answer = kernels.supports(name, *arguments, **keywords)
    assert not answer and answer.reason == str(raised.value)


def test_supports_runs_nothing():
    falling = (*PACKED[:3], CU.flip(0), CU.flip(0), 5, 5)
    assert kernels.supports(kernels.flash_attn_varlen_func, *falling)
    with pytest.raises(InvalidInput, match="offsets"):
        kernels.flash_attn_varlen_func(*falling)


def test_forward_mode_is_refused_and_not_taken_for_zero():
    with pytest.raises(Unsupported, match="forward-mode"):
        torch.func.jvp(lambda q: kernels.flash_attn_func(q, q, q), (Q,), (Q,))
    with torch.autograd.forward_ad.dual_level():
        kernels.roll(X)
        with pytest.raises(Unsupported, match="forward-mode"):
            kernels.roll(torch.autograd.forward_ad.make_dual(X, X))


def test_a_key_range_without_limits_hides_nothing():
    q, limits = torch.randn(1, 5, 2, 8), torch.iinfo(torch.int64)
    for first in (0, limits.min + 3):
        ranges = torch.tensor([first, limits.max]).expand(1, 5, 2)
        result = kernels.flash_attn_func(q, q, q, key_range=ranges)
        torch.testing.assert_close(result, kernels.flash_attn_func(q, q, q))


def test_gradients_that_we_lack_are_refused_and_not_dropped():
    q = Q.clone().requires_grad_()
    o, lse, _ = kernels.flash_attn_func(q, q, q, return_attn_probs=True)
    assert not lse.requires_grad
    with pytest.raises(Unsupported, match="attention_backward has no gradients"):
        torch.autograd.grad(o.sum(), q, create_graph=True)[0].sum().backward()


def test_a_build_without_cuda_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels._library, "prefix", lambda: tmp_path)
    with pytest.raises(Unsupported, match="built without its CUDA kernels.*nvcc"):
        kernels._library.library_for.__wrapped__("cuda")
