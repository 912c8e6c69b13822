"""Counts the labels behind a user's own loss, so that batches with more or less padding are weighed rightly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.core.containers import find_nested
from trainer.core.function_modes import ObserverMode
from trainer.networks.loss_result import LossResult
from trainer.networks.losses import label_weights


def may_have_labels(batch: Any) -> bool:
    """Returns whether a batch has whole numbers, of which a cross-entropy may ignore some or weigh them by class."""
    return any(each.ndim and not each.is_floating_point() for each in find_nested(batch, Tensor, depth=3))


def _divisor_of_mean(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Returns what `cross_entropy` or `nll_loss` divides by, or None if it takes no mean over labels.

    It has their signature, because under `torch.compile` a mode gets the arguments as the user wrote them.
    """
    if reduction != "mean" or target.is_floating_point():
        return None
    return label_weights(target, ignore_index, weight).detach().sum()


class _LabelCounter(ObserverMode):
    """A function mode that records what each mean cross-entropy is divided by."""

    def __init__(self) -> None:
        self.counts: list[Tensor] = []
        self.ignored: list[tuple[int, int]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (functional.cross_entropy, functional.nll_loss):
            if not result.ndim and (divisor := _divisor_of_mean(*args, **kwargs)) is not None:
                self.counts.append(divisor)
            if not torch.compiler.is_compiling():  # Validation, which alone needs this, is not compiled.
                given = (
                    dict(zip(("input", "target", "weight", "size_average", "ignore_index"), args, strict=False))
                    | kwargs
                )
                self.ignored.append((given["target"].numel(), given.get("ignore_index", -100)))
        return result


def with_label_count(loss: Callable[[], LossResult]) -> LossResult:
    """Returns the result of `loss()`. Its `label_count` is the average divisor of its mean cross-entropies."""
    with _LabelCounter() as counter:
        result = loss()
    counts = counter.counts
    result.label_count = sum(counts) / len(counts) if len(counts) > 1 else next(iter(counts), None)
    result.ignored_labels = tuple(counter.ignored)
    return result


def ignored_label(result: LossResult, targets: Any, default: int) -> int:
    """Returns the `ignore_index` of the cross-entropies that took as many labels as `targets` has, if they agree.

    One of only two classes is scored all the same, since any network that never predicts it would be perfect.
    """
    count = targets.numel() if isinstance(targets, Tensor) else None
    found = {label for size, label in result.ignored_labels if size == count}
    if isinstance(result.outputs, Tensor) and result.outputs.numel() == 2 * (count or 0):
        found -= {0, 1}
    return found.pop() if len(found) == 1 and default == -100 else default
