"""Rules for convolution, pooling and upsampling. Their operators take activations with the channels last."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import require
from trainer.native.planning.layouts import channels_last
from trainer.native.planning.rules.float32 import in_float32
from trainer.native.planning.rules.reductions import mean_of
from trainer.native.planning.rules.table import rule


def _as_picture(x: View) -> View:
    """Returns a sequence as a picture of one row."""
    require(x.rank in (3, 4))
    return x if x.rank == 4 else x.unsqueeze(2)


def _operand(builder: Builder, x: View) -> View:
    return _as_picture(builder.in_order(x, channels_last(x.rank)))


def _result(builder: Builder, result: View) -> View:
    placed = builder.place(result, channels_last(result.rank))
    require(placed.is_dense(channels_last(result.rank)))
    return _as_picture(placed)


def _pair(values: Sequence[int], rank: int = 4, for_row: int = 1) -> list[int]:
    """Returns a setting for the height and for the width. `for_row` is the former's in a picture of one row."""
    return [for_row, values[0]] if rank == 3 else [values[0], values[-1]]


def _convolution_settings(x: View, stride: Any, padding: Any, dilation: Any, groups: int) -> list[int]:
    require(x.rank in (3, 4))
    return [*_pair(stride, x.rank), *_pair(padding, x.rank, 0), *_pair(dilation, x.rank), groups]


def _weight(builder: Builder, weight: View) -> View:
    return _as_picture(weight if weight.is_dense() else builder.contiguous(weight))


@rule("convolution")
@in_float32
def convolution(builder: Builder, node: Node, x: View, weight: View, bias: View | None, *settings: Any) -> None:
    stride, padding, dilation, is_transposed, _, groups = settings
    integers = _convolution_settings(x, stride, padding, dilation, groups)
    operands = [_operand(builder, x), _weight(builder, weight), bias and builder.contiguous(bias)]
    name = "convolution_input_gradient" if is_transposed else "convolution"
    builder.kernel(name, operands, [_result(builder, node.outputs[0])], integers)


@rule("convolution_backward")
@in_float32
def convolution_backward(builder: Builder, node: Node, gradient: View, x: View, weight: View, *settings: Any) -> None:
    _, stride, padding, dilation, is_transposed, _, groups, wanted = settings
    integers = _convolution_settings(x, stride, padding, dilation, groups)
    of_x, of_weight, of_bias = (
        each if is_wanted else None for each, is_wanted in zip(node.outputs, wanted, strict=True)
    )
    is_depthwise = weight.shape[:2] == (groups, 1)
    require(groups == 1 or is_depthwise or weight.shape[1] > 4)  # Torch is faster for many thin groups.
    given = _operand(builder, gradient)
    if of_bias:
        builder.store(of_bias.unsqueeze(0, 2, 3), builder.load(builder.sum(builder.load(given), given, [0, 2, 3])))
    if of_weight:
        operands = [given, _operand(builder, x)][:: -1 if is_transposed else 1]
        builder.kernel("convolution_weight_gradient", operands, [_as_picture(of_weight)], integers)
    if of_x:
        name = "convolution" if is_transposed else "convolution_input_gradient"
        builder.kernel(name, [given, _weight(builder, weight), None], [_result(builder, of_x)], integers)


def _window(x: View, size: Any, stride: Any, padding: Any) -> list[int]:
    require(x.rank == 4 and x.dtype is torch.float32)
    return [*_pair(size), *_pair(stride or size), *_pair(padding)]


@rule("max_pool2d_with_indices")
def max_pool(
    builder: Builder,
    node: Node,
    x: View,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    *_: bool,
) -> None:
    integers = [*_window(x, size, stride, padding), *_pair(dilation)]
    result, indices = (_result(builder, each) for each in node.outputs)
    if builder.readers_of(indices) <= {"max_pool2d_with_indices_backward"}:  # Nothing else needs all 64 bits.
        builder.narrowed.add(indices.buffer)
        indices = indices._replace(dtype=torch.int32)
    builder.kernel(
        "max_pool", [_operand(builder, x)], [result, indices if builder.readers_of(indices) else None], integers
    )


@rule("max_pool2d_with_indices_backward")
def max_pool_backward(builder: Builder, node: Node, gradient: View, x: View, *settings: Any) -> None:
    size, stride, padding, dilation, _, indices = settings
    integers = [*_window(x, size, stride, padding), *_pair(dilation)]
    indices = indices._replace(dtype=torch.int32) if indices.buffer in builder.narrowed else _operand(builder, indices)
    operands = [_operand(builder, gradient), indices]
    builder.kernel("max_pool_backward", operands, [_result(builder, node.outputs[0])], integers)


@rule("avg_pool2d")
def average_pool(
    builder: Builder,
    node: Node,
    x: View,
    size: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> None:
    integers = [*_window(x, size, stride, padding), counts_padding, divisor or 0]
    builder.kernel("avg_pool", [_operand(builder, x)], [_result(builder, node.outputs[0])], integers)


@rule("avg_pool2d_backward")
def average_pool_backward(builder: Builder, node: Node, gradient: View, x: View, *settings: Any) -> None:
    size, stride, padding, _, counts_padding, divisor = settings
    integers = [*_window(x, size, stride, padding), counts_padding, divisor or 0]
    builder.kernel("avg_pool_backward", [_operand(builder, gradient)], [_result(builder, node.outputs[0])], integers)


def _in_blocks(large: View, small: View) -> tuple[View, View]:
    """Returns both pictures with six axes, so that each pixel of the small one meets a block of the large one."""
    require(large.rank == 4 and small.numel and all(large.shape[axis] % small.shape[axis] == 0 for axis in (2, 3)))
    for axis in (3, 2):
        large = large.split_axis(axis, (small.shape[axis], large.shape[axis] // small.shape[axis]))
    return large, small.unsqueeze(3, 5)


@rule("_adaptive_avg_pool2d")
def adaptive_pool(builder: Builder, node: Node, x: View, size: Any) -> None:
    blocks, result = _in_blocks(x, builder.place(node.outputs[0], like=[x]))
    builder.store(result, mean_of(builder, builder.load(blocks), blocks, [3, 5]))


@rule("_adaptive_avg_pool2d_backward")
def adaptive_pool_backward(builder: Builder, node: Node, gradient: View, x: View) -> None:
    blocks, given = _in_blocks(builder.place(node.outputs[0], like=[x]), gradient)
    builder.store(blocks, builder.load(given) / (blocks.shape[3] * blocks.shape[5]))


def _require_whole_factors(blocks: View, factors: Sequence[Any]) -> None:
    require(all(factor in (None, size) for factor, size in zip(factors, blocks.shape[3::2], strict=False)))
    require(all(size in (1, 2, 4, 8) for size in blocks.shape[3::2]))  # Torch finds each source pixel in floats.


@rule("upsample_nearest2d")
def upsample(builder: Builder, node: Node, x: View, size: Any, *factors: Any) -> None:
    blocks, source = _in_blocks(builder.place(node.outputs[0], like=[x]), x)
    _require_whole_factors(blocks, factors)
    builder.store(blocks, builder.load(source))


@rule("upsample_nearest2d_backward")
def upsample_backward(builder: Builder, node: Node, gradient: View, size: Any, shape: Any, *factors: Any) -> None:
    blocks, result = _in_blocks(gradient, builder.place(node.outputs[0], like=[gradient]))
    _require_whole_factors(blocks, factors)
    builder.store(result, builder.load(builder.sum(builder.load(blocks), blocks, [3, 5])))
