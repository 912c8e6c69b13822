"""Wraps a torchmetrics metric as a `Scorer`."""

from typing import Any, Self

from torch import Tensor

from trainer.core.errors import UsageError
from trainer.scorers.scorer import Scorer

_MAX_REPEATED_ROWS = 2**20  # in one batch


def _inherits_from_package(value: object, package: str) -> bool:
    return any(kind.__module__.startswith(package) for kind in type(value).__mro__)


class TorchMetricsScorer(Scorer):
    """Feeds a torchmetrics metric the shapes that it expects, with sample weights and ignored labels applied."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._is_weighted = getattr(metric, "weighted", True)
        self.raw = getattr(metric, "raw", False)
        self.class_axis = getattr(metric, "class_axis", None)
        self._is_classification = any(
            _inherits_from_package(each, "torchmetrics.classification") for each in metric.modules()
        )
        self._has_ignore_index = any(getattr(each, "ignore_index", None) is not None for each in metric.modules())
        for each in self._stateful_metrics():
            # `merge` combines the workers' states, so torchmetrics must not synchronise them too.
            each.sync_on_compute = False
            each._to_sync = False

    def _stateful_metrics(self) -> list[Any]:
        return [each for each in self._metric.modules() if hasattr(each, "merge_state")]

    def reset(self) -> None:
        self._metric.reset()

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        if self.sample_weights is not None and self._is_weighted:
            predictions, targets = self._repeat_by_weight(predictions, targets, self.sample_weights)
        if self._is_classification and not self._has_ignore_index and not targets.is_floating_point():
            predictions, targets = self._drop_ignored(predictions, targets)
        if not len(targets):
            return
        if predictions.numel() == targets.numel() == len(targets):
            predictions = predictions.flatten()
            targets = targets.flatten()
        elif self._is_classification and predictions.ndim > targets.ndim:
            predictions = predictions.movedim(self.class_axis or -1, 1)
        self._metric.to(predictions.device).update(predictions, targets.long() if self._is_classification else targets)

    def _repeat_by_weight(self, predictions: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Repeats each row as often as its weight says, because torchmetrics takes no sample weights."""
        if (weights % 1).any() or weights.sum() > _MAX_REPEATED_ROWS or not isinstance(predictions, Tensor):
            raise UsageError(
                f"{type(self._metric).__name__} is from torchmetrics, and cannot use these sample weights; use a "
                "built-in scorer, or set weighted = false on this one to count each row once"
            )
        repeats = weights.flatten().long().to(predictions.device)
        return predictions.repeat_interleave(repeats, 0), targets.repeat_interleave(repeats, 0)

    def _drop_ignored(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        kept = (targets != self.ignore_index) & (targets != -100)
        if predictions.ndim != targets.ndim + 1 or bool(kept.all()):
            return predictions, targets
        return predictions.movedim(self.class_axis or -1, -1)[kept], targets[kept]

    def compute(self) -> Any:
        return self._metric.compute()

    def merge(self, other: Self) -> None:
        for mine, theirs in zip(self._stateful_metrics(), other._stateful_metrics(), strict=True):
            if not mine.update_called:  # This worker had no rows.
                vars(mine).update(vars(theirs))
            elif theirs.update_called:
                mine.merge_state(theirs.to(mine.device))


def as_scorer(thing: Any) -> Scorer:
    """Returns a `Scorer` as it is and a torchmetrics metric wrapped, and raises for anything else."""
    if isinstance(thing, Scorer):
        return thing
    if _inherits_from_package(thing, "torchmetrics"):
        return TorchMetricsScorer(thing)
    raise UsageError(f"{thing!r} is not a scorer; give an instance of a Scorer, or a torchmetrics metric")
