"""A captured call's arguments are read, or the dump is refused by their names."""

import functools
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex
from torch.nn.attention import varlen

import seamcheck

sdpa = F.scaled_dot_product_attention
OFFSETS = torch.tensor([0, 5, 12], dtype=torch.int32)


@pytest.fixture
def judge(tmp_path):
    """Captures one call, with its backward pass. Gives the status, or the reason for a refusal."""
    folders = (tmp_path / str(number) for number in itertools.count())
    torch.manual_seed(0)

    def judge(function, op, *args, capture=(), **kwargs):
        folder = next(folders)
        returned = seamcheck.capture(function, op, folder, **dict(capture))(*args, **kwargs)
        first = returned[0] if isinstance(returned, tuple) else returned
        if getattr(first, "requires_grad", False):
            first.backward(torch.randn_like(first))
        [verdict] = seamcheck.check(folder).verdicts
        return verdict.reason if verdict.status == "refused" else verdict.status

    return judge


def randn(*shape, count=3):
    return [torch.randn(shape, requires_grad=True) for _ in range(count)]


def attend(q, k, v, visible=None, scale=None):
    """On [T, H, D]."""
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return sdpa(q, k, v, attn_mask=visible, scale=scale).transpose(0, 1)


def together(offsets):
    sequence = torch.bucketize(torch.arange(offsets[-1]), offsets, right=True)
    return sequence[:, None] == sequence


def test_packed_seq_params_tell_the_boundaries(judge):
    def right(q, k, v, packed_seq_params):
        return attend(q, k, v, together(packed_seq_params.cu_seqlens_q))

    fields = dict(qkv_format="thd", cu_seqlens_q=OFFSETS, cu_seqlens_kv=OFFSETS, max_seqlen_q=7)
    call = "attention", *randn(12, 2, 8)
    params = SimpleNamespace(**fields, cp_group=None)
    assert judge(right, *call, params) == "pass"
    assert judge(lambda q, k, v, params: attend(q, k, v), *call, params) == "fail"
    assert "`stride`" in judge(right, *call, SimpleNamespace(**fields, stride=2))


def test_an_unknown_argument_is_refused_unless_it_is_off_harmless_or_excused(judge):
    def kernel(q, k, v, **more):
        return attend(q[0], k[0], v[0])[None]

    call = kernel, "attention", *randn(1, 5, 2, 8)
    unknown = dict(
        mask_mod=len,
        alibi_slopes=torch.ones(2),
        cache=object(),
        stride=2,
        shape=[1],
        rank_=np.ones(1),
    )
    reason = judge(*call, **unknown)
    assert all(f"`{name}`" in reason for name in unknown), reason
    assert judge(*call, **unknown, capture={"names": dict.fromkeys(unknown)}) == "pass"
    assert judge(*call, mask_mod=None, softcap=0.0, deterministic=True, num_splits=4) == "pass"
    assert "`cap`" in judge(lambda q, k, v, cap=30.0: kernel(q, k, v), *call[1:])
    assert "`cap`" in judge(functools.partial(lambda cap, *a: kernel(*a), 30.0), *call[1:])


def convolve(x, weight, bias=None, seq_idx=None, activation=None):
    """As causal_conv1d_fn, on [B, C, S]."""
    y, width = 0, weight.shape[1]
    for back in range(width):
        tap = F.pad(x, (back, 0))[..., : x.shape[-1]] * weight[:, width - 1 - back, None]
        if seq_idx is not None:
            tap = tap * (F.pad(seq_idx, (back, 0))[:, None, : x.shape[-1]] == seq_idx[:, None])
        y = y + tap
    return F.silu(y) if activation else y


TOKENS_LAST = {"conventions": seamcheck.Conventions(tokens_last=True)}


def test_seq_idx_tells_the_boundaries(judge):
    call = "conv1d", *randn(2, 4, 6, count=1), *randn(4, 3, count=1)
    ids = torch.tensor([[0, 0, 1, 1, 1, 2], [0, 0, 0, 0, 1, 1]])
    assert judge(convolve, *call, seq_idx=ids, activation="swish", capture=TOKENS_LAST) == "pass"
    blind = lambda x, weight, seq_idx: convolve(x, weight)  # noqa: E731
    assert judge(blind, *call, seq_idx=ids, capture=TOKENS_LAST) == "fail"
    assert "`seq_idx`" in judge(convolve, *call, seq_idx=ids % 2, capture=TOKENS_LAST)


