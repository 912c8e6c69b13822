"""The built-in losses, the shapes that targets must have for them, and weights for samples."""

import copy
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer.core.arguments import NonNegative, Positive, Share, checked
from trainer.core.errors import UsageError

_POINTWISE = (nn.MSELoss, nn.BCEWithLogitsLoss, nn.BCELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)


class CrossEntropy(nn.CrossEntropyLoss):
    """On logits whose last axis is the classes, so time steps are flattened."""

    class_axis = -1

    @checked
    def __init__(
        self,
        weight: Sequence[NonNegative] | Literal["balanced"] | None = None,
        label_smoothing: Share = 0.0,
        ignore_index: int = -100,
    ) -> None:
        weights = None if weight is None or weight == "balanced" else torch.tensor(weight)
        super().__init__(weights, ignore_index=ignore_index, label_smoothing=label_smoothing)
        self._is_balanced = weight == "balanced"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.ndim > 2:
            input, target = input.flatten(0, -2), target.flatten(0, input.ndim - 2)
        return super().forward(input, target)


class BinaryCrossEntropy(nn.BCEWithLogitsLoss):
    """On logits. `pos_weight` weighs the positive class of each output."""

    @checked
    def __init__(
        self, pos_weight: NonNegative | Sequence[NonNegative] | None = None, label_smoothing: Share = 0.0,
        weight: Literal["balanced"] | None = None,
    ) -> None:  # fmt: skip
        if weight and pos_weight is not None:
            raise UsageError("it has both weight and pos_weight; keep one")
        super().__init__(pos_weight=None if pos_weight is None else torch.tensor(pos_weight))
        self.label_smoothing, self._is_balanced = label_smoothing, bool(weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.label_smoothing:
            target = target * (1 - self.label_smoothing) + self.label_smoothing / 2
        return super().forward(input, target)


class SquaredError(nn.MSELoss):
    """The mean over samples and outputs."""

    def __init__(self) -> None:
        super().__init__()


class AbsoluteError(nn.L1Loss):
    """The mean over samples and outputs."""

    def __init__(self) -> None:
        super().__init__()


class Huber(nn.HuberLoss):
    """Half the squared error up to `delta`, and linear beyond."""

    @checked
    def __init__(self, delta: Positive = 1.0) -> None:
        super().__init__(delta=delta)


# The types that take weights for samples. A subclass may give a pair of targets a meaning of its own.
_WEIGHED = (
    nn.CrossEntropyLoss,
    nn.NLLLoss,
    *_POINTWISE,
    CrossEntropy,
    BinaryCrossEntropy,
    SquaredError,
    AbsoluteError,
    Huber,
)


def apart(loss: Any, targets: Any) -> tuple[Any, Tensor | None]:
    """The targets and the samples' weights, if `targets` is that pair."""
    if isinstance(targets, Tensor) or type(loss) not in _WEIGHED or not isinstance(targets, tuple | list):
        return targets, None
    shapes = [tuple(getattr(each, "shape", ())) for each in targets]
    if len(shapes) != 2 or not shapes[0] or shapes[1] not in (shapes[0][:1], (shapes[0][0], 1)):
        raise UsageError(
            f"the targets have parts of the shapes {' and '.join(map(str, shapes))}; give one tensor, "
            "or a pair of the targets and one weight for each sample"
        )
    return targets[0], targets[1].flatten()


def balance(loss: Any, targets: Any, labels: Sequence[Any] | None) -> None:
    """Gives a loss with `weight = "balanced"` the weights under which each class of `targets` counts the same."""
    if not getattr(loss, "_is_balanced", False):
        return
    targets, weights = apart(loss, targets)
    if not isinstance(targets, Tensor):
        raise UsageError('weight = "balanced" needs the training data as a table or as arrays; give the weights')
    targets = targets.cpu()
    each = (torch.ones(len(targets)) if weights is None else weights.cpu()).double()[:, None]
    rows = targets.reshape(len(targets), -1)
    if isinstance(loss, BinaryCrossEntropy):
        positives = (each * rows).sum(0)
        loss.pos_weight = torch.where(positives > 0, (each.sum() - positives) / positives, 1).float()
        return
    if targets.is_floating_point() and rows.shape[1] > 1:
        counts = (each * rows).sum(0)
    else:
        is_counted = (rows != loss.ignore_index) & (rows >= 0)
        counts = rows[is_counted].long().bincount(each.expand(rows.shape)[is_counted], len(labels or ()))
    loss.weight = torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 0).float()


def weight_of(loss: Any, targets: Tensor, weights: Tensor | None) -> Any:
    """What a known loss's mean is divided by, up to a factor that all batches share."""
    is_soft = targets.is_floating_point() and targets.ndim > 1 and targets.shape[-1] > 1
    if is_soft or not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        return targets.numel() if weights is None else weights.sum() * (targets.numel() // len(targets))
    counted = targets != loss.ignore_index
    each = counted if loss.weight is None else loss.weight[targets.long() * counted] * counted
    return each.sum() if weights is None else (each.reshape(len(weights), -1).sum(1) * weights).sum()


def weighted(loss: Any, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The loss that the batch would have if each sample were in it as many times as its weight says."""
    unreduced = copy.copy(loss)
    unreduced.reduction = "none"
    each: Tensor = unreduced(outputs, targets).reshape(len(weights), -1)
    total = (each.sum(1) * (weights := weights.to(torch.promote_types(each.dtype, torch.float32)))).sum()
    if loss.reduction != "mean":
        return total
    divisor = weights.sum() * each.shape[1] if targets.is_floating_point() else weight_of(loss, targets, weights)
    return total / torch.where(weights.sum() == 0, 1, divisor)


def is_known(loss: Any) -> bool:
    """Whether it takes one tensor of outputs, and targets whose shape follows from that."""
    return isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss, *_POINTWISE))


def class_axis(loss: Any) -> int:
    default = 1 if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else -1
    return getattr(loss, "class_axis", default)


def conformed_targets(loss: Any, outputs: Any, targets: Any) -> Any:
    """Targets in the type and shape that a known loss takes. It never broadcasts them."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return targets
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        if targets.dtype is torch.int64 and targets.ndim == outputs.ndim - 1 == 1:
            return targets
        rows = list(outputs.shape)
        classes = rows.pop(class_axis(loss)) if outputs.ndim > 1 else 1
        if classes == 1:
            raise UsageError("cross-entropy needs an output for each class; for one output, use binary_cross_entropy")
        if targets.shape != outputs.shape and _sizes(targets.shape) == _sizes(rows):
            if targets.is_floating_point() and targets.is_cpu and not bool((targets == targets.round()).all()):
                raise UsageError("the targets are not whole class numbers; to predict numbers, use squared_error")
            return targets.reshape(rows).long()
        if targets.shape == outputs.shape[:-1]:
            raise UsageError(
                f"{type(loss).__name__} takes the classes on axis 1, and in outputs of shape {tuple(outputs.shape)} "
                'they seem to be last; give the loss as "cross_entropy", which takes them there'
            )
    elif not isinstance(loss, _POINTWISE):
        return targets
    if targets.shape != outputs.shape:
        if _sizes(targets.shape) != _sizes(outputs.shape):
            raise UsageError(
                f"the network gives outputs of shape {tuple(outputs.shape[1:])} for a sample, but the "
                f"targets have shape {tuple(targets.shape[1:])}; change the last layer's size, or the loss"
            )
        targets = targets.reshape(outputs.shape)
    wanted = torch.float64 if outputs.dtype is torch.float64 else torch.float32
    return targets if targets.dtype in (outputs.dtype, wanted) else targets.to(wanted)


def _sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
