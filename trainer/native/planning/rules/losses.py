"""Rules for the losses that torch has as single operations."""

from collections.abc import Callable
from typing import Any

import torch

from trainer.native.graph import Node, View
from trainer.native.planning.builder import Builder
from trainer.native.planning.expressions import Value, maximum, minimum, positions, require, where
from trainer.native.planning.rules.indexing import gather_elements
from trainer.native.planning.rules.table import rule

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for the reductions
_MANY_CLASSES = 512


def _store_loss(builder: Builder, node: Node, losses: Value, x: View, reduction: int) -> None:
    if reduction != _NONE:
        losses = builder.load(builder.sum(losses, x, range(x.rank)).with_axes((), ()))
    builder.store(node.outputs[0], losses / x.numel if reduction == _MEAN else losses)


def _store_gradient(builder: Builder, node: Node, slopes: Value, gradient: View, x: View, reduction: int) -> None:
    given = builder.load(gradient) * (1 / x.numel if reduction == _MEAN else 1)
    builder.store(builder.place(node.outputs[0], like=[x]), slopes * given)


def _of_differences(name: str, loss: Callable[..., Value], slope: Callable[..., Value]) -> None:
    """Registers a loss that is a function of the error and of at most one setting, and its derivative."""

    @rule(name)
    def forward(
        builder: Builder, node: Node, x: View, target: View, reduction: int = _MEAN, setting: float = 1.0
    ) -> None:
        require(x.shape == target.shape and setting > 0)
        _store_loss(builder, node, loss(builder.load(x) - builder.load(target), setting), x, reduction)

    @rule(f"{name}_backward")
    def backward(
        builder: Builder, node: Node, gradient: View, x: View, target: View, reduction: int, setting: float = 1.0
    ) -> None:
        require(x.shape == target.shape and setting > 0)
        _store_gradient(builder, node, slope(builder.load(x) - builder.load(target), setting), gradient, x, reduction)


def _huber(error: Value, delta: float) -> Value:
    size = error.apply("abs")
    return where(size < delta, size * size * 0.5, (size - delta / 2) * delta)


def _huber_slope(error: Value, delta: float) -> Value:
    return minimum(maximum(error, -delta), delta)


_of_differences("mse_loss", lambda error, _: error * error, lambda error, _: error * 2)
_of_differences("huber_loss", _huber, _huber_slope)
_of_differences("smooth_l1_loss", lambda e, beta: _huber(e, beta) / beta, lambda e, beta: _huber_slope(e, beta) / beta)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    builder: Builder, node: Node, x: View, target: View, weight: View | None = None, reduction: int = _MEAN
) -> None:
    chance = builder.load(x)
    truth = builder.load(target)
    builder.check((minimum(chance, truth) >= 0) & (maximum(chance, truth) <= 1), x)
    losses = (truth - 1) * maximum((-chance).apply("log1p"), -100) - truth * maximum(chance.apply("log"), -100)
    _store_loss(builder, node, losses * builder.load(weight) if weight else losses, x, reduction)


@rule("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    builder: Builder,
    node: Node,
    gradient: View,
    x: View,
    target: View,
    weight: View | None = None,
    reduction: int = _MEAN,
) -> None:
    chance = builder.load(x)
    slopes = (chance - builder.load(target)) / maximum((1 - chance) * chance, 1e-12)
    _store_gradient(builder, node, slopes * builder.load(weight) if weight else slopes, gradient, x, reduction)


@rule("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    builder: Builder,
    node: Node,
    x: View,
    target: View,
    weight: View | None = None,
    positive_weight: View | None = None,
    reduction: int = _MEAN,
) -> None:
    logit = builder.load(x)
    truth = builder.load(target)
    log_chance = minimum(logit, 0) - (-logit.apply("abs")).apply("exp").apply("log1p")
    if positive_weight:
        log_chance = log_chance * ((builder.load(positive_weight) - 1) * truth + 1)
    losses = (1 - truth) * logit - log_chance
    _store_loss(builder, node, losses * builder.load(weight) if weight else losses, x, reduction)


class _Labels:
    """The labels of a negative log-likelihood, against scores whose classes are on axis 1."""

    def __init__(self, builder: Builder, x: View, target: View, weight: View | None, ignored: int) -> None:
        require(x.rank > 1 and target.dtype is torch.int64)
        self.view = target.unsqueeze(1)
        label = builder.load(self.view)
        classes = x.shape[1]
        self.is_counted = label.ne(ignored)
        self.is_valid = ~self.is_counted | ((label >= 0) & (label < classes))
        place = positions((classes, *[1] * (x.rank - 2)), (1, *[0] * (x.rank - 2)))
        self.is_chosen = place.eq(where(self.is_counted, label.to("float"), -1.0))
        self.class_weights = builder.load(weight.unsqueeze(*range(1, x.rank - 1))) if weight else None


def _chosen_scores(builder: Builder, x: View, labels: _Labels) -> Value:
    """Returns each label's score, or 0 if it is ignored. A sum joins the softmax's loop, but a look-up reads less."""
    if x.shape[1] < _MANY_CLASSES or x.dtype is not torch.float32:
        return builder.load(builder.sum(where(labels.is_chosen, builder.load(x), 0.0), x, [1]))
    places, scores = (builder.temporary(labels.view.shape, dtype) for dtype in (torch.int64, torch.float32))
    builder.store(places, where(labels.is_counted & labels.is_valid, builder.load(labels.view), 0))
    gather_elements(builder, x, 1, places, scores)
    return where(labels.is_counted, builder.load(scores), 0.0)


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(builder: Builder, node: Node, x: View, target: View, weight: Any, reduction: int, ignored: int) -> None:
    labels = _Labels(builder, x, target, weight, ignored)
    result, total_weight = node.outputs
    losses = -_chosen_scores(builder, x, labels)
    weights = labels.is_counted.to("float")
    if labels.class_weights:
        weights = builder.load(builder.sum(where(labels.is_chosen, labels.class_weights, 0.0), x, [1]))
        losses = losses * weights
    builder.check(labels.is_valid, labels.view)
    if reduction == _NONE:
        builder.store(result.unsqueeze(1), losses)
        builder.fill(total_weight, 0)
        return
    sums = [builder.sum(each, labels.view, range(x.rank)).with_axes((), ()) for each in (losses, weights)]
    loss, divisor = map(builder.load, sums)
    builder.store(total_weight, divisor)
    builder.store(result, loss / divisor if reduction == _MEAN else loss)


@rule("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    builder: Builder,
    node: Node,
    gradient: View,
    x: View,
    target: View,
    weight: Any,
    reduction: int,
    ignored: int,
    total: View,
) -> None:
    labels = _Labels(builder, x, target, weight, ignored)
    slope = -builder.load(gradient.unsqueeze(1) if reduction == _NONE else gradient)
    if reduction == _MEAN:
        slope = slope / builder.load(total)
    if labels.class_weights:
        slope = slope * labels.class_weights
    builder.store(builder.place(node.outputs[0], like=[x]), where(labels.is_chosen, slope, 0.0))