def test_the_arguments_of_a_decode_function_are_not_taken_by_position(judge):
    x, weight = torch.randn(1, 4, 6), torch.randn(4, 3)

    def update(hidden_states, conv_state, weight):
        return convolve(hidden_states, weight)

    call = "conv1d", x, torch.randn(1, 4, 3), weight
    assert "`conv_state`" in judge(update, *call, capture=TOKENS_LAST)
    assert "argument 1, argument 2" in judge(lambda *a: update(*a), *call, capture=TOKENS_LAST)
    named = {**TOKENS_LAST, "names": {1: None, 2: "weight"}}
    assert judge(lambda *a: update(*a), *call, capture=named) == "pass"


def test_seqused_k_makes_padding_of_the_other_keys(judge):
    used = torch.tensor([3, 6], dtype=torch.int32)
    seen = together(OFFSETS) & ~torch.isin(torch.arange(12), torch.tensor([3, 4, 11]))
    for visible, status in [(seen, "pass"), (together(OFFSETS), "fail")]:

        def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k):
            return attend(q, k, v, visible)  # noqa: B023

        assert judge(packed, "attention", *randn(12, 2, 8), OFFSETS, OFFSETS, used) == status

    def batched(q, k, v, seqused_k):
        return torch.stack([attend(q[b], k[b, :n], v[b, :n]) for b, n in enumerate(seqused_k)])

    assert judge(batched, "attention", *randn(2, 7, 2, 8), used) == "pass"


def test_sliding_window_counts_the_query(judge):
    def windowed(q, k, v, causal, sliding_window, more=0):
        back = torch.arange(9)[:, None] - torch.arange(9)
        return attend(q[0], k[0], v[0], (back >= 0) & (back < sliding_window + more))[None]

    call, names = (windowed, "attention", *randn(1, 9, 2, 8)), {"names": {"more": None}}
    assert judge(*call, True, 3) == "pass"
    assert judge(*call, True, 3, more=1, capture=names) == "fail"
    assert "`sliding_window`" in judge(*call, False, 3)


def test_indices_and_the_flags_of_flash_linear_attention(judge):
    def reference(op, *tensors, **values):
        return seamcheck.reference.evaluate(op, *tensors, **values)

    def sparse(q, k, v, indices):
        return reference("qsa_attention", q, k, v, indices)["o"].astype("f4")

    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 2, 8), "f4") / 3
    assert judge(sparse, "qsa_attention", q, k, v, np.array([[[-1]] * 3 + [[0]] * 6])) == "pass"

    def gdn(q, k, v, g, beta, initial_state, state_v_first, use_beta_sigmoid_in_kernel):
        results = reference(
            "gdn", q, k, v, g, 1 / (1 + np.exp(-beta)), initial_state.swapaxes(2, 3)
        )
        return results["o"].astype("f4"), results["ht"].swapaxes(2, 3).astype("f4")

    state = k[:, :8].transpose(0, 2, 1, 3)
    assert judge(gdn, "gdn", q, k, v, -abs(q[..., 0]), v[..., 0], state, True, True) == "pass"


def test_sdpa_by_position_with_unequal_lengths_and_under_autocast(judge):
    q, k, v = randn(1, 2, 9, 8)
    assert judge(sdpa, "attention", q, k, v, None, 0.0, True) == "pass"
    assert "`dropout_p`" in judge(sdpa, "attention", q, k, v, None, 0.5)
    assert judge(sdpa, "attention", q[:, :, :4], k, v, is_causal=True) == "pass"
    with torch.autocast("cpu", torch.bfloat16):
        assert judge(sdpa, "attention", q, k, v.bfloat16(), is_causal=True) == "pass"
        conv = lambda x, weight: F.conv1d(F.pad(x, (2, 0)), weight, groups=64)  # noqa: E731
        call = "conv1d", *randn(2, 64, 50, count=1), *randn(64, 1, 3, count=1)
        assert judge(conv, *call, capture=TOKENS_LAST) == "pass"

    def wrapped(query, key, value, is_causal):
        return sdpa(query, key, value, is_causal=is_causal)

    heads_first = {"conventions": seamcheck.Conventions(heads_first=True)}
    call = wrapped, "attention", q[:, :, :4], k, v, True
    assert "align=" in judge(*call, capture=heads_first)
    assert judge(*call, capture={**heads_first, "align": "top_left"}) == "pass"


