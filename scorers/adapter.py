"""A torchmetrics metric as a `Scorer`."""

from typing import Any, Self

from torch import Tensor

from trainer.core.errors import UsageError
from trainer.scorers.scorer import Scorer

_MOST_REPEATED_ROWS = 2**20  # in one batch


def _is_from(value: object, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(value).__mro__)


class _Metric(Scorer):
    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._is_weighted = getattr(metric, "weighted", True)
        self.raw, self.class_axis = (getattr(metric, "raw", False), getattr(metric, "class_axis", None))
        self._classifies = any(_is_from(each, "torchmetrics.classification") for each in metric.modules())
        self._ignores = any(getattr(each, "ignore_index", None) is not None for each in metric.modules())
        for each in self._stateful():
            each.sync_on_compute = each._to_sync = False  # workers are merged by us

    def _stateful(self) -> list[Any]:
        return [each for each in self._metric.modules() if hasattr(each, "merge_state")]

    def reset(self) -> None:
        self._metric.reset()

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        if self.sample_weights is not None and self._is_weighted:
            predictions, targets = self._repeated(predictions, targets, self.sample_weights)
        if self._classifies and not self._ignores and not targets.is_floating_point():
            predictions, targets = self._counted(predictions, targets)
        if not len(targets):
            return
        if predictions.numel() == targets.numel() == len(targets):
            predictions, targets = predictions.flatten(), targets.flatten()
        elif self._classifies and predictions.ndim > targets.ndim:
            predictions = predictions.movedim(self.class_axis or -1, 1)
        self._metric.to(predictions.device).update(predictions, targets.long() if self._classifies else targets)

    def _repeated(self, predictions: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """torchmetrics takes no weights, but a row of weight 3 is that row three times."""
        if (weights % 1).any() or weights.sum() > _MOST_REPEATED_ROWS or not isinstance(predictions, Tensor):
            raise UsageError(
                f"{type(self._metric).__name__} is from torchmetrics, and cannot use these sample weights; use a "
                "built-in scorer, or set weighted = false on this one to count each row once"
            )
        repeats = weights.flatten().long().to(predictions.device)
        return predictions.repeat_interleave(repeats, 0), targets.repeat_interleave(repeats, 0)

    def _counted(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        kept = (targets != self.ignore_index) & (targets != -100)
        if predictions.ndim != targets.ndim + 1 or bool(kept.all()):
            return predictions, targets
        return predictions.movedim(self.class_axis or -1, -1)[kept], targets[kept]

    def compute(self) -> Any:
        return self._metric.compute()

    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self._stateful(), other._stateful(), strict=True):
            if not mine.update_called:  # no rows came this way
                vars(mine).update(vars(theirs))
            elif theirs.update_called:
                mine.merge_state(theirs.to(mine.device))


def as_scorer(thing: Any) -> Scorer:
    if isinstance(thing, Scorer):
        return thing
    if _is_from(thing, "torchmetrics"):
        return _Metric(thing)
    raise UsageError(f"{thing!r} is not a scorer; give an instance of a Scorer, or a torchmetrics metric")
