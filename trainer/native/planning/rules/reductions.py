"""Rules for sums and other reductions, and for softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import KINDS, LARGEST_EXACT, Value, positions, require, where
from trainer.native.planning.rules.table import rule

Axes = Sequence[int] | int | None


def axes_of(x: View, axes: Axes) -> list[int]:
    """Returns the axes that are meant, which are all of them if none is named."""
    named = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(axis % x.rank for axis in named) if x.rank else []


def mean_of(builder: Builder, value: Value, like: View, axes: Sequence[int]) -> Value:
    return builder.load(builder.sum(value, like, axes)) / math.prod(like.shape[axis] for axis in axes)


def _result(builder: Builder, node: Node, x: View, axes: Sequence[int], number: int = 0) -> View:
    """Returns the operation's result, with a size of 1 for each axis that was reduced."""
    result: View = node.outputs[number]
    return builder.place(result, like=[x]) if result.rank == x.rank else result.unsqueeze(*axes)


@rule("sum")
def total(builder: Builder, node: Node, x: View, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> None:
    axes = axes_of(x, dim)
    value = builder.load(x)
    kind = KINDS[node.outputs[0].dtype]
    require(dtype in (None, x.dtype, torch.float32))
    if value.kind != "bool" or x.numel > LARGEST_EXACT:  # Fewer truth values than that are counted exactly in floats.
        value = value.to(kind)
    builder.store(_result(builder, node, x, axes), builder.load(builder.sum(value, x, axes)))


@rule("mean")
def mean(builder: Builder, node: Node, x: View, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> None:
    axes = axes_of(x, dim)
    require(dtype in (None, x.dtype, torch.float32))
    builder.store(_result(builder, node, x, axes), mean_of(builder, builder.load(x).to("float"), x, axes))


@rule("var", "std", "var_mean", "std_mean")
def variance(
    builder: Builder, node: Node, x: View, dim: Axes = None, correction: float | None = None, keepdim: bool = False
) -> None:
    require(node.op._overloadname == "correction")
    axes = axes_of(x, dim)
    degrees = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    require(degrees > 0)
    centre = mean_of(builder, builder.load(x), x, axes)
    deviation = builder.load(x) - centre
    result = builder.load(builder.sum(deviation * deviation, x, axes)) / degrees
    builder.store(_result(builder, node, x, axes), result.apply("sqrt") if node.name.startswith("std") else result)
    if node.name.endswith("mean"):
        builder.store(_result(builder, node, x, axes, 1), centre)


@rule("linalg_vector_norm")
def norm(
    builder: Builder, node: Node, x: View, power: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> None:
    require(power in (1, 2))
    axes = axes_of(x, dim)
    value = builder.load(x)
    result = builder.load(builder.sum(value * value if power == 2 else value.apply("abs"), x, axes))
    builder.store(_result(builder, node, x, axes), result.apply("sqrt") if power == 2 else result)


@rule("amax", "amin", "max", "min")
def extreme(builder: Builder, node: Node, x: View, dim: Any = None, keepdim: bool = False) -> None:
    require(len(node.outputs) == 1 and not isinstance(dim, View))
    axes = axes_of(x, dim)
    sign = 1 if node.name.endswith("max") else -1
    value = builder.load(x)
    require(value.kind == "float")
    builder.store(_result(builder, node, x, axes), builder.load(builder.max(value * sign, x, axes)) * sign)


@rule("argmax", "argmin")
def place_of_extreme(builder: Builder, node: Node, x: View, dim: int | None = None, keepdim: bool = False) -> None:
    """Finds the first of equal values, or the first NaN, as torch does."""
    require(x.rank > 0 and (dim is not None or x.rank == 1) and x.dtype is torch.float32)
    axes = axes_of(x, dim)
    size = x.shape[axes[0]]
    require(size <= LARGEST_EXACT)
    value = builder.load(x) * (1 if node.name == "argmax" else -1)
    ranked = where(value.ne(value), -math.inf, value)
    top = builder.load(builder.max(ranked, x, axes))
    inner = x.rank - 1 - axes[0]
    before_end = size - positions((size, *[1] * inner), (1, *[0] * inner)).to("float")
    first_nan = builder.load(builder.max(where(value.ne(value), before_end, 0.0), x, axes))
    first_top = builder.load(builder.max(where(value.eq(top), before_end, 0.0), x, axes))
    builder.store(_result(builder, node, x, axes), (size - where(first_nan > 0, first_nan, first_top)).to("int"))


@rule("any", "all", "_is_any_true", "_is_all_true")
def truth(builder: Builder, node: Node, x: View, dim: Axes = None, keepdim: bool = False) -> None:
    require(dim != ())
    axes = axes_of(x, dim)
    value = builder.load(x).to("bool")
    is_any = "any" in node.name
    count = builder.load(builder.sum(value if is_any else ~value, x, axes))
    builder.store(_result(builder, node, x, axes), count > 0 if is_any else count.eq(0))


@rule("logsumexp")
def logsumexp(builder: Builder, node: Node, x: View, dim: Axes, keepdim: bool = False) -> None:
    axes = axes_of(x, dim)
    value = builder.load(x).to("float")
    top = builder.load(builder.max(value, x, axes))
    top = where(top.apply("abs").eq(math.inf), 0.0, top)
    sums = builder.load(builder.sum((value - top).apply("exp"), x, axes))
    builder.store(_result(builder, node, x, axes), sums.apply("log") + top)


def _along_rows(x: View, axis: int) -> View:
    """Returns `x` with strides that only say in which order to loop: with `axis` innermost."""
    return x.with_axes(x.shape, [1 if each == axis else 2 + stride for each, stride in enumerate(x.strides)])


@rule("_softmax", "_safe_softmax", "_log_softmax")
def softmax(builder: Builder, node: Node, x: View, dim: int, *conversion: Any, **options: Any) -> None:
    require(x.rank and x.dtype is node.outputs[0].dtype)
    axes = axes_of(x, dim)
    result = builder.place(node.outputs[0], like=[x])
    rows = _along_rows(result, axes[0])
    top = builder.load(builder.max(builder.load(x), rows, axes))
    shifted = builder.load(x) - top
    sums = builder.load(builder.sum(shifted.apply("exp"), rows, axes))
    if node.name == "_log_softmax":
        builder.store(result, shifted - sums.apply("log"))
        return
    shares = shifted.apply("exp") * (1.0 / sums)
    builder.store(result, where(top.eq(-math.inf), 0.0, shares) if node.name == "_safe_softmax" else shares)


@rule("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(builder: Builder, node: Node, gradient: View, y: View, dim: int, dtype: Any) -> None:
    require(y.rank)
    axes = axes_of(y, dim)
    result = builder.place(node.outputs[0], like=[gradient, y])
    given = builder.load(gradient)
    shares = builder.load(y)
    if node.name == "_softmax_backward_data":
        builder.store(result, shares * (given - builder.load(builder.sum(given * shares, result, axes))))
    else:
        builder.store(result, given - shares.apply("exp") * builder.load(builder.sum(given, result, axes)))
