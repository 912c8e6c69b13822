"""`ops.dense` and `ops.softmax_cross_entropy`, on their own and inside networks that the native engine runs."""

import os
import subprocess
import sys

import pytest
import torch
from forwards import Net, assert_like_torch, natively, passes
from hypothesis import given
from hypothesis import strategies as st
from support import assert_near, in_type, refused, small_run, threads
from torch import nn
from torch.nn import functional

from trainer import ops

ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu, "sigmoid": torch.sigmoid, "tanh": torch.tanh}


def both_ways(function, *inputs):
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    output = function(*inputs)
    slope = torch.linspace(-1, 2, output.numel()).to(output.dtype).view(output.shape)
    return [output, *torch.autograd.grad(output, [t for t in inputs if t.requires_grad], slope)]


def assert_like(ours, theirs, *tensors):
    """The result and each gradient. In float64, they agree to far below float32's rounding."""
    results = both_ways(ours, *tensors)
    for position, result in enumerate(results):
        if result.dtype is torch.float64:
            expected = both_ways(theirs, *tensors)[position]
            torch.testing.assert_close(result, expected, atol=1e-12, rtol=1e-12, equal_nan=True)
        else:
            assert_near(result, lambda dtype, at=position: both_ways(theirs, *in_type(dtype, tensors))[at])
    return results


def compare(activation, *tensors):
    assert_like(
        lambda *t: ops.dense(*t, activation=activation),
        lambda *t: ACTIVATIONS[activation](functional.linear(*t)),
        *tensors,
    )


def dense_network(x_width, outputs, activation):
    def forward(m, x):
        return ops.dense(x * m.scale, m.layer.weight, m.layer.bias, activation)

    return Net(forward, scale=(x_width,), layer=nn.Linear(x_width, outputs))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_network_that_calls_dense_makes_native_steps(activation):
    def trained(engine, dtype=None):
        torch.manual_seed(0)
        run = small_run(dense_network(6, 3, activation), engine=engine, dtype=dtype)
        assert run.fit(epochs=2)["run.engine"] == engine
        return run

    assert_near(trained("native"), lambda dtype: trained("torch", dtype))


def test_softmax_cross_entropy_as_the_loss_leaves_the_network_native():
    def trained(engine, dtype=None):
        run = small_run(loss=ops.softmax_cross_entropy, engine=engine, dtype=dtype)
        assert run.fit(epochs=2)["run.engine"] == engine
        return run

    assert_near(trained("hybrid"), lambda dtype: trained("torch", dtype))


sizes = st.integers(0, 70)


@given(sizes, sizes, sizes, st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.booleans(), st.booleans())
def test_dense_is_torchs_on_odd_shapes(rows, inputs, outputs, activation, has_bias, is_strided, is_double):
    dtype = torch.float64 if is_double else torch.float32
    x, weight = torch.randn(rows, 2 * inputs, dtype=dtype)[:, ::2], torch.randn(inputs, outputs, dtype=dtype).T / 4
    tensors = [x, weight, torch.randn(outputs, dtype=dtype)][: 2 + has_bias]
    compare(activation, *(t if is_strided else t.contiguous() for t in tensors))


@pytest.mark.parametrize(
    "shape", [(4100, 37, 21), (5, 2100, 130), (33, 130, 2100), (1, 1500, 1100), (2, 601, 403), (3, 70, 3030)]
)
def test_dense_across_blocks_and_threads(isa, shape):
    rows, inputs, outputs = shape
    network, x = dense_network(inputs, outputs, "tanh"), torch.randn(rows, inputs)
    assert_like_torch(network, x, retries=0)
    results = []
    for count in (1, 3):
        with threads(count):
            results.append(passes(network, natively(network), x))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("odd", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("rows", [1, 19])
def test_nan_and_infinity_go_where_torchs_do(isa, activation, odd, rows):
    x = torch.randn(rows, 7)
    x[0, 3] = odd
    assert_like_torch(dense_network(7, 5, activation), x, retries=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives(activation):
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 5), (4, 5), (4,))]
    assert torch.autograd.gradcheck(lambda *t: ops.dense(*t, activation), tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda *t: ops.dense(*t, activation), tensors)


@given(sizes, st.integers(1, 40), st.sampled_from([1.0, 300.0]), st.booleans())
def test_cross_entropy_is_torchs(rows, classes, scale, is_double):
    logits = scale * torch.randn(classes, rows, dtype=torch.float64 if is_double else torch.float32).T
    labels = torch.randint(classes, (rows,))
    labels[5::7] = -100
    assert_like(ops.softmax_cross_entropy, functional.cross_entropy, logits, labels)


@pytest.mark.parametrize("odd", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("column", [0, 1])
def test_cross_entropy_of_odd_logits(odd, column):
    logits, labels = torch.randn(3, 4), torch.tensor([0, 1, 2])
    logits[0, column] = odd
    torch.testing.assert_close(
        ops.softmax_cross_entropy(logits, labels), functional.cross_entropy(logits, labels), equal_nan=True
    )


def test_cross_entropys_derivatives():
    logits, labels = torch.randn(5, 4, dtype=torch.float64, requires_grad=True), torch.tensor([0, 3, -100, 1, 1])
    assert torch.autograd.gradcheck(ops.softmax_cross_entropy, (logits, labels))
    assert torch.autograd.gradgradcheck(ops.softmax_cross_entropy, (logits, labels))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.dense(torch.ones(2, 3), torch.ones(4, 5)), "(2, 3), (4, 5)"),
        (lambda: ops.dense(torch.ones(2, 3), torch.ones(4, 3), torch.ones(3)), "(3,)"),
        (lambda: ops.dense(torch.ones(()), torch.ones(4, 3)), "shapes"),
        (lambda: ops.dense(torch.ones(2, 3), torch.ones(4, 3).double()), "one type"),
        (lambda: ops.dense([1.0], torch.ones(4, 1)), "takes tensors"),
        (lambda: ops.dense(torch.ones(2, 3), torch.ones(4, 3), None, "rleu"), "did you mean relu"),
        (lambda: ops.softmax_cross_entropy(torch.ones(2, 3), torch.tensor([0, 2**40])), "out of range"),
        (lambda: ops.softmax_cross_entropy(torch.ones(2, 3), torch.tensor([0, -1])), "label -1"),
        (lambda: ops.softmax_cross_entropy(torch.ones(2, 3), torch.tensor([0])), "labels (rows,)"),
    ],
)
def test_a_wrong_shape_or_type_is_an_error(call, message):
    with refused(message):
        call()


def test_dense_works_under_transforms_and_autocast():
    x, weight = torch.randn(4, 3), torch.randn(2, 3)
    slopes = torch.func.vmap(torch.func.grad(lambda row: ops.dense(row, weight).sum()))(x)
    torch.testing.assert_close(slopes, weight.sum(0).expand(4, 3))
    torch.testing.assert_close(torch.func.jvp(lambda x: ops.dense(x, weight), (x,), (x,))[1], x @ weight.T)
    with torch.autocast("cpu"):
        assert ops.dense(x, weight).dtype is torch.bfloat16


def test_the_environment_can_force_an_instruction_set():
    code = "from trainer.native import core; print(core.instruction_set())"
    found = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"TRAINER_ISA": "portable"}, capture_output=True, text=True
    )
    assert found.stdout == "portable\n"
