"""Counts the labels behind a user's own loss, so that batches with more or less padding are weighed rightly."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from trainer.core.containers import find_nested
from trainer.core.function_modes import ObserverMode
from trainer.networks.loss_result import LossResult
from trainer.networks.losses import label_weights


def has_several_labels(batch: Any) -> bool:
    """Returns whether a batch may have several labels for each row, as tokens and pixels do."""
    return any(each.ndim > 1 and not each.is_floating_point() for each in find_nested(batch, Tensor, depth=3))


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

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in (functional.cross_entropy, functional.nll_loss) and not result.ndim:
            divisor = _divisor_of_mean(*args, **kwargs)
            if divisor is not None:
                self.counts.append(divisor)
        return result


def with_label_count(loss: Callable[[], LossResult]) -> LossResult:
    """Returns the result of `loss()`. If that took one mean cross-entropy, its `label_count` is that mean's divisor."""
    with _LabelCounter() as counter:
        result = loss()
    result.label_count = counter.counts[0] if len(counter.counts) == 1 else None
    return result
