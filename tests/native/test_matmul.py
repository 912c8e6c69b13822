"""The matrix product against torch, in the shapes and layouts that choose each of its methods."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.operators import executable, run_operator
from tests.support import assert_near

LAYOUTS = ("rows", "columns", "padded", "spaced", "same rows", "same columns")


def tensor(sizes, layout):
    """Random numbers, laid out by rows or by columns, with gaps, or with one row or column repeated."""
    *batch, rows, columns = sizes
    match layout:
        case "rows":
            return torch.randn(sizes)
        case "columns":
            return torch.randn(*batch, columns, rows).mT
        case "padded":
            return torch.randn(rows, *batch, columns + 3).movedim(0, -2)[..., 1:-2]
        case "spaced":
            return torch.randn(*batch, rows, columns, 2)[..., 1]
        case "same rows":
            return torch.randn(columns).expand(sizes)
        case "same columns":
            return torch.randn(*batch, rows, 1).expand(sizes)


def check(a, b, addend=None, gate=None, relu=False, layout="rows"):
    c = tensor((*a.shape[:-1], b.shape[-1]), layout).fill_(torch.nan)
    around = torch.empty(0).set_(c.untyped_storage())
    before = around.clone()

    def reference(dtype):
        result = a.to(dtype) @ b.to(dtype)
        result = result if addend is None else result + addend
        result = result.relu() if relu else result
        return result if gate is None else result.masked_fill(gate <= 0, 0)

    assert run_operator("matmul", [a, b, addend, gate], [c], [relu])
    assert_near(c, reference)
    c.fill_(torch.nan)
    torch.testing.assert_close(around, before, rtol=0, atol=0, equal_nan=True)


def whole_numbers(sizes, layout):
    """Sums of these are exact, so a result of one element cannot fail by chance."""
    values = tensor(sizes, layout)
    torch.empty(0).set_(values.untyped_storage()).mul_(3).round_()
    return values


SIZES = st.sampled_from([1, 2, 3, 6, 7, 8, 10, 13, 16, 17, 31, 48, 50, 64, 65, 100, 270])
LAYOUT = st.sampled_from(LAYOUTS)


@pytest.mark.parametrize("layout", ["rows", "columns", "padded"])
@given(
    batch=st.lists(st.integers(1, 4), max_size=2),
    sizes=st.tuples(SIZES, SIZES, SIZES),
    layouts=st.tuples(LAYOUT, LAYOUT, st.none() | LAYOUT, st.none() | LAYOUT),
    relu=st.booleans(),
)
def test_any_sizes_and_strides(isa, layout, batch, sizes, layouts, relu):
    torch.manual_seed(0)
    m, k, n = sizes
    shapes = [(m, k), (k, n), (m, n), (m, n)]
    reads = [each and whole_numbers((*batch, *shape), each) for shape, each in zip(shapes, layouts, strict=True)]
    check(*reads, relu, layout)


@pytest.mark.parametrize(
    ("samples", "inputs", "outputs"),
    [
        (32, 30, 64),
        (32, 32, 2),
        (1, 1100, 530),
        (3, 700, 2100),
        (64, 1100, 2200),
        (301, 520, 290),
        (4100, 33, 70),
        (600, 768, 8),
        (5000, 40, 1),
    ],
)
def test_a_linear_layer_and_its_gradients(isa, samples, inputs, outputs):
    torch.manual_seed(0)
    x, weight, dy = torch.randn(samples, inputs), torch.randn(outputs, inputs), torch.randn(samples, outputs)
    check(x, weight.T, addend=torch.randn(outputs).expand(samples, outputs), relu=True)
    check(dy, weight, gate=x)
    check(dy.T, x, addend=weight)


@pytest.mark.parametrize("sizes", [(9, 21, 19), (1, 21, 19), (20, 300, 700)])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_nan_and_infinity_reach_only_what_they_reach_in_torch(isa, sizes, layout):
    torch.manual_seed(0)
    m, k, n = sizes
    a, b, gate = torch.randn(m, k), tensor((k, n), layout), torch.randn(m, n)
    a[m // 2, -1] = torch.inf
    b[0, -1] = torch.nan
    b[-1, 0] = 0
    gate[:, 1] = torch.nan
    check(a, b, gate=gate, relu=True)


def gradients_of_a_layer(dy, x, weight, layout):
    """The products of both ways to store a weight, into a result of either layout."""
    check(dy, weight, gate=x, layout=layout)
    check(dy, weight.T.contiguous().T, relu=True, layout=layout)
    check(dy.T, x, layout=layout)
    check(x.T, dy, layout=layout)


@given(
    st.sampled_from([(700, 77, 90), (130, 300, 280), (40, 1100, 130), (1500, 33, 100)]),
    st.sampled_from([1, 7, 48]),
    st.sampled_from([0, 0.02, 0.3, 0.7, 0.95]),
    st.sampled_from(["rows", "columns", "padded"]),
    st.integers(0, 9),
)
def test_rows_of_zeros_in_a_gradient(isa, sizes, stretch, share_kept, layout, seed):
    torch.manual_seed(seed)
    samples, inputs, outputs = sizes
    is_kept = (torch.rand(samples) < share_kept).repeat_interleave(stretch)[:samples, None]
    dy = whole_numbers((samples, outputs), "padded") * is_kept
    dy[-1, -1] = seed % 2  # A row is not zero because it begins with zeros.
    gradients_of_a_layer(dy, whole_numbers((samples, inputs), "rows"), whole_numbers((outputs, inputs), "rows"), layout)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["dy", "x", "weight"])
def test_rows_of_zeros_hide_no_nan(isa, value, where):
    torch.manual_seed(0)
    tensors = {"dy": torch.randn(400, 150), "x": torch.randn(400, 90), "weight": torch.randn(150, 90)}
    tensors["dy"][100:] = 0
    tensors[where][-3, -1] = value
    gradients_of_a_layer(**tensors, layout="rows")


def head(a, b, bias, labels):
    """Returns the product with labels, and the one without."""
    skipping, plain = (torch.full((len(a), b.shape[1]), torch.nan) for _ in range(2))
    addend = None if bias is None else bias.expand_as(plain)
    assert run_operator("matmul", [a, b, addend, None, labels], [skipping], [0, -100])
    assert run_operator("matmul", [a, b, addend, None], [plain], [0])
    return skipping, plain


@given(
    st.sampled_from([(40, 300, 1501), (700, 77, 90), (130, 1100, 280), (64, 600, 33), (9, 20, 30)]),
    st.sampled_from([1, 7]),
    st.sampled_from([0, 0.15, 0.6, 1]),
    st.sampled_from(["rows", "columns", "spaced"]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 9),
)
def test_a_heads_counted_rows_have_the_plain_bits(isa, sizes, stretch, share_kept, layout, has_bias, has_zeros, seed):
    torch.manual_seed(seed)
    rows, terms, classes = sizes
    is_kept = (torch.rand(rows) < share_kept).repeat_interleave(stretch)[:rows]
    a = torch.randn(rows, terms) * (is_kept[:, None] if has_zeros else 1)
    bias = torch.randn(classes) if has_bias else None
    skipping, plain = head(a, tensor((terms, classes), layout), bias, torch.where(is_kept, 3, -100))
    assert torch.equal(skipping[is_kept], plain[is_kept])
    assert skipping.isfinite().all()


def test_a_head_leaves_out_ignored_rows_unless_one_is_not_finite(isa):
    a, b, labels = torch.randn(100, 64), torch.randn(900, 64).T, torch.where(torch.arange(100) < 30, 0, -100)
    assert not head(a, b, None, labels)[0][30:].any()
    a[-1, 5] = torch.inf
    torch.testing.assert_close(*head(a, b, None, labels), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("b", "c", "message"),
    [
        (torch.ones(4, 5), torch.ones(2, 5), "sizes agree"),
        (torch.ones(3, 5, dtype=torch.int32), torch.ones(2, 5), "float32"),
        (torch.ones(3, 5), torch.ones(2, 5, 2)[..., 0], "unit stride"),
        (None, torch.ones(2, 5), "rank 2 to 4"),
    ],
)
def test_a_malformed_instruction_is_refused(b, c, message):
    with pytest.raises(ValueError, match=message):
        executable("matmul", [torch.ones(2, 3), b, None, None], [c], [0])