def test_an_autograd_function_names_its_arguments_in_forward(judge):
    class Roll(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor, shifts):
            return F.pad(tensor[:, 2:], (0, 0, 0, 2))

        @staticmethod
        def backward(ctx, dy):
            return F.pad(dy[:, :-2], (0, 0, 2, 0)), None

    assert judge(Roll.apply, "roll", *randn(1, 5, 2, count=1), -2) == "pass"


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(judge):
    call = flex.flex_attention, "attention", *torch.randn(3, 1, 2, 9, 8)
    assert judge(*call, return_aux=flex.AuxRequest(lse=True)) == "pass"
    assert "`score_mod`" in judge(*call, lambda score, *_: score)


def test_varlen_attn(judge, monkeypatch):
    def kernel(q, k, v, offsets, *_):  # PyTorch's is for a GPU alone.
        visible = together(offsets).tril()
        scores = torch.einsum("ihd,jhd->hij", q, k).masked_fill(~visible, -torch.inf) / 8**0.5
        return attend(q, k, v, visible), scores.logsumexp(-1), None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", kernel)
    call = varlen.varlen_attn, "attention", *randn(12, 2, 8), OFFSETS, OFFSETS, 7, 7
    assert judge(*call, window_size=(-1, 0), return_aux=varlen.AuxRequest(lse=True)) == "pass"
    assert judge(*call) == "fail"


def test_a_modules_state_is_read(judge):
    class Attention(torch.nn.Module):
        def __init__(self, **state):
            super().__init__()
            self.is_causal, self.scaling, self.dropout = True, 0.7, torch.nn.Dropout(0.5)
            vars(self).update(state)

        def forward(self, q, k, v):
            return attend(q[0], k[0], v[0], torch.ones(5, 5).tril() > 0, 0.7)[None]

    call = "attention", *randn(1, 5, 2, 8)
    assert judge(Attention().eval().forward, *call) == "pass"
    assert judge(Attention(is_causal=False).eval(), *call) == "fail"
    assert "`dropout`" in judge(Attention().forward, *call)
    assert "`logit_softcap`" in judge(Attention(logit_softcap=30).eval().forward, *call)


def test_a_modules_weights_are_judged_with_the_gradients_of_one_call(tmp_path):
    class Convolution(torch.nn.Conv1d):
        def forward(self, x):
            return super().forward(F.pad(x, (2, 0)))

    torch.manual_seed(0)
    layer = Convolution(4, 4, 3, groups=4)
    weight, x = layer.weight, torch.randn(2, 4, 9)
    layer(layer(x)).square().sum().backward()
    plain, weight.grad = weight.grad, None
    layer.forward = seamcheck.capture(layer.forward, "conv1d", tmp_path, call=1, **TOKENS_LAST)
    layer(layer(x)).square().sum().backward()
    assert layer.weight is weight and torch.equal(weight.grad, plain)
    result = seamcheck.check(tmp_path)
    assert result and result.verdicts[0].details["ratios"].keys() == {"y", "dx", "dweight", "dbias"}


