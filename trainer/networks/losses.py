"""The built-in losses, the shapes that targets must have for them, and weights for samples."""

import copy
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from trainer.core.arguments import NonNegative, Positive, Proportion, checked
from trainer.core.errors import UsageError


class CrossEntropy(nn.CrossEntropyLoss):
    """Cross-entropy of logits whose last axis is the classes. Any other axes, such as time, are flattened."""

    class_axis = -1

    @checked
    def __init__(
        self,
        weight: Sequence[NonNegative] | Literal["balanced"] | None = None,
        label_smoothing: Proportion = 0.0,
        ignore_index: int = -100,
    ) -> None:
        weights = None if weight is None or weight == "balanced" else torch.tensor(weight)
        super().__init__(weights, ignore_index=ignore_index, label_smoothing=label_smoothing)
        self._is_balanced = weight == "balanced"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if input.ndim > 2:
            target = target.flatten(0, input.ndim - 2)
            input = input.flatten(0, -2)
        return super().forward(input, target)


class BinaryCrossEntropy(nn.BCEWithLogitsLoss):
    """Binary cross-entropy of logits. `pos_weight` weighs the positive class of each output."""

    @checked
    def __init__(
        self,
        pos_weight: NonNegative | Sequence[NonNegative] | None = None,
        label_smoothing: Proportion = 0.0,
        weight: Literal["balanced"] | None = None,
    ) -> None:
        if weight and pos_weight is not None:
            raise UsageError("it has both weight and pos_weight; keep one")
        super().__init__(pos_weight=None if pos_weight is None else torch.tensor(pos_weight))
        self.label_smoothing = label_smoothing
        self._is_balanced = bool(weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if self.label_smoothing:
            target = target * (1 - self.label_smoothing) + self.label_smoothing / 2
        return super().forward(input, target)


class SquaredError(nn.MSELoss):
    """The squared error, averaged over samples and outputs."""

    def __init__(self) -> None:  # The signature is the config schema, so it leaves out torch's arguments.
        super().__init__()


class AbsoluteError(nn.L1Loss):
    """The absolute error, averaged over samples and outputs."""

    def __init__(self) -> None:  # The signature is the config schema, so it leaves out torch's arguments.
        super().__init__()


class Huber(nn.HuberLoss):
    """A loss that is half the squared error up to `delta`, and linear beyond."""

    @checked
    def __init__(self, delta: Positive = 1.0) -> None:
        super().__init__(delta=delta)


class Poisson(nn.PoissonNLLLoss):
    """The Poisson deviance, for counts and other amounts from 0 up. The network gives the logarithm of their mean."""

    def __init__(self) -> None:  # The signature is the config schema, so it leaves out torch's arguments.
        super().__init__()

    def forward(self, log_input: Tensor, target: Tensor) -> Tensor:
        # The second term does not depend on the network. With it, a perfect prediction has a loss of 0.
        losses = log_input.exp() - target * log_input + (target * target.clamp(min=1e-30).log() - target)
        return _reduced(losses, self.reduction)


class Quantile(nn.Module):
    """The pinball loss, for one target and a network that has an output for each of the `quantiles`."""

    reduction = "mean"
    _levels: Tensor

    @checked
    def __init__(self, quantiles: Sequence[Annotated[float, Field(gt=0, lt=1)]] = (0.1, 0.5, 0.9)) -> None:
        super().__init__()
        if not quantiles or list(quantiles) != sorted(set(quantiles)):
            raise UsageError(f"quantiles = {list(quantiles)} should rise from one to the next, as in [0.1, 0.5, 0.9]")
        self._quantiles = tuple(quantiles)
        self.register_buffer("_levels", torch.tensor(quantiles), persistent=False)

    @property
    def quantiles(self) -> tuple[float, ...]:
        return self._quantiles

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        errors = target - input
        return _reduced(errors * self._levels + torch.relu(-errors), self.reduction)


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


_POINTWISE = (nn.MSELoss, nn.BCEWithLogitsLoss, nn.BCELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, Poisson, Quantile)
# Exactly these types take weights for samples. A subclass may give a pair of targets a meaning of its own.
_TAKES_SAMPLE_WEIGHTS = (
    nn.CrossEntropyLoss,
    nn.NLLLoss,
    *_POINTWISE,
    CrossEntropy,
    BinaryCrossEntropy,
    SquaredError,
    AbsoluteError,
    Huber,
)


def split_weights(loss: Any, targets: Any) -> tuple[Any, Tensor | None]:
    """Returns `(targets, sample_weights)`. The weights are None unless `targets` is such a pair for a standard loss."""
    if isinstance(targets, Tensor) or type(loss) not in _TAKES_SAMPLE_WEIGHTS or not isinstance(targets, tuple | list):
        return targets, None
    shapes = [tuple(getattr(each, "shape", ())) for each in targets]
    rows = shapes[0][0] if len(shapes) == 2 and shapes[0] else None
    if rows is None or shapes[1] not in ((rows,), (rows, 1)):
        raise UsageError(
            f"the targets have parts of the shapes {' and '.join(map(str, shapes))}; give one tensor, "
            "or a pair of the targets and one weight for each sample"
        )
    return targets[0], targets[1].flatten()


def set_balanced_weights(loss: Any, targets: Any, labels: Sequence[Any] | None) -> None:
    """Gives a loss with `weight = "balanced"` the weights under which each class of `targets` counts the same."""
    if not getattr(loss, "_is_balanced", False):
        return
    targets, weights = split_weights(loss, targets)
    if not isinstance(targets, Tensor):
        raise UsageError('weight = "balanced" needs the training data as a table or as arrays; give the weights')
    targets = targets.cpu()
    row_weights = torch.ones(len(targets)) if weights is None else weights.cpu()
    row_weights = row_weights.double()[:, None]
    rows = targets.reshape(len(targets), -1)
    if isinstance(loss, BinaryCrossEntropy):
        is_one_mask = targets.ndim > 2 and (targets.shape[-1] == 1 or (targets.ndim > 3 and targets.shape[1] == 1))
        if not is_one_mask and len(_squeezed(targets.shape[1:])) > 1:
            raise UsageError(
                f'weight = "balanced" cannot tell which axis of targets of shape {tuple(targets.shape[1:])} has the '
                "labels; give pos_weight"
            )
        positives = (row_weights * (rows.double().mean(1, keepdim=True) if is_one_mask else rows)).sum(0)
        negatives = row_weights.sum() - positives
        loss.pos_weight = torch.where(positives > 0, negatives / positives, 1).float()
        return
    if targets.is_floating_point() and rows.shape[1] > 1:  # The targets are probabilities.
        counts = (row_weights * rows).sum(0)
    else:
        is_counted = (rows != loss.ignore_index) & (rows >= 0)
        counted_weights = row_weights.expand(rows.shape)[is_counted]
        counts = rows[is_counted].long().bincount(counted_weights, minlength=len(labels or ()))
    loss.weight = torch.where(counts > 0, counts.sum() / (counts.count_nonzero() * counts), 0).float()


def label_weights(labels: Tensor, ignore_index: int, class_weights: Tensor | None) -> Tensor:
    """Returns how much each label counts in a mean cross-entropy: its class's weight or 1, and 0 if it is ignored."""
    is_counted = labels != ignore_index
    if class_weights is None:
        return is_counted
    return class_weights[labels.long() * is_counted] * is_counted


def mean_divisor(loss: Any, targets: Tensor, weights: Tensor | None) -> Any:
    """Returns what a standard loss divides its sum by, up to a factor that all batches share."""
    has_soft_labels = targets.is_floating_point() and targets.ndim > 1 and targets.shape[-1] > 1
    if has_soft_labels or not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        if weights is None:
            return targets.numel()
        return weights.sum() * (targets.numel() // len(targets))
    per_label = label_weights(targets, loss.ignore_index, loss.weight)
    if weights is None:
        return per_label.sum()
    per_sample = per_label.reshape(len(weights), -1).sum(1)
    return (per_sample * weights).sum()


def sample_weighted_loss(loss: Any, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Returns the loss that the batch would have if each sample were in it as many times as its weight says."""
    unreduced = copy.copy(loss)
    unreduced.reduction = "none"
    losses: Tensor = unreduced(outputs, targets).reshape(len(weights), -1)
    weights = weights.to(torch.promote_types(losses.dtype, torch.float32))
    total = (losses.sum(1) * weights).sum()
    if loss.reduction != "mean":
        return total
    divisor = weights.sum() * losses.shape[1] if targets.is_floating_point() else mean_divisor(loss, targets, weights)
    return total / torch.where(weights.sum() == 0, 1, divisor)


def is_standard_loss(loss: Any) -> bool:
    """Returns whether the loss is a standard one, which takes a tensor of outputs and targets of a matching shape."""
    return isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss, *_POINTWISE))


def class_axis(loss: Any) -> int:
    """Returns the axis of the outputs on which the loss expects the classes."""
    default = 1 if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else -1
    return getattr(loss, "class_axis", default)


def conform_targets(loss: Any, outputs: Any, targets: Any) -> Any:
    """Returns the targets in the dtype and shape that a standard loss takes. It raises rather than broadcast them."""
    if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
        return targets
    if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        if targets.dtype is torch.int64 and targets.ndim == outputs.ndim - 1 == 1:
            return targets
        label_shape = list(outputs.shape)
        classes = label_shape.pop(class_axis(loss)) if outputs.ndim > 1 else 1
        if classes == 1:
            raise UsageError("cross-entropy needs an output for each class; for one output, use binary_cross_entropy")
        if targets.shape != outputs.shape and _squeezed(targets.shape) == _squeezed(label_shape):
            if targets.is_floating_point() and targets.is_cpu and not bool((targets == targets.round()).all()):
                raise UsageError("the targets are not whole class numbers; to predict numbers, use squared_error")
            return targets.reshape(label_shape).long()
        if targets.shape == outputs.shape[:-1]:
            raise UsageError(
                f"{type(loss).__name__} takes the classes on axis 1, and in outputs of shape {tuple(outputs.shape)} "
                'they seem to be last; give the loss as "cross_entropy", which takes them there'
            )
        if targets.shape == outputs.shape[:1] + outputs.shape[2:]:
            raise UsageError(
                f"cross_entropy takes the classes on the last axis, and in outputs of shape {tuple(outputs.shape)} "
                'they seem to be on axis 1; give the loss as "torch.nn:CrossEntropyLoss", which takes them there'
            )
    elif not isinstance(loss, _POINTWISE):
        return targets
    if isinstance(loss, Quantile):
        if outputs.shape[-1:] != (len(loss.quantiles),) or _squeezed(targets.shape) != _squeezed(outputs.shape[:-1]):
            raise UsageError(
                f"it needs one target and an output for each of {len(loss.quantiles)} quantiles, but the shapes are "
                f"{tuple(targets.shape[1:])} and {tuple(outputs.shape[1:])}; change the last layer's size"
            )
        targets = targets.reshape(*outputs.shape[:-1], 1).expand_as(outputs)
    if targets.shape != outputs.shape:
        if _squeezed(targets.shape) != _squeezed(outputs.shape):
            raise UsageError(
                f"the network gives outputs of shape {tuple(outputs.shape[1:])} for a sample, but the "
                f"targets have shape {tuple(targets.shape[1:])}; change the last layer's size, or the loss"
            )
        targets = targets.reshape(outputs.shape)
    wanted = torch.float64 if outputs.dtype is torch.float64 else torch.float32
    return targets if targets.dtype in (outputs.dtype, wanted) else targets.to(wanted)


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
