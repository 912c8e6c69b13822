"""Scorers of accuracy: the fraction of rows that are predicted correctly."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.core.arguments import Count, Proportion, checked
from trainer.core.errors import UsageError
from trainer.scorers.class_batch import as_class_batch, is_multi_label
from trainer.scorers.scorer import SummingScorer, row_weights


class Accuracy(SummingScorer):
    """Scores, for each k in `top`, the fraction of rows whose class is among the k highest predictions.

    With multi-label targets, it scores the fraction of rows that have all their labels right.

    >>> scorer = Accuracy(top=(1, 2))
    >>> scorer.update(torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]]), torch.tensor([1, 2]))
    >>> scorer.compute()
    {'': 0.5, 'top2': 1.0}
    """

    @checked
    def __init__(self, top: Count | Sequence[Count] = 1) -> None:
        self.top = (top,) if isinstance(top, int) else tuple(top)
        if not self.top:
            raise UsageError("top is empty; give at least one k, such as 1")

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        batch = as_class_batch(predictions, targets, self)
        rows = batch.predictions
        labels = batch.labels
        if batch.multi_hot is not None:
            is_exact_match = (batch.predicted_multi_hot == batch.multi_hot).all(1)
            self._add(exact=(is_exact_match * batch.weights).sum())
        at_label = rows.gather(1, labels[:, None])
        if self.threshold != 0.5 and rows.shape[1] == 2:
            ranks = (batch.predicted_classes(self.threshold) != labels).long()
        else:
            # The first of equal predictions wins, as in argmax, and a NaN outranks any number.
            is_earlier = torch.arange(rows.shape[1], device=rows.device) < labels[:, None]
            outranks_label = ~(rows <= at_label) | ((rows == at_label) & is_earlier)
            ranks = outranks_label.sum(1)
        is_number = ~at_label[:, 0].isnan()  # A NaN is never right.
        hits = [(((ranks < k) & is_number) * batch.weights).sum() for k in self.top]
        self._add(counts=torch.stack([*hits, batch.weights.sum()]), **batch.label_checks())

    def compute(self) -> float | dict[str, float]:
        *hits, count = self._totals["counts"].tolist() if self._totals else [0] * (len(self.top) + 1)
        if is_multi_label(self._totals):
            if self.top != (1,):
                raise UsageError("top needs one label for each row, and the targets are multi-label; leave it out")
            hits = [self._totals["exact"].item()]
        accuracies = [hit / count if count else math.nan for hit in hits]
        if self.top == (1,):
            return accuracies[0]
        return {"" if k == 1 else f"top{k}": share for k, share in zip(self.top, accuracies, strict=True)}


class BinaryAccuracy(SummingScorer):
    """Counts a prediction as right if it is below `lower` for a target of 0, or above `upper` for a target of 1."""

    @checked
    def __init__(self, lower: Proportion = 0.5, upper: Proportion = 0.5) -> None:
        if lower > upper:
            raise UsageError(f"lower = {lower} is above upper = {upper}")
        self.lower = lower
        self.upper = upper

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        width = predictions.shape[self.class_axis or -1] if predictions.ndim > 1 else 1
        if width != 1:
            raise UsageError(f"binary_accuracy needs predictions 1 column wide, not {width}; use accuracy")
        values = predictions.flatten()
        targets = targets.flatten()
        weights = row_weights(self, len(values), values)
        if len(values) == len(targets):
            kept = (targets != self.ignore_index) & (targets != -100)
            values = values[kept]
            targets = targets[kept]
            weights = weights[kept]
        out_of_range = values[(values < 0) | (values > 1)]
        if len(out_of_range):
            raise UsageError(
                f"binary_accuracy needs predictions in 0..1, not {float(out_of_range[0]):.4g}; "
                'if they are logits, give the loss link = "sigmoid"'
            )
        if len(targets) != len(values) or not bool(((targets == 0) | (targets == 1)).all()):
            raise UsageError("binary_accuracy needs a target of 0 or 1 for each prediction")
        has_default_bounds = self.lower == 0.5 and self.upper == 0.5
        if has_default_bounds and self.threshold != 0.5:
            right = (values > self.threshold) == (targets == 1)
        else:
            right = torch.where(targets == 0, values < self.lower, values > self.upper)
        self._add(right=(right * weights).sum(), count=weights.sum())

    def compute(self) -> float:
        return float(self._totals["right"].double() / self._totals["count"]) if self._totals else math.nan
