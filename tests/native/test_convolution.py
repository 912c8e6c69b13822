"""The three convolution operators, held against torch's in float64."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operators import executable, run_operator
from support import assert_near
from torch.nn import functional

# The order of a weight's axes in memory, outermost first.
WEIGHT_LAYOUTS = [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3), (3, 2, 1, 0)]


def laid_out(tensor, order=(0, 2, 3, 1)):
    return torch.empty_permuted(tensor.shape, order).copy_(tensor)


def unwritten(like):
    return torch.full_like(like, torch.nan)


def check_convolution(x, weight, stride, padding, dilation, groups, has_bias=True):
    options = (stride, padding, dilation, groups)
    integers = [*stride, *padding, *dilation, groups]
    x = laid_out(x)
    dy = laid_out(torch.randn_like(functional.conv2d(x, weight, None, *options)))
    y_bias, dx_bias = (torch.randn(each.shape[1]) if has_bias else None for each in (dy, x))
    y, dx, dweight = map(unwritten, (dy, x, weight))
    assert run_operator("convolution", [x, weight, y_bias], [y], integers)
    assert run_operator("convolution_input_gradient", [dy, weight, dx_bias], [dx], integers)
    assert run_operator("convolution_weight_gradient", [dy, x], [dweight], integers)

    @functools.cache
    def reference(dtype):
        inputs = [each.to(dtype).contiguous().detach().requires_grad_() for each in (x, weight)]
        y = functional.conv2d(*inputs, None, *options)
        dx, dweight = torch.autograd.grad(y, inputs, dy.to(dtype))
        if has_bias:
            return y + y_bias[:, None, None], dx + dx_bias[:, None, None], dweight
        return y, dx, dweight

    assert_near(y, lambda dtype: reference(dtype)[0].detach())
    assert_near(dx, lambda dtype: reference(dtype)[1])
    assert_near(dweight, lambda dtype: reference(dtype)[2])


@st.composite
def windows(draw):
    """An image's size, and the kernel, stride, padding and dilation of a window that fits it."""
    axes = []
    for _ in range(2):
        kernel = draw(st.integers(1, 5))
        padding = draw(st.integers(0, 4))
        dilation = draw(st.sampled_from([1, 1, 2, 3]))
        size = max(1, (kernel - 1) * dilation + 1 - 2 * padding) + draw(st.integers(0, 12))
        axes.append((size, kernel, draw(st.integers(1, 4)), padding, dilation))
    return tuple(zip(*axes, strict=True))


CHANNELS = st.sampled_from([1, 2, 3, 8, 13, 16, 24, 70])
DENSE = st.tuples(st.sampled_from([1, 1, 2, 3]), CHANNELS, CHANNELS)
DEPTHWISE = st.tuples(CHANNELS, st.just(1), st.just(1))


@pytest.mark.parametrize("channels", [DENSE, DEPTHWISE], ids=["dense", "depthwise"])
@given(st.data(), windows(), st.integers(2, 7), st.sampled_from(WEIGHT_LAYOUTS), st.booleans())
def test_any_window_and_groups(isa, channels, data, window, batch, layout, has_bias):
    groups, inputs, outputs = data.draw(channels)
    size, kernel, *options = window
    weight = laid_out(torch.randn(groups * outputs, inputs, *kernel), layout)
    check_convolution(torch.randn(batch, groups * inputs, *size), weight, *options, groups, has_bias)


@pytest.mark.parametrize(
    ("x", "weight", "stride", "padding"),
    [
        pytest.param((5, 3, 70, 66), (20, 3, 7, 7), 2, 3, id="images cut into rows"),
        pytest.param((1, 5, 1, 2500), (9, 5, 1, 9), 1, 0, id="a row cut into pieces"),
        pytest.param((1, 150, 3, 3), (210, 150, 3, 3), 1, 1, id="threads share the channels"),
        pytest.param((9, 700, 4, 4), (90, 700, 1, 1), 1, 0, id="pointwise and deep"),
        pytest.param((6, 80, 20, 20), (1, 80, 3, 3), 1, 1, id="one output"),
        pytest.param((2, 1024, 6, 6), (3, 1024, 1, 1), 1, 0, id="three outputs"),
        pytest.param((2, 128, 5, 5), (128, 128, 3, 3), 2, 1, id="gaps between packed taps"),
        pytest.param((6, 1, 28, 28), (32, 1, 4, 4), 2, 1, id="one input"),
        pytest.param((3, 3, 200, 200), (8, 3, 2, 2), 50, 0, id="windows far apart"),
        pytest.param((3, 44, 40, 37), (44, 1, 5, 5), 1, 2, id="depthwise"),
    ],
)
def test_shapes_that_are_cut_into_blocks(isa, x, weight, stride, padding):
    options = (stride, stride), (padding, padding), (1, 1), x[1] // weight[1]
    check_convolution(torch.randn(x), torch.randn(weight), *options)


