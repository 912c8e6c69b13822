"""Rules for layer, batch and group norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import Operand, Value, require
from trainer.native.planning.rules.reductions import mean_of
from trainer.native.planning.rules.table import rule


def _or(builder: Builder, view: View | None, default: float) -> Operand:
    return builder.load(view) if view else default


def _shifted(builder: Builder, value: Value, bias: View | None) -> Value:
    return value + builder.load(bias) if bias else value


def _moments(builder: Builder, x: View, like: View, axes: Sequence[int], mean: View) -> Value:
    """Stores the mean, and returns the variance."""
    deviation = builder.load(x) - builder.load(builder.store(mean, mean_of(builder, builder.load(x), like, axes)))
    return mean_of(builder, deviation * deviation, like, axes)


def _store_sum(builder: Builder, target: View | None, value: Value, like: View, axes: Sequence[int]) -> None:
    if target:
        builder.store(target, builder.load(builder.sum(value, like, axes)))


@rule("native_layer_norm")
def layer_norm(
    builder: Builder, node: Node, x: View, shape: Sequence[int], weight: View | None, bias: View | None, eps: float
) -> None:
    result, mean, scale = node.outputs
    require(mean.dtype is torch.float32)
    variance = _moments(builder, x, result, range(x.rank - len(shape), x.rank), mean)
    builder.store(scale, 1.0 / (variance + eps).apply("sqrt"))
    standard = (builder.load(x) - builder.load(mean)) * builder.load(scale)
    builder.store(result, _shifted(builder, standard * _or(builder, weight, 1), bias))


@rule("native_layer_norm_backward")
def layer_norm_backward(
    builder: Builder,
    node: Node,
    gradient: View,
    x: View,
    shape: Sequence[int],
    mean: View,
    scale: View,
    weight: View | None,
    bias: View | None,
    wanted: Sequence[bool],
) -> None:
    of_x, of_weight, of_bias = node.outputs
    outer = range(x.rank - len(shape))
    inner = range(len(outer), x.rank)
    like = of_x or x
    given = builder.load(gradient)
    standard = (builder.load(x) - builder.load(mean)) * builder.load(scale)
    if of_x:
        scaled = given * _or(builder, weight, 1)
        centred = scaled - mean_of(builder, scaled, like, inner)
        builder.store(
            of_x, (centred - standard * mean_of(builder, scaled * standard, like, inner)) * builder.load(scale)
        )
    sums = [
        each and builder.sum(value, like, outer) for each, value in ((of_weight, given * standard), (of_bias, given))
    ]
    for target, found in zip((of_weight, of_bias), sums, strict=True):
        if target:
            builder.store(target.unsqueeze(*outer), builder.load(found))


def _by_channel(view: View | None, rank: int) -> View | None:
    """Returns a vector with an element for each channel, in the shape that broadcasts against the activations."""
    return view.unsqueeze(0, *range(2, rank)) if view and view.numel else None


@rule("native_batch_norm")
def batch_norm(builder: Builder, node: Node, x: View, *vectors_and_options: Any) -> None:
    *vectors, is_training, momentum, eps = vectors_and_options
    weight, bias, running_mean, running_variance, mean, scale = (
        _by_channel(each, x.rank) for each in (*vectors, *node.outputs[1:])
    )
    require(x.numel > x.shape[1] or not is_training)
    require(all(each.dtype is torch.float32 for each in (running_mean, running_variance, mean) if each))
    result = builder.place(node.outputs[0], like=[x])
    if is_training:
        assert mean and scale
        variance = _moments(builder, x, x, [0, *range(2, x.rank)], mean)
        deviations = builder.load(builder.store(scale, 1.0 / (variance + eps).apply("sqrt")))
        count = x.numel // x.shape[1]
        for running, new in ((running_mean, builder.load(mean)), (running_variance, variance * (count / (count - 1)))):
            if running:
                builder.store(running, builder.load(running) * (1 - momentum) + new * momentum)
    else:
        assert running_mean and running_variance
        mean = running_mean
        deviations = 1.0 / (builder.load(running_variance) + eps).apply("sqrt")
    factor = builder.keep(deviations * _or(builder, weight, 1), mean)
    builder.store(result, _shifted(builder, (builder.load(x) - builder.load(mean)) * factor, bias))


@rule("native_batch_norm_backward")
def batch_norm_backward(builder: Builder, node: Node, gradient: View, x: View, *others: Any) -> None:
    *vectors, is_training, eps, _ = others
    weight, running_mean, running_variance, mean, scale, of_weight, of_bias = (
        _by_channel(each, x.rank) for each in (*vectors, *node.outputs[1:])
    )
    if is_training:
        assert mean and scale
        deviations = builder.load(scale)
    else:
        assert running_mean and running_variance
        mean = running_mean
        deviations = 1.0 / (builder.load(running_variance) + eps).apply("sqrt")
    axes = [0, *range(2, x.rank)]
    given = builder.load(gradient)
    centred = builder.load(x) - builder.load(mean)
    sums = builder.load(builder.sum(given, x, axes))
    products = builder.load(builder.sum(given * centred, x, axes))
    for target, value in ((of_weight, products * deviations), (of_bias, sums)):
        if target:
            builder.store(target, value)
    if node.outputs[0]:
        factor = builder.keep(deviations * _or(builder, weight, 1), mean)
        if is_training:
            count = x.numel // x.shape[1]
            slope = builder.keep(products * deviations * deviations / -count, mean)
            given = centred * slope + (given - builder.keep(sums / count, mean))
        builder.store(builder.place(node.outputs[0], like=[x, gradient]), given * factor)


def _in_groups(view: View, groups: int) -> View:
    return view.split_axis(1, (groups, view.shape[1] // groups))


def _group_sum(builder: Builder, value: Value, sums: View) -> Value:
    """Adds up, within each group, a value that has an element for each sample and channel."""
    return builder.load(builder.sum(value, sums, [2]))


@rule("native_group_norm")
def group_norm(builder: Builder, node: Node, x: View, weight: View | None, bias: View | None, *sizes: float) -> None:
    groups, eps = int(sizes[3]), sizes[4]
    require(node.outputs[1].dtype is torch.float32)
    result = _in_groups(builder.place(node.outputs[0], like=[x]), groups)
    weight, bias = (each and _in_groups(each.unsqueeze(0, *range(2, x.rank)), groups) for each in (weight, bias))
    x = _in_groups(x, groups)
    mean, scale = (each.unsqueeze(*range(2, x.rank)) for each in node.outputs[1:])
    places = range(3, x.rank)
    count = math.prod(x.shape[2:])
    sums = builder.sum(builder.load(x), x, places)
    builder.store(mean, _group_sum(builder, builder.load(sums), sums) / count)
    centred = builder.load(x) - builder.keep(builder.load(mean), sums)
    squares = builder.load(builder.sum(centred * centred, x, places))
    builder.store(scale, 1.0 / (_group_sum(builder, squares, sums) / count + eps).apply("sqrt"))
    builder.store(
        result, _shifted(builder, centred * builder.keep(builder.load(scale) * _or(builder, weight, 1), sums), bias)
    )


@rule("native_group_norm_backward")
def group_norm_backward(
    builder: Builder, node: Node, gradient: View, x: View, mean: View, scale: View, weight: View | None, *sizes: int
) -> None:
    groups = sizes[3]
    of_x = node.outputs[0] and _in_groups(builder.place(node.outputs[0], like=[x, gradient]), groups)
    weight, of_weight, of_bias = (
        each and _in_groups(each.unsqueeze(0, *range(2, x.rank)), groups) for each in (weight, *node.outputs[1:])
    )
    x = _in_groups(x, groups)
    places = range(3, x.rank)
    count = math.prod(x.shape[2:])
    given = builder.load(_in_groups(gradient, groups))
    deviations = builder.load(scale.unsqueeze(*range(2, x.rank)))
    sums = builder.sum(given, x, places)
    centred = builder.load(x) - builder.keep(builder.load(mean.unsqueeze(*range(2, x.rank))), sums)
    products = builder.load(builder.sum(given * centred, x, places)) * deviations
    _store_sum(builder, of_weight, products, sums, [0])
    _store_sum(builder, of_bias, builder.load(sums), sums, [0])
    if of_x:
        gain = _or(builder, weight, 1)
        slope = builder.keep(_group_sum(builder, products * gain, sums) * deviations * deviations / -count, sums)
        shift = builder.keep(_group_sum(builder, builder.load(sums) * gain, sums) * deviations / -count, sums)
        builder.store(of_x, given * builder.keep(deviations * gain, sums) + (centred * slope + shift))
