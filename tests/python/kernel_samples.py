"""Small calls of each function of seamcheck.kernels, and small models to patch."""

import torch
import torch.nn.functional as F

import seamcheck
from seamcheck import kernels

LENGTHS = [37, 1, 70, 20]
TOKENS = sum(LENGTHS)
NAMES = list(kernels.FUNCTIONS)
VIEWS = {
    "every other channel": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned rows": lambda x: F.pad(x, (1, 2))[..., 1:-2],
    "part of a flat buffer": lambda x: F.pad(x.flatten(), (1, 0))[1:].view(x.shape),
}


def offsets_of(lengths, device="cpu"):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)


def call_of(name, device="cpu", dtype=torch.bfloat16, seed=0):
    """A function from floating tensors and offsets to a list of outputs, and those tensors."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    t, wide = TOKENS, {"dtype": torch.float32}
    qkv = [draw(t, 4, 64), draw(t, 2, 64), draw(t, 2, 64)]
    indexer = [draw(t, 2, 64), draw(t, 64), draw(64, **wide), draw(64, **wide)]
    gates = [-draw(1, t, 4, **wide).abs(), draw(1, t, 4, **wide).sigmoid()]
    state = draw(len(LENGTHS), 4, 64, 64, **wide)
    function = kernels.FUNCTIONS[name]
    calls = {
        "flash_attn_func": (
            lambda q, k, v, _: [function(q, k, v, causal=True)],
            [tensor.unflatten(0, (2, -1)) for tensor in qkv],
        ),
        "flash_attn_varlen_func": (
            lambda q, k, v, cu: [function(q, k, v, cu, cu, t, t, causal=True)],
            qkv,
        ),
        "chunk_gated_delta_rule": (
            lambda q, k, v, g, beta, h0, cu: function(
                q, k, v, g, beta, None, h0, True, True, cu_seqlens=cu
            ),
            [qkv[1][None], qkv[2][None], qkv[0][None], *gates, state],
        ),
        "causal_conv1d": (
            lambda x, w, b, cu: function(x, w, b, activation="silu", cu_seqlens=cu)[:1],
            [draw(1, t, 24), draw(24, 4, **wide), draw(24, **wide)],
        ),
        "qsa_compress": (lambda k, w, cu: [function(k, w, cu)], indexer[1:3]),
        "qsa_select": (
            lambda q, k, cu: [function(q, k, cu, topk=3).sort().values],
            [indexer[0], draw(t // 4, 64)],
        ),
        "qsa_attention": (
            lambda q, k, v, cu: function(
                q, k, v, kernels.qsa_select(q.detach(), k.detach()[:, 0], cu, topk=3), cu
            )[:1],
            qkv,
        ),
        "qsa": (lambda *tensors: function(*tensors, topk=3)[1:2], qkv + indexer),
        "roll": (lambda x, cu: [function(x, cu, shift=2, fill=-1)], qkv[:1]),
        "partition": (lambda x, cu: [function(x, cu)], qkv[:1]),
        "rope": (lambda x, cu: [function(x, frequencies, cu)], qkv[:1]),
    }
    frequencies = draw(16, **wide)
    call, tensors = calls[name]
    return call, [tensor.detach().requires_grad_() for tensor in tensors]


def both_passes(call, tensors, offsets):
    """The outputs, and then the gradients that there are."""
    outputs = list(call(*tensors, offsets))
    attached = [output for output in outputs if output.requires_grad]
    seeds = [output.detach().cos() for output in attached]
    found = torch.autograd.grad(attached, tensors, seeds, allow_unused=True) if attached else []
    return [output.detach() for output in outputs] + [each for each in found if each is not None]


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "seamcheck":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def check_ops_of(name, device):
    """Puts every op that both passes call through torch.library.opcheck."""
    with Recorder() as recorder:
        both_passes(*call_of(name, device), offsets_of(LENGTHS, device))
    assert recorder.calls
    for op, args in recorder.calls:
        differentiable = ("q", "k", "v", "x", "g", "beta", "h0", "weight", "bias")
        has_gradients = "backward" not in op.name() and "compress" not in op.name()
        has_gradients = has_gradients and "select" not in op.name()
        args = [
            value.detach().requires_grad_(has_gradients and spec.name in differentiable)
            if isinstance(value, torch.Tensor)
            else value
            for spec, value in zip(op._schema.arguments, args, strict=False)
        ]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Every token goes to every expert, so that no rounding changes a route.
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_SPARSE = {
    "indexer_n_heads": 12,  # With few heads, many blocks tie at a score of 0.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
}
HYBRIDS = ["qwen3_5_text", "qwen4_exp_text"]
MODELS = {
    "qwen3_next": _HYBRID | _EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen4_exp_text": _HYBRID | _EXPERTS | _SPARSE,
    "llama": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def check_hybrid(model_type, device):
    """The model check fails it when packed, and passes it packed and sharded once it is patched."""
    model = model_of(model_type).to(device, torch.float32 if device == "cpu" else torch.bfloat16)
    before = seamcheck.check_model(model, ways="packed", lens=LENGTHS)
    assert before.ways["packed"].status == "fail", str(before)
    kernels.patch(model)
    after = seamcheck.check_model(model, ways="packed,padded,sharded", lens=LENGTHS, cp=2)
    assert [way.status for way in after.ways.values()] == ["pass"] * 3, str(after)
    return before, after


def model_of(model_type, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **_COMMON | MODELS.get(model_type, {}) | changes)
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager"} if model_type == "gemma2" else {}
    model = AutoModelForCausalLM.from_config(config, **eager)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # So that a state lasts for many tokens.
            parameter.detach().sub_(5)
    return model
