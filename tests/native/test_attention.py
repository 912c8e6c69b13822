"""Attention and its gradients against torch's flash attention."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.operators import executable, run_operator
from tests.support import assert_near

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def heads(batch, count, length, features):
    """Laid out as a model leaves them after splitting one projection."""
    return torch.randn(batch, length, 2, count, features)[:, :, 1].transpose(1, 2)


def native(dout, q, k, v, mask, is_causal, scale):
    """Returns out, logsumexp, dq, dk and dv."""
    out, dq, dk, dv = (heads(*each.shape).fill_(torch.nan) for each in (dout, q, k, v))
    logsumexp = heads(*q.shape[:3], 1).fill_(torch.nan)[..., 0]
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    assert run_operator("attention", [q, k, v, mask], [out, logsumexp], [is_causal], [scale])
    assert run_operator("attention_backward", [dout, q, k, v, mask, out, logsumexp], [dq, dk, dv], [is_causal], [scale])
    return out, logsumexp, dq, dk, dv


def by_definition(dout, q, k, v, mask, is_causal, scale, dtype):
    q, k, v = (each.to(dtype, copy=True).requires_grad_() for each in (q, k, v))
    group = q.shape[1] // k.shape[1]
    scores = q @ k.repeat_interleave(group, 1).mT * scale + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    out = scores.softmax(-1) @ v.repeat_interleave(group, 1)
    return out.detach(), scores.logsumexp(-1).detach(), *torch.autograd.grad(out, (q, k, v), dout.to(dtype))


def by_flash(dout, q, k, v, mask, is_causal, scale, dtype):
    dout, q, k, v = (each.to(dtype) for each in (dout, q, k, v))
    options = {"attn_mask": None if mask is None else mask.to(dtype), "scale": scale}
    out, logsumexp = FORWARD(q, k, v, 0.0, is_causal, **options)
    return out, logsumexp, *BACKWARD(dout, q, k, v, out, logsumexp, 0.0, is_causal, **options)


def joined(tensors):
    return torch.cat([each.flatten() for each in tensors])


def check_each(reference, *arguments):
    results = functools.cache(lambda dtype: reference(*arguments, dtype))
    for index, ours in enumerate(native(*arguments)):
        assert_near(ours, lambda dtype, index=index: results(dtype)[index])


LENGTHS = st.sampled_from([1, 2, 7, 8, 15, 16, 17, 33, 64, 65, 100, 129, 200])
FEATURES = st.sampled_from([1, 5, 12, 16, 33, 64, 80])


@given(
    counts=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 3)),
    sizes=st.tuples(LENGTHS, LENGTHS, FEATURES, FEATURES),
    masking=st.sampled_from([None, "keys", "queries", "pairs", "transposed"]),
    is_causal=st.booleans(),
)
def test_any_sizes_and_masks(isa, counts, sizes, masking, is_causal):
    torch.manual_seed(0)
    batch, key_heads, group = counts
    queries, keys, features, values = sizes
    q, dout = (heads(batch, key_heads * group, queries, each) for each in (features, values))
    k, v = (heads(batch, key_heads, keys, each) for each in (features, values))
    masks = {
        "keys": torch.randn(batch, 1, 1, keys),
        "queries": torch.randn(queries, 1),
        "pairs": torch.randn(key_heads * group, queries, keys),
        "transposed": torch.randn(keys, queries).T,
    }
    arguments = (dout, q, k, v, masks.get(masking), is_causal, features**-0.5)
    # They are compared as one, since with a single key some gradients are nothing but rounding.
    assert_near(joined(native(*arguments)), lambda dtype: joined(by_definition(*arguments, dtype)))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_rows_and_blocks_that_are_wholly_masked(isa, is_causal, hidden):
    torch.manual_seed(0)
    dout, q, k, v = (heads(2, 2, 150, 16) for _ in range(4))
    mask = torch.zeros(2, 1, 150, 150)
    mask[0, :, :, :140] = hidden
    mask[1, :, 3::20] = hidden
    check_each(by_flash, dout, q, k, v, mask, is_causal, 0.25)


def test_a_long_sequence_with_sharp_scores():
    torch.manual_seed(0)
    dout, q, k, v = (heads(1, 1, 8192, 8) for _ in range(4))
    check_each(by_flash, dout, q, k, v, None, True, 3.0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_key_that_is_not_finite_spoils_only_the_queries_that_see_it(isa, value):
    torch.manual_seed(0)
    dout, q, k, v = (heads(1, 2, 40, 8).abs() for _ in range(4))
    k[0, 1, 21, 0] = value
    out, _, dq, dk, dv = native(dout, q, k, v, None, True, 0.3)
    assert_near(out, lambda dtype: by_definition(dout, q, k, v, None, True, 0.3, dtype)[0])
    assert joined([dq[:, 0], dk[:, 0], dv[:, 0]]).isfinite().all()
    assert joined([dq[:, 1, 21:], dk[:, 1, 21], dv[:, 1, 21]]).isnan().all()


@pytest.mark.parametrize(
    ("k", "message"),
    [
        (torch.ones(1, 2, 4, 5), "whole number of heads"),
        (torch.ones(1, 3, 4, 6), "sizes agree"),
        (torch.ones(1, 3, 5, 4).mT, "unit stride"),
        (None, "rank 4"),
    ],
)
def test_a_malformed_instruction_is_refused(k, message):
    q = torch.ones(1, 3, 4, 5)
    with pytest.raises(ValueError, match=message):
        executable("attention", [q, k, k, None], [q.clone(), torch.ones(1, 3, 4)], [0], [1.0])
