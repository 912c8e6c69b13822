"""The pooling operators, held against torch's."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from operators import executable, run_operator
from support import assert_near
from torch.nn import functional


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


def unwritten(like, dtype=torch.float32):
    return channels_last(torch.full(like.shape, torch.nan if dtype.is_floating_point else -7, dtype=dtype))


@st.composite
def windows(draw, most_dilation):
    """An input's shape, and the kernel, stride, padding and dilation of a window that fits it."""
    axes = []
    for _ in range(2):
        kernel = draw(st.integers(1, 4))
        padding = draw(st.integers(0, kernel // 2))
        dilation = draw(st.integers(1, most_dilation))
        size = max(1, (kernel - 1) * dilation + 1 - 2 * padding) + draw(st.integers(0, 9))
        axes.append((size, kernel, draw(st.integers(1, 3)), padding, dilation))
    sizes, *window = zip(*axes, strict=True)
    return (draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 8, 16, 21, 40])), *sizes), *window


def check_max_pool(x, kernel, stride, padding, dilation, ceil_mode, index_type):
    integers = [*kernel, *stride, *padding, *dilation]
    x.requires_grad_()
    expected, expected_indices = functional.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode, True)
    y, indices = unwritten(expected), unwritten(expected, index_type)
    for written in ([unwritten(y), indices], [y, None]):
        assert run_operator("max_pool", [channels_last(x.detach())], written, integers)
        torch.testing.assert_close(written[0], expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(indices.long(), expected_indices)

    dy, dx = channels_last(torch.randint(-9, 9, y.shape).float()), unwritten(x)
    dy[0, 0, 0, 0] = torch.inf
    assert run_operator("max_pool_backward", [dy, indices], [dx], integers)
    assert torch.equal(dx, torch.autograd.grad(expected, x, dy)[0])


@given(windows(most_dilation=2), st.booleans(), st.sampled_from([torch.int32, torch.int64]))
def test_max_pool_breaks_ties_and_passes_nan_as_torch_does(isa, case, ceil_mode, index_type):
    shape, *window = case
    assume(functional.max_pool2d(torch.zeros(shape), *window, ceil_mode).isfinite().all())  # no window is all padding
    values = torch.tensor([-torch.inf] * 4 + [-1.0, 0.0, 1.0, 2.0] * 4 + [torch.inf, torch.nan])
    check_max_pool(values[torch.randint(len(values), shape)], *window, ceil_mode, index_type)


def check_avg_pool(shape, kernel, stride, padding, ceil_mode, counts_padding, divisor):
    def pool(x):
        return functional.avg_pool2d(x, kernel, stride, padding, ceil_mode, counts_padding, divisor or None)

    integers = [*kernel, *stride, *padding, int(counts_padding), divisor]
    x = channels_last(torch.randn(shape))
    y, dx = unwritten(pool(x)), unwritten(x)
    dy = torch.randn_like(y)
    assert run_operator("avg_pool", [x], [y], integers)
    assert run_operator("avg_pool_backward", [dy], [dx], integers)
    assert_near(y, lambda dtype: pool(x.to(dtype)))
    assert_near(dx, lambda dtype: torch.autograd.functional.vjp(pool, x.to(dtype), dy.to(dtype))[1])


@given(windows(most_dilation=1), st.booleans(), st.booleans(), st.sampled_from([0, 0, 5]))
def test_avg_pool_divides_as_torch_does(isa, case, ceil_mode, counts_padding, divisor):
    check_avg_pool(*case[:4], ceil_mode, counts_padding, divisor)


def test_pooling_that_threads_share(isa):
    shape = (7, 36, 33, 31)
    check_max_pool(torch.randn(shape), (3, 3), (2, 2), (1, 1), (1, 1), False, torch.int32)
    check_avg_pool(shape, (3, 3), (2, 2), (1, 1), True, False, 0)


@pytest.mark.parametrize("index", [15, 16, -1, 2**32])
def test_an_index_may_leave_its_window_but_not_its_image(isa, index):
    dy, dx = torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]]), torch.empty(1, 1, 4, 4)
    indices = torch.tensor([[[[index, 2], [8, 15]]]])
    succeeded = run_operator("max_pool_backward", [dy, indices], [dx], [2, 2, 2, 2, 0, 0, 1, 1])
    assert succeeded == (index == 15)
    if succeeded:
        assert dx.flatten().tolist() == [0, 0, 2, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 5]


@pytest.mark.parametrize(
    ("x", "stride", "message"),
    [
        (torch.zeros(1, 2, 4, 4), 2, "channels last"),
        (channels_last(torch.zeros(1, 3, 4, 4)), 2, "keeps the batch and the channels"),
        (channels_last(torch.zeros(1, 2, 6, 4)), 2, "does not follow from the window"),
        (channels_last(torch.zeros(1, 2, 4, 4)), 0, "does not move forwards"),
    ],
)
def test_a_malformed_instruction_is_refused(x, stride, message):
    with pytest.raises(ValueError, match=message):
        executable("avg_pool", [x], [channels_last(torch.zeros(1, 2, 2, 2))], [2, 2, stride, stride, 0, 0, 1, 0])