class DotProductAttention(torch.nn.Module):
    """Has the state and the parameters of Transformer Engine's, which needs a GPU."""

    def __init__(self, **state):
        super().__init__()
        self.qkv_format, self.attn_mask_type, self.window_size = "sbhd", "causal", (-1, 0)
        self.attention_dropout, self.softmax_type, self.softmax_offset = 0.0, "vanilla", None
        self.cp_group, self.bottom_right_diagonal, self.return_max_logit = None, None, False
        self.unfused_attention = SimpleNamespace(softmax_scale=0.6)
        vars(self).update(state)

    def forward(
        self, query_layer, key_layer, value_layer, attention_mask=None, qkv_format=None,
        cu_seqlens_q=None, cu_seqlens_kv=None, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None,
        max_seqlen_q=None, max_seqlen_kv=None, attn_mask_type=None, window_size=None,
        bottom_right_diagonal=None, checkpoint_core_attention=False,
        core_attention_bias_type="no_bias", core_attention_bias=None, alibi_slopes=None,
        fast_zero_fill=True, inference_params=None, pad_between_seqs=None, fp8_output=False,
        num_splits=1, qkv_interleave_dim=-3,
    ):  # fmt: skip
        kind = attn_mask_type or self.attn_mask_type
        q, k, v = query_layer, key_layer, value_layer
        visible = torch.ones(len(q), len(k), dtype=torch.bool)
        if "causal" in kind:
            visible = visible.tril(len(k) - len(q) if "bottom_right" in kind else 0)
        if (qkv_format or self.qkv_format) == "thd":
            return attend(q, k, v, visible & together(cu_seqlens_q), 0.6).flatten(-2)
        lengths = cu_seqlens_kv.diff() if "padding" in kind else [len(k)] * q.shape[1]
        rows = [
            attend(q[:, b], k[:, b], v[:, b], visible & (torch.arange(len(k)) < length), 0.6)
            * (torch.arange(len(q)) < length)[:, None, None]
            for b, length in enumerate(lengths)
        ]
        return torch.stack(rows, 1).flatten(-2)


def test_transformer_engine(judge):
    layer, (q, k, v) = DotProductAttention(), randn(7, 2, 2, 8)
    offsets = dict(cu_seqlens_q=OFFSETS, cu_seqlens_kv=OFFSETS)
    assert judge(layer, "attention", q, k, v, torch.ones(1, 1, 7, 7) > 0) == "pass"
    for kind in ("causal", "causal_bottom_right", "no_mask"):
        assert judge(layer.forward, "attention", q[:3], k, v, attn_mask_type=kind) == "pass"
    assert judge(layer, "attention", q, k, v, attn_mask_type="padding", **offsets) == "pass"
    packed = dict(qkv_format="thd", attn_mask_type="padding_causal", **offsets)
    assert judge(layer, "attention", *randn(12, 2, 8), **packed) == "pass"
    assert judge(DotProductAttention(window_size=(2, 0)), "attention", q, k, v) == "fail"
    sinks = DotProductAttention(softmax_type="learnable")
    assert "`softmax_type`" in judge(sinks, "attention", q, k, v)


def test_a_chunk_size_may_be_a_mask_in_attention(judge):
    def chunked(q, k, v, cu_seqlens, chunk_size):
        return attend(q, k, v, together(cu_seqlens))

    assert "`chunk_size`" in judge(chunked, "attention", *randn(12, 2, 8), OFFSETS, 4)


def test_a_window_may_be_a_numpy_integer(judge):
    def local(q, k, v, cu_seqlens, causal, sliding_window):
        back = torch.arange(12)[:, None] - torch.arange(12)
        return attend(q, k, v, together(cu_seqlens) & (back >= 0) & (back < sliding_window))

    assert judge(local, "attention", *randn(12, 2, 8), OFFSETS, True, np.int64(3)) == "pass"


def test_a_returned_tensor_is_judged_or_refused_by_its_name(judge):
    def roll(x):
        return {"y": F.pad(x[:, 1:], (0, 0, 0, 1)), "out": x}

    call = roll, "roll", torch.randn(2, 9, 3)
    assert "`out`" in judge(*call)
    assert judge(*call, capture={"names": {"out": None}}) == "pass"
    assert judge(*call, capture={"names": {"out": "y", "y": None}}) == "fail"


def test_an_input_that_is_changed_in_place_gives_no_false_failure(judge):
    def roll(x):
        return x.copy_(F.pad(x[:, 1:], (0, 0, 0, 1)))

    [x] = randn(2, 9, 3, count=1)
    assert "changes x in place" in judge(roll, "roll", x * 1)
    assert judge(lambda x: roll(x.clone()), "roll", x) == "pass"
    assert judge(roll, "roll", x * 1, capture={"gradients": False}) == "pass"


def test_a_call_whose_arguments_cannot_be_read_leaves_a_refusal(judge):
    with pytest.warns(UserWarning, match="division by zero"):
        reason = judge(lambda x: x, "roll", torch.randn(2, 9), capture={"values": lambda x: 1 / 0})
    assert "could not record it: division by zero" in reason
