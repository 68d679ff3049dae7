"""Files whose axes were saved in another order: refused, or failed, with the cause and the cure."""

import numpy as np
import pytest
from dumps import assert_refused

import seamcheck


def attention(batch, tokens, heads, key_heads, **attributes):
    """A sound bshd dump, as a `base`."""
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=(batch, tokens, h, 8)) for h in (heads, key_heads, key_heads))
    results = seamcheck.reference.attention(q, k, v, causal=True)
    attributes.update(seamcheck_format=1, op="attention", format="bshd", dtype="fp64", causal=1)
    arrays = {"inputs/q": q, "inputs/k": k, "inputs/v": v}
    return lambda: (attributes, arrays | {f"outputs/{n}": results[n] for n in ("o", "lse")})


def heads_first(array):
    return array.swapaxes(1, 2)


def assert_explained(result, words):
    code, text = result
    assert code == 1 and "the outputs are right if" in text and words in " ".join(text.split()), (
        text
    )


def test_heads_first_tensors(check):
    assert_refused(check(each=lambda array: array.swapaxes(0, 1)), "heads-first")
    assert_refused(
        check({"format": "bshd"}, each=lambda array: array.swapaxes(0, 1)[None]), "heads-first"
    )


@pytest.mark.parametrize("sizes", [(2, 9, 4, 4), (1, 4, 4, 4), (1, 3, 8, 8), (2, 3, 8, 2)], ids=str)
def test_heads_first_tensors_whose_shapes_are_valid(check, sizes):
    assert check(base=attention(*sizes))[0] == 0
    assert_explained(check(base=attention(*sizes), each=heads_first), "heads-first; transpose")


def test_heads_first_shards(check):
    attributes, whole = attention(1, 8, 4, 4, cp=2)()
    rows = [[0, 1, 6, 7], [2, 3, 4, 5]]
    shards = {f"rank{r}/{name}": whole[name][:, rows[r]] for name in whole for r in (0, 1)}
    assert check(base=lambda: (attributes, shards))[0] == 0
    assert_explained(check(base=lambda: (attributes, shards), each=heads_first), "heads-first")


def test_only_the_lse_is_heads_first(check):
    base = attention(2, 4, 4, 2)
    lse = heads_first(base()[1]["outputs/lse"])
    assert_explained(check(arrays={"outputs/lse": lse}, base=base), "those that fail are heads")


def test_heads_first_with_more_heads_than_tokens_under_thd(check):
    def pack(key_heads):
        base = attention(1, 3, 8, key_heads)
        changes = {"format": "thd"}, {"cu_seqlens": [0, 3]}
        return check(*changes, base=base, each=lambda array: heads_first(array)[0])

    assert_explained(pack(8), "heads-first")
    assert_refused(pack(2), "would fit if the tensors are heads-first")


def test_sbhd_declared_as_bshd(check):
    result = check(base=attention(2, 9, 4, 2), each=lambda array: array.swapaxes(0, 1))
    assert_explained(result, "sbhd, not bshd; correct the attribute format")


def test_column_major_tensors(check):
    assert_refused(check(each=np.transpose), "column-major", "permute")
    result = check(arrays={"outputs/lse": None}, base=attention(2, 9, 4, 4), each=np.transpose)
    assert_explained(result, "column-major")


def test_a_real_fault_is_not_blamed_on_the_axes(check):
    base = attention(4, 4, 4, 4)
    o = base()[1]["outputs/o"].copy()
    o[1, 2, 3, 4] += 1
    code, text = check(arrays={"outputs/o": o}, base=base)
    assert code == 1 and "are right if" not in text
