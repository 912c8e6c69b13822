"""Rules for operations that make, fill, copy or rearrange tensors, and for values that Python has read."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trainer.native.graph import Node, View, dense_strides
from trainer.native.planning.builder import Builder, Slice
from trainer.native.planning.expressions import LARGEST_EXACT, positions, require, where
from trainer.native.planning.rules.table import rule, target_of

_SOFTMAXES = {"_softmax", "_log_softmax"}


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def empty(builder: Builder, node: Node, *args: Any, **options: Any) -> None:
    """There is nothing to compute."""


@rule("zeros", "zeros_like", "new_zeros", "zero")
def zeros(builder: Builder, node: Node, *args: Any, **options: Any) -> None:
    builder.fill(target_of(builder, node, *args), 0)


@rule("ones", "ones_like", "new_ones")
def ones(builder: Builder, node: Node, *args: Any, **options: Any) -> None:
    builder.fill(target_of(builder, node, *args), 1)


@rule("full", "full_like", "new_full", "scalar_tensor", "fill")
def full(builder: Builder, node: Node, *args: Any, **options: Any) -> None:
    target = target_of(builder, node, *args[:-1])
    if isinstance(args[-1], View):
        builder.store(target, builder.load(args[-1]))
    else:
        builder.fill(target, args[-1])


@rule("arange")
def arange(builder: Builder, node: Node, *bounds: float, **options: Any) -> None:
    result = node.outputs[0]
    start = bounds[0] if len(bounds) > 1 else 0
    step = bounds[2] if len(bounds) > 2 else 1
    require(isinstance(start, int) and isinstance(step, int))
    builder.store(result, positions(result.shape, (1,)).to("int") * step + start)


@rule("clone", "_to_copy")
def clone(builder: Builder, node: Node, x: View, **options: Any) -> None:
    if not x.numel:
        return
    result = node.outputs[0]
    readers = builder.readers_of(result)
    if readers and readers <= _SOFTMAXES and x.is_dense():  # Torch has made this copy for its own kernel's sake.
        builder.store(builder.place(result, x.order), builder.load(x))
    else:
        builder.store(target_of(builder, node, x), builder.load(x))


@rule("copy")
def copy(builder: Builder, node: Node, target: View, source: View, non_blocking: bool = False) -> None:
    builder.store(target_of(builder, node, target, source), builder.load(source))


@rule("cat")
def cat(builder: Builder, node: Node, parts: Sequence[View], axis: int = 0) -> None:
    result = builder.place(node.outputs[0], like=parts)
    start = 0
    for part in parts:
        if part.numel:
            builder.store(result.narrow(axis, start, part.shape[axis]), builder.load(part))
            start += part.shape[axis]


@rule("stack")
def stack(builder: Builder, node: Node, parts: Sequence[View], axis: int = 0) -> None:
    axis %= node.outputs[0].rank
    cat(builder, node, [part.unsqueeze(axis) for part in parts], axis)


@rule("repeat")
def repeat(builder: Builder, node: Node, x: View, repeats: Sequence[int]) -> None:
    x = x.unsqueeze(*range(len(repeats) - x.rank))
    result = node.outputs[0]
    for axis in reversed(range(x.rank)):
        result = result.split_axis(axis, (repeats[axis], x.shape[axis]))
    builder.store(result, builder.load(x.unsqueeze(*range(0, 2 * x.rank, 2))))


def _along_axis(builder: Builder, operator: str, x: View, axis: int, result: View) -> View:
    """Has an operator of csrc/operators/along_axis.cpp fill a new result, and returns that."""
    require(x.rank and x.dtype is result.dtype and x.dtype in (torch.float32, torch.int64) and result.is_dense())
    order = result.order
    sizes = [x.shape[each] for each in order]
    place = order.index(axis % x.rank)
    shape = (math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))
    source, target = (each.with_axes(shape, dense_strides(shape)) for each in (builder.in_order(x, order), result))
    builder.kernel(operator, [source], [target])
    return result


@rule("flip")
def flip(builder: Builder, node: Node, x: View, axes: Sequence[int]) -> None:
    require(axes)
    result = builder.place(node.outputs[0], like=[x])
    for axis in axes[:-1]:
        x = _along_axis(builder, "flip", x, axis, builder.temporary(x.shape, x.dtype, result.order))
    _along_axis(builder, "flip", x, axes[-1], result)


@rule("cumsum")
def cumsum(builder: Builder, node: Node, x: View, axis: int, dtype: Any = None) -> None:
    require(not node.mutated)
    result = builder.place(node.outputs[0], like=[x])
    if x.dtype is not result.dtype:
        x = builder.store(builder.temporary(x.shape, result.dtype, result.order), builder.load(x))
    _along_axis(builder, "cumsum", x, axis, result)


@rule("slice_backward")
def slice_backward(
    builder: Builder, node: Node, gradient: View, shape: Sequence[int], axis: int, start: int, end: int, step: int
) -> None:
    piece = Slice(axis % len(shape), range(shape[axis])[start:end:step], gradient)
    builder.store_slices(builder.place(node.outputs[0], like=[gradient]), [piece])


@rule("select_backward")
def select_backward(builder: Builder, node: Node, gradient: View, shape: Sequence[int], axis: int, index: int) -> None:
    axis %= len(shape)
    index %= shape[axis]
    slice_backward(builder, node, gradient.unsqueeze(axis), shape, axis, index, index + 1, 1)


@rule("constant_pad_nd")
def pad(builder: Builder, node: Node, x: View, amounts: Sequence[int], value: float = 0) -> None:
    inner = result = builder.place(node.outputs[0], like=[x])
    if any(amount > 0 for amount in amounts):
        builder.fill(result, value)
    for axis, before, after in zip(range(x.rank - 1, -1, -1), amounts[::2], amounts[1::2], strict=False):
        length = x.shape[axis] + min(before, 0) + min(after, 0)  # A negative amount cuts elements off.
        require(length > 0)
        x = x.narrow(axis, max(-before, 0), length)
        inner = inner.narrow(axis, max(before, 0), length)
    builder.store(inner, builder.load(x))


@rule("tril", "triu")
def triangle(builder: Builder, node: Node, x: View, diagonal: int = 0) -> None:
    require(abs(diagonal) < LARGEST_EXACT)
    above = positions(x.shape[-2:], (0, 1)) - positions(x.shape[-2:], (1, 0))
    is_kept = above <= diagonal if node.name.startswith("tril") else above >= diagonal
    builder.store(target_of(builder, node, x), where(is_kept, builder.load(x), False))


@rule("_local_scalar_dense")
def item(builder: Builder, node: Node, x: View) -> None:
    """Python has read this value, and may have done anything with it. So a replay must find the same one."""
    require(x.dtype is not torch.bfloat16)
    builder.check(builder.load(x).eq(node.outputs[0]), x)