@given(
    st.sampled_from([(16, 48), (32, 32), (80, 48), (48, 144)]),
    st.tuples(st.integers(3, 13), st.integers(3, 13)),
    st.tuples(st.integers(0, 2), st.integers(0, 2)),
    st.sampled_from([2, 9, 20]),
    st.sampled_from(WEIGHT_LAYOUTS),
    st.booleans(),
)
def test_windows_that_suit_winograds_method(isa, channels, size, padding, batch, layout, has_bias):
    weight = laid_out(torch.randn(*channels, 3, 3), layout)
    check_convolution(torch.randn(batch, channels[1], *size), weight, (1, 1), padding, (1, 1), 1, has_bias)


@pytest.mark.parametrize(
    ("x", "outputs"),
    [
        pytest.param((5, 32, 30, 27), 48, id="large patches in several chunks"),
        pytest.param((60, 112, 2, 6), 96, id="small patches in several chunks"),
        pytest.param((12, 144, 4, 4), 160, id="more weights than pixels"),
        pytest.param((1, 64, 14, 14), 64, id="one image"),
    ],
)
def test_winograds_method_across_blocks(isa, x, outputs):
    check_convolution(torch.randn(x).relu(), torch.randn(outputs, x[1], 3, 3), (1, 1), (1, 1), (1, 1), 1)


@pytest.mark.parametrize(("stride", "dilation", "output_padding"), [(2, 1, 1), (3, 2, 2), (1, 3, 2)])
def test_transposed_convolution_with_output_padding(isa, stride, dilation, output_padding):
    x, weight, bias = laid_out(torch.randn(2, 6, 5, 4)), torch.randn(6, 5, 3, 3), torch.randn(10)

    def reference(dtype):
        tensors = (each.to(dtype) for each in (x, weight, bias))
        return functional.conv_transpose2d(*tensors, stride, 1, output_padding, 2, dilation)

    y = unwritten(laid_out(reference(torch.float32)))
    integers = [stride, stride, 1, 1, dilation, dilation, 2]
    assert run_operator("convolution_input_gradient", [x, weight, bias], [y], integers)
    assert_near(y, reference)


@pytest.mark.parametrize(("channels", "groups", "stride"), [(3, 1, 2), (20, 1, 2), (16, 16, 2), (48, 1, 1)])
def test_nan_and_infinity_reach_only_their_own_windows(isa, channels, groups, stride):
    x = torch.randn(4, channels, 11, 11)
    x[0, 0, 0, 10] = torch.nan
    x[1, 2, 4, 0] = torch.inf
    check_convolution(
        x, torch.randn(max(groups, 48 // groups), channels // groups, 3, 3), (stride, stride), (1, 1), (1, 1), groups
    )


@pytest.mark.parametrize(
    ("weight", "bias", "integers", "message"),
    [
        ((6, 4, 3, 3), 6, [1, 1, 1, 1, 1, 1, 1], "do not follow from its window"),
        ((6, 4, 3, 3), 6, [0, 1, 0, 0, 1, 1, 1], "does not move forwards"),
        ((6, 1, 3, 3), 6, [1, 1, 0, 0, 1, 1, 4], "groups must divide the channels"),
        ((6, 2, 3, 3), 6, [1, 1, 0, 0, 1, 1, 1], "do not match"),
        ((6, 4, 3, 3), 5, [1, 1, 0, 0, 1, 1, 1], "one float32 for each channel"),
    ],
)
def test_a_malformed_instruction_is_refused(weight, bias, integers, message):
    x, y = laid_out(torch.zeros(1, 4, 5, 5)), laid_out(torch.zeros(1, 6, 3, 3))
    with pytest.raises(ValueError, match=message):
        executable("convolution", [x, torch.zeros(weight), torch.zeros(bias)], [y], integers)
